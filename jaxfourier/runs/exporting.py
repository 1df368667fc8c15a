"""Converts a model to the files of a Hugging Face folder."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy

from jaxfourier.errors import InputError
from jaxfourier.inference.model import Model, Training
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.hf.families.family import Family
from jaxfourier.models.hf.families.table import family_of
from jaxfourier.models.hf.normless import with_identity_norms
from jaxfourier.models.hf.pretrained import FROM_A_RUN
from jaxfourier.models.hf.resolving import (
    GENERATION_CONFIG,
    TOKEN_IDS,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
)
from jaxfourier.models.hf.tensors import INDEX, SINGLE_FILE, cast
from jaxfourier.models.weights import EMBEDDING, HEAD
from jaxfourier.runs.lineage.leaks import ANCESTORS, ancestors_of_model
from jaxfourier.tasks.answer_formats import SeveralTokens
from jaxfourier.tasks.tokenizer import SourceSettings, Tokenizer

SHARD_BYTES = 2**30
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>")


def exported_files(
    model: Model, dtype: str, companions: Mapping[str, bytes]
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each file of the exported model.

    `companions` are further files to include unchanged. config.json comes last, so that a folder
    that was only partly written is not taken for a model.
    """
    tokenizer = model.tokenizer
    if not tokenizer.is_standard:
        raise InputError(
            f"{model.name} writes numbers in its own way (task.number_tokens), which a tokenizer "
            "of transformers would not. Its weights are in `jaxfourier.load(...).weights`."
        )
    config, weights = _expressible(model, dtype)
    source = _source_of(model)
    run = model.training
    if run:  # The base's settings, such as a penalty on repeats, were not made for its answers.
        ids = {key: (source.config | source.generation).get(key) for key in TOKEN_IDS}
        source = replace(source, generation=ids | _generation_of_run(run, model))
    family, content = family_of(config, source.config.get("model_type"))
    yield from _weight_files(model.name, family, config, weights, dtype)
    yield from (_tokenizer_files(tokenizer, source, config.context) | dict(companions)).items()

    content |= {key: source.config.get(key) for key in TOKEN_IDS}
    dropout_rates = {} if run else source.config
    content |= {key: dropout_rates.get(key, model.dropout) for key in family.dropouts}
    content |= {"torch_dtype": dtype, FROM_A_RUN: model.start != "prompted"}
    content[ANCESTORS] = ancestors_of_model(model)
    yield "config.json", _json(content)


def _expressible(model: Model, dtype: str) -> tuple[TransformerConfig, Mapping[str, Any]]:
    """Return a model with the same logits, with the parts that transformers cannot leave out."""
    config = model.config
    weights = dict[str, Any](model.weights_on_one_device)
    is_like_gpt2 = config.norm != "rms" and not config.gated_mlp
    if config.positions == "none" and is_like_gpt2:
        config = replace(config, positions="learned")
        weights["positions"] = np.zeros((config.context, config.width), np.float32)
    if config.norm != "none" or config.rotary or config.gated_mlp:
        return config, weights
    if dtype == "float16":
        raise InputError("A model without norms needs the range of float32 or bfloat16.")
    if config.tied_head:
        config = replace(config, tied_head=False)
        weights[HEAD] = weights[EMBEDDING]
    length = len(model.training.task.modular_words) if model.training else config.context
    return with_identity_norms(config, weights, length)


def _source_of(model: Model) -> SourceSettings:
    """Return the model's Hugging Face settings. If it has none, find the end token by its name."""
    special = model.tokenizer.special_tokens
    end = next((token for token in _END_TOKENS if token in special), None)
    config, tokens = ({"eos_token_id": special[end]}, {"eos_token": end}) if end else ({}, {})
    return model.tokenizer.source or SourceSettings(config, tokens, {})


def _generation_of_run(run: Training, model: Model) -> dict[str, Any]:
    """Return the settings with which transformers generates a run's answer, and nothing else."""
    answer_format = model.answer_format
    assert answer_format
    settings: dict[str, Any] = {}
    if isinstance(answer_format, SeveralTokens):
        settings["eos_token_id"] = answer_format.end_id
    else:
        settings["max_new_tokens"] = 1
    if run.head == "numbers":  # Training never compared the other tokens with these.
        others = np.setdiff1d(np.arange(model.config.vocabulary), answer_format.tokens)
        settings["suppress_tokens"] = others.tolist()
    return settings


def _tokenizer_files(
    tokenizer: Tokenizer, source: SourceSettings, context: int
) -> dict[str, bytes]:
    settings = {
        # That class takes tokenizer.json as it is. A family's own would build a new one around it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return {
        TOKENIZER_JSON: tokenizer.to_json().encode(),
        TOKENIZER_CONFIG: _json(settings | source.tokenizer),
        **({GENERATION_CONFIG: _json(source.generation)} if source.generation else {}),
    }


def _weight_files(
    name: str, family: Family, config: TransformerConfig, weights: Mapping[str, Any], dtype: str
) -> Iterator[tuple[str, bytes]]:
    table = family.key_table(config)
    sizes = {key: math.prod(entry.shape) * np.dtype(dtype).itemsize for key, entry in table.items()}
    shards: list[list[str]] = [[]]
    for key in table:
        if shards[-1] and sum(sizes[other] for other in (*shards[-1], key)) > SHARD_BYTES:
            shards.append([])
        shards[-1].append(key)
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(shards, 1):
        filename = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        weight_map |= dict.fromkeys(keys, filename)
        tensors = {key: cast(table[key].join(weights), dtype, f"{key} of {name}") for key in keys}
        content = safetensors.numpy.save(tensors, metadata={"format": "pt"})
        yield filename if len(shards) > 1 else SINGLE_FILE, content
    if len(shards) > 1:
        metadata = {"total_size": sum(sizes.values())}
        yield INDEX, _json({"metadata": metadata, "weight_map": weight_map})


def _json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
