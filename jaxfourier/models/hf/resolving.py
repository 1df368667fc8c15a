"""What transformers makes of a model's config and tokenizer. No other code imports it.

That import takes seconds, so it waits for a Hugging Face source. A model's own code is never run.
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
_BESIDE_IT = (
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    GENERATION_CONFIG,
)
_IN_ITS_PLACE = (
    *("vocab.json", "merges.txt", "vocab.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# A key beside those of the config: the named tokens that the model has no embedding for.
_DROPPED_TOKENS = "dropped_tokens"
_MAX_LAYERS = 1_024
_LONGEST_CAUSE = 400

logger = logging.getLogger(__name__)


def resolved_content(name: str, content: Mapping[str, Any]) -> dict[str, Any]:
    """A config.json with every default filled in, and its older keys translated."""
    layers = content.get("num_hidden_layers")
    if isinstance(layers, int) and layers > _MAX_LAYERS:  # Some families would list them all.
        raise InputError(f"num_hidden_layers of {name} is over the limit of {_MAX_LAYERS:,}.")
    if content.get("model_type") == "mistral" and "layer_types" in content:
        raise InputError(f"{name} has layer_types, and so is a Ministral, which is not supported.")
    with _explained(f"The config.json of {name} is not supported") as transformers:
        return transformers.AutoConfig.for_model(**copy.deepcopy(dict(content))).to_dict()


def tokenizer_files(repository: Repository) -> dict[str, Any]:
    """Their paths by name. Asking for them downloads them."""
    repository = Repository(repository.name, repository.revision)  # It tries the hub anew.
    main = repository.find(TOKENIZER_JSON)
    others = _BESIDE_IT if main else _IN_ITS_PLACE + _BESIDE_IT
    found = {TOKENIZER_JSON: main} | {name: repository.find(name, optional=True) for name in others}
    if not repository.is_reachable and not found[TOKENIZER_CONFIG]:
        logger.warning(
            "The hub does not answer, so %s is read without any %s that it has there. Its start "
            "and end tokens may then be wrong.",
            repository.name,
            TOKENIZER_CONFIG,
        )
    return {name: path for name, path in found.items() if path}


def resolved_tokenizer(
    repository: Repository, config: Mapping[str, Any], vocabulary: int | None = None
) -> Tokenizer:
    """`config` holds the keys that an export passes on. With `vocabulary`, it is for prompts."""
    name, files = repository.name, tokenizer_files(repository)
    if files.keys() <= set(_BESIDE_IT):
        raise InputError(
            f"{name} has no tokenizer.json, nor vocab.json with merges.txt, nor vocab.txt. "
            "Save one beside the weights: "
            "transformers.AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)"
        )
    stated = read_json(files[TOKENIZER_CONFIG]) if TOKENIZER_CONFIG in files else None
    # Without a config, AutoTokenizer would put the family's rules in place of the file's.
    is_alone = TOKENIZER_JSON in files and stated is None
    if TOKENIZER_JSON in files and not vocabulary and "auto_map" in (stated or {}):
        logger.warning(
            "%s has its own code, which is not run. Its %s stands.", name, TOKENIZER_JSON
        )
        is_alone = True
    with _explained(f"Cannot read the tokenizer of {name}") as transformers:
        loader = transformers.PreTrainedTokenizerFast if is_alone else transformers.AutoTokenizer
        loaded = loader.from_pretrained(
            **repository.address, local_files_only=True, trust_remote_code=False
        )
    if not hasattr(loaded, "backend_tokenizer"):
        raise InputError(
            f"The tokenizer of {name}, {type(loaded).__name__}, has no form as a tokenizer.json. "
            "`jaxfourier ask` with --endpoint needs none."
        )
    if vocabulary and loaded.split_special_tokens:
        raise InputError(f"The tokenizer of {name} sets split_special_tokens. Remove that key.")
    backend = loaded.backend_tokenizer
    backend.no_padding()
    if vocabulary:
        backend = _without_closing_tokens(name, _fitted(name, backend, vocabulary))
    named = loaded.special_tokens_map
    dropped = {key: token for key, token in named.items() if backend.token_to_id(token) is None}
    kept = {key: token for key, token in named.items() if token and key not in dropped}
    standard = transformers.PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES
    own: dict[str, Any] = {key: token for key, token in kept.items() if key in standard}
    if extra := {key: token for key, token in kept.items() if key not in standard}:
        own["extra_special_tokens"] = extra
    if loaded.chat_template:
        templates = loaded.chat_template
        own["chat_template"] = (
            templates.get("default") if isinstance(templates, dict) else templates
        )
    generation = read_json(files[GENERATION_CONFIG]) if GENERATION_CONFIG in files else {}
    passed_on = dict(config) | ({_DROPPED_TOKENS: dropped} if dropped else {})
    return Tokenizer(name, backend, SourceSettings(passed_on, own, generation))


def chat_prompts(
    tokenizer: Tokenizer,
    conversations: Sequence[list[dict[str, str]]],
    options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Return each conversation as the model's chat template writes it, up to the reply.

    Jinja's sandbox runs the template.

    Args:
        tokenizer: That of a Hugging Face model.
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
    with _explained(f"The chat template of {tokenizer.name} fails") as transformers:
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
        without = {key: other for key, other in options.items() if key != name}
        changed = without | {name: not value} if isinstance(value, bool) else without
        has_effect = True  # A template that fails on the change reads the option.
        with suppress(InputError):
            has_effect = chat_prompts(tokenizer, [conversation], changed) != prompt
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


def _fitted(name: str, backend: tokenizers.Tokenizer, vocabulary: int) -> tokenizers.Tokenizer:
    """Without tokens that were added after the model was made, such as one for padding."""
    if (size := backend.get_vocab_size()) <= vocabulary:
        return backend
    starts = backend.encode("").ids[:1]
    if backend.get_vocab_size(with_added_tokens=False) > vocabulary or starts >= [vocabulary]:
        raise InputError(
            f"The tokenizer of {name} has {size:,} tokens, but the model has only "
            f"{vocabulary:,}. They do not belong together."
        )
    content = json.loads(backend.to_str())
    content["added_tokens"] = [it for it in content["added_tokens"] if it["id"] < vocabulary]
    return tokenizers.Tokenizer.from_str(json.dumps(content))


def _without_closing_tokens(name: str, backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """The answer follows a prompt, so the prompt must not be closed."""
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
def _explained(heading: str) -> Iterator[ModuleType]:
    transformers = _transformers()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Its warnings are of uses that we never make.
    try:
        yield transformers
    except Exception as error:  # It raises every kind.
        cause = " ".join(str(error).split())[:_LONGEST_CAUSE].rstrip(".")
        if "trust_remote_code" in str(error):
            cause = "it needs the model's own code (auto_map), which is never run"
        raise InputError(f"{heading}: {cause}.") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


@cache
def _transformers() -> Any:
    library = logging.getLogger("transformers")
    library.addFilter(quiet := lambda record: "PyTorch was not found" not in str(record.msg))
    import transformers

    library.removeFilter(quiet)
    return transformers
