"""Resolves a model's config and tokenizer with transformers. No other module imports it.

Importing transformers takes seconds, so the import is delayed until a Hugging Face model is used.
Code that comes with a model is never run.
"""

import copy
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from types import ModuleType
from typing import Any

import tokenizers
from tokenizers import processors

from jaxfourier.errors import InputError
from jaxfourier.models.hf.repository import Repository, read_json
from jaxfourier.tasks.tokenizer import SourceSettings, Tokenizer

TOKENIZER_JSON, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
_COMPANION_FILES = (
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    GENERATION_CONFIG,
)
# These are used if the model has no tokenizer.json.
_VOCABULARY_FILES = (
    *("vocab.json", "merges.txt", "vocab.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# This key is added to the config. It holds the special tokens that the model has no embedding for.
_DROPPED_TOKENS = "dropped_tokens"
_MAX_LAYERS = 1_024
_MAX_CAUSE_LENGTH = 400

logger = logging.getLogger(__name__)


def resolved_content(name: str, content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a config.json with its defaults filled in and older keys translated."""
    layers = content.get("num_hidden_layers")
    # Check this first, because some families build a list with an entry for each layer.
    if isinstance(layers, int) and layers > _MAX_LAYERS:
        raise InputError(f"num_hidden_layers of {name} is over the limit of {_MAX_LAYERS:,}.")
    if content.get("model_type") == "mistral" and "layer_types" in content:
        raise InputError(f"{name} has layer_types, and so is a Ministral, which is not supported.")
    with _using_transformers(f"The config.json of {name} is not supported") as transformers:
        return transformers.AutoConfig.for_model(**copy.deepcopy(dict(content))).to_dict()


def tokenizer_files(repository: Repository) -> dict[str, Any]:
    """Return the paths of the tokenizer's files by their names, and download them if necessary."""
    # A new Repository tries the hub again, even if it could not be reached before.
    repository = Repository(repository.name, repository.revision)
    main = repository.find(TOKENIZER_JSON)
    others = _COMPANION_FILES if main else _VOCABULARY_FILES + _COMPANION_FILES
    paths = {TOKENIZER_JSON: main} | {name: repository.find(name, optional=True) for name in others}
    if not repository.is_reachable and not paths[TOKENIZER_CONFIG]:
        logger.warning(
            "The hub does not answer, so %s is read without any %s that it has there. Its start "
            "and end tokens may then be wrong.",
            repository.name,
            TOKENIZER_CONFIG,
        )
    return {name: path for name, path in paths.items() if path}


def resolved_tokenizer(
    repository: Repository, config: Mapping[str, Any], vocabulary: int | None = None
) -> Tokenizer:
    """Load the model's tokenizer with transformers, and return it as a `Tokenizer`.

    Args:
        repository: The model's files.
        config: The entries of config.json that an export of the model keeps.
        vocabulary: The number of tokens that the model has. If it is given, the tokenizer is
            prepared to encode prompts: added tokens that the model lacks are dropped, and no
            special token is appended to a text.
    """
    name = repository.name
    files = tokenizer_files(repository)
    if files.keys() <= set(_COMPANION_FILES):
        raise InputError(
            f"{name} has no tokenizer.json, nor vocab.json with merges.txt, nor vocab.txt. "
            "Save one beside the weights: "
            "transformers.AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)"
        )
    tokenizer_config = read_json(files[TOKENIZER_CONFIG]) if TOKENIZER_CONFIG in files else None
    # Without a tokenizer config, AutoTokenizer would replace the file's rules with the family's.
    use_json_directly = TOKENIZER_JSON in files and tokenizer_config is None
    if TOKENIZER_JSON in files and not vocabulary and "auto_map" in (tokenizer_config or {}):
        logger.warning(
            "%s has its own code, which is not run. Its %s is used instead.", name, TOKENIZER_JSON
        )
        use_json_directly = True
    with _using_transformers(f"Cannot read the tokenizer of {name}") as transformers:
        loader = (
            transformers.PreTrainedTokenizerFast
            if use_json_directly
            else transformers.AutoTokenizer
        )
        loaded = loader.from_pretrained(
            **repository.address, local_files_only=True, trust_remote_code=False
        )
    if not hasattr(loaded, "backend_tokenizer"):
        raise InputError(
            f"The tokenizer of {name}, {type(loaded).__name__}, cannot be converted to a "
            "tokenizer.json. `jaxfourier ask` with --endpoint needs no tokenizer."
        )
    if vocabulary and loaded.split_special_tokens:
        raise InputError(f"The tokenizer of {name} sets split_special_tokens. Remove that key.")
    backend = loaded.backend_tokenizer
    backend.no_padding()
    if vocabulary:
        backend = _without_closing_tokens(name, _trim_to_vocabulary(name, backend, vocabulary))
    special_tokens = loaded.special_tokens_map
    dropped = {
        key: token for key, token in special_tokens.items() if backend.token_to_id(token) is None
    }
    kept = {key: token for key, token in special_tokens.items() if token and key not in dropped}
    standard_keys = transformers.PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES
    tokenizer_settings: dict[str, Any] = {
        key: token for key, token in kept.items() if key in standard_keys
    }
    if extra := {key: token for key, token in kept.items() if key not in standard_keys}:
        tokenizer_settings["extra_special_tokens"] = extra
    if loaded.chat_template:
        templates = loaded.chat_template
        tokenizer_settings["chat_template"] = (
            templates.get("default") if isinstance(templates, dict) else templates
        )
    generation = read_json(files[GENERATION_CONFIG]) if GENERATION_CONFIG in files else {}
    export_config = dict(config) | ({_DROPPED_TOKENS: dropped} if dropped else {})
    return Tokenizer(name, backend, SourceSettings(export_config, tokenizer_settings, generation))


def chat_prompts(
    tokenizer: Tokenizer,
    conversations: Sequence[list[dict[str, str]]],
    options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Return each conversation as the model's chat template writes it, up to the reply.

    The template runs in Jinja's sandbox.

    Args:
        tokenizer: The tokenizer of a Hugging Face model.
        conversations: Lists of messages, each with a role and a content.
        options: Further variables of the template, such as enable_thinking.

    Raises:
        InputError: If there is no template, it fails, or it writes a token that the model lacks.
    """
    source = tokenizer.source
    if not source or not source.tokenizer.get("chat_template"):
        if source and "chat_template" in source.tokenizer:
            raise InputError(
                f'{tokenizer.name} has several chat templates, and none is named "default". Save '
                "the one to use as chat_template.jinja in the model's folder."
            )
        raise InputError(f"{tokenizer.name} has no chat template. Leave out --chat.")
    dropped = source.config.get(_DROPPED_TOKENS, {})
    with _using_transformers(f"The chat template of {tokenizer.name} fails") as transformers:
        backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
        loaded = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **source.tokenizer)
        variables = {**dropped, **(options or {})}
        prompts = loaded.apply_chat_template(
            list(conversations), tokenize=False, add_generation_prompt=True, **variables
        )
    for key, token in dropped.items():
        if token and any(token in prompt for prompt in prompts):
            raise InputError(
                f"The chat template of {tokenizer.name} writes the {key} {token!r}, which the "
                "model has no embedding for. Take it out of the template, or leave out --chat."
            )
    return prompts


def require_template_options(
    tokenizer: Tokenizer, conversation: list[dict[str, str]], options: Mapping[str, Any]
) -> None:
    """Raise an InputError for any of the `options` that the chat template would ignore."""
    for name, value in options.items():
        prompt = chat_prompts(tokenizer, [conversation], options)
        other_options = {key: other_value for key, other_value in options.items() if key != name}
        changed_options = (
            other_options | {name: not value} if isinstance(value, bool) else other_options
        )
        has_effect = True  # If the change makes the template fail, it reads the option.
        with suppress(InputError):
            has_effect = chat_prompts(tokenizer, [conversation], changed_options) != prompt
        assert tokenizer.source
        template = tokenizer.source.tokenizer["chat_template"]
        is_default = name in template and re.search(
            f"""['"]{re.escape(str(value))}['"]""", template
        )
        if not has_effect and not is_default:
            raise InputError(
                f"{name} = {value!r} has no effect on the chat template of {tokenizer.name}. "
                "Leave it out."
            )


def _trim_to_vocabulary(
    name: str, backend: tokenizers.Tokenizer, vocabulary: int
) -> tokenizers.Tokenizer:
    """Drop the tokens that were added after the model was made, such as a padding token."""
    if (size := backend.get_vocab_size()) <= vocabulary:
        return backend
    start_ids = backend.encode("").ids[:1]
    if backend.get_vocab_size(with_added_tokens=False) > vocabulary or start_ids >= [vocabulary]:
        raise InputError(
            f"The tokenizer of {name} has {size:,} tokens, but the model has only "
            f"{vocabulary:,}. They do not belong together."
        )
    content = json.loads(backend.to_str())
    content["added_tokens"] = [
        token for token in content["added_tokens"] if token["id"] < vocabulary
    ]
    return tokenizers.Tokenizer.from_str(json.dumps(content))


def _without_closing_tokens(name: str, backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Stop the tokenizer from appending special tokens, since the answer must follow the prompt."""
    encoding = backend.encode("1")
    mask = encoding.special_tokens_mask
    if 0 not in mask or not mask[-1]:
        return backend
    logger.info(
        "The tokenizer of %s ends texts with %r. Prompts do not.", name, encoding.tokens[-1]
    )
    count = mask.index(0)
    start = {"id": "start", "ids": encoding.ids[:count], "tokens": encoding.tokens[:count]}
    backend.post_processor = processors.TemplateProcessing("start $A", special_tokens=[start])
    return backend


@contextmanager
def _using_transformers(heading: str) -> Iterator[ModuleType]:
    """Yield the transformers module. Any error in the block is raised as an InputError."""
    transformers = _transformers()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Its warnings are about features that we never use.
    try:
        yield transformers
    except Exception as error:  # transformers raises many kinds of exception.
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH].rstrip(".")
        if "trust_remote_code" in str(error):
            cause = "it needs the model's own code (auto_map), which is never run"
        raise InputError(f"{heading}: {cause}.") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


@cache
def _transformers() -> Any:
    def hide_torch_warning(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in str(record.msg)

    library_logger = logging.getLogger("transformers")
    library_logger.addFilter(hide_torch_warning)
    import transformers

    library_logger.removeFilter(hide_torch_warning)
    return transformers
