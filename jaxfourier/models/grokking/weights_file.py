"""Reads a one-layer model of modular arithmetic from a file that holds only its weights.

Such a file does not say which of its matrices are transposed, or what its prompts look like. If the
shapes allow several interpretations, the one under which the model solves a task is chosen.
"""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxfourier.config.settings import MAX_MODULUS
from jaxfourier.errors import InputError, require_choice
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.grokking import layouts
from jaxfourier.models.grokking.layouts import KEYS, Layout, Shapes
from jaxfourier.models.grokking.shape import config_for
from jaxfourier.models.grokking.tabled import compiled_logits
from jaxfourier.models.hf import torch_files
from jaxfourier.models.hf.tensors import UNQUANTISED, Tensors
from jaxfourier.models.transformer import ACTIVATIONS
from jaxfourier.models.weights import EMBEDDING, Weights, weight_shapes
from jaxfourier.tasks import modular
from jaxfourier.tasks.table import TASKS, modular_tasks

_SUFFIXES = (".safetensors", ".pkl", ".gguf", *torch_files.SUFFIXES)
_BUFFERS = ("blocks.0.attn.mask", "blocks.0.attn.IGNORE")
_LATER_LAYER_KEY = re.compile(r"blocks\.[1-9]")
_NORM_KEY = re.compile(r"(?<![^.])(ln|norm|layer_?norm)")
_NO_MODULUS = f"it needs 2 positions or more, and the tokens of a modulus in 3..{MAX_MODULUS:,}"
_PROBLEMS_SHOWN = 25
_PAIRS_TRIED = 512
_NEAR_PERFECT_SCORE = 0.99
_DECAYED_QUERY_RATIO = 1e-3
# A wrong candidate answers at chance. The right one answers at least the pairs that it memorised.
_MIN_SCORE = 0.15

logger = logging.getLogger(__name__)


class _Candidate(NamedTuple):
    """One possible interpretation of the tensors in a file."""

    layout: Layout
    config: TransformerConfig


def is_weights_file(path: Path) -> bool:
    """Return whether the path is a file, or has a weights file's suffix and is not a folder.

    The suffix counts so that a mistyped file name is not looked up on the hub.
    """
    return os.path.isfile(path) or (path.suffix.lower() in _SUFFIXES and not os.path.isdir(path))


def read_weights_file(
    path: Path, attention_rate: Any = None, activation: str | None = None
) -> tuple[TransformerConfig, Weights]:
    """Return the config and the weights of the one-layer model in a file.

    The last token of the vocabulary is "=". If the model's prompts have no "=", the context is 2,
    and an embedding row of zeros is added if the file has no row for that token.
    """
    rate = 1.0 if attention_rate is None else attention_rate
    activation = activation or "relu"
    if not isinstance(rate, Real) or not 0 <= float(rate) <= 1:
        raise InputError(f"The attention rate is a number from 0 to 1; got {rate!r:.80}.")
    require_choice("activation", activation, ACTIVATIONS)
    tensors, unused = _read_tensors(path)
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    overrides: dict[str, Any] = {"attention_rate": float(rate), "activation": activation}
    candidates = [
        _Candidate(layout, replace(config, **overrides))
        for layout in layouts.fitting_layouts(shapes)
        for config in _configs(layout, shapes)
    ]
    if not candidates:
        raise _format_error(path, _problems(shapes, unused) or [_NO_MODULUS])
    published = layouts.published_layouts(shapes)
    candidates.sort(key=lambda candidate: candidate.layout not in published)
    chosen = _best_candidate(candidates, tensors) or _published_candidate(path, candidates, shapes)
    norm_keys = list(filter(_NORM_KEY.search, unused))
    if (
        norm_keys
        and _score_above_chance(chosen.config, _weights(chosen, tensors)) < _NEAR_PERFECT_SCORE
    ):
        raise InputError(
            f"{path} has norms ({_join_truncated(norm_keys)}), and `circuit` takes none."
        )
    positions = layouts.axis_sizes(chosen.layout, shapes)["positions"]
    if positions > (context := chosen.config.context):
        unused.append(f"the positions after the first {context}")
    if unused:
        logger.warning("%s is read without %s.", path, _join_truncated(unused))
    query_norm, value_norm = (
        np.linalg.norm(tensors[f"blocks.0.attn.W_{letter}"]) for letter in "QV"
    )
    # A model that was trained with constant attention may answer correctly even with a softmax.
    if attention_rate is None and query_norm < _DECAYED_QUERY_RATIO * value_norm:
        logger.warning(
            "The queries of %s have decayed to nothing, as under constant attention. If it was "
            "trained so, give --attention-rate 0, or these results are of another model.",
            path,
        )
    return chosen.config, _weights(chosen, tensors)


def _read_tensors(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the tensors that the model uses, and the keys of those that it does not use."""
    if not os.path.isfile(path):
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() == ".gguf":
        raise InputError(f"{path} has GGUF weights, which are not read. {UNQUANTISED}")
    if path.suffix.lower() == ".pkl":
        raise InputError(
            f"{path} is named like a pickle, and those are never read, because they can run code. "
            "Where you trust it, load it and save the weights alone: torch.save(STATE_DICT, 'w.pt')"
        )
    stored = Tensors(str(path), [path])
    prefixes = {key.removesuffix("embed.W_E") for key in stored.shapes if key.endswith("embed.W_E")}
    prefix = prefixes.pop() if len(prefixes) == 1 else ""  # As in model.embed.W_E.
    keys = {key.removeprefix(prefix): key for key in stored.shapes}
    unused = [key for key in keys if key not in (*KEYS, *_BUFFERS)]
    shapes = {key: stored.shapes[keys[key]] for key in KEYS if key in keys}
    if _missing_keys(shapes) or any(map(_LATER_LAYER_KEY.match, unused)):
        raise _format_error(path, _problems(shapes, unused))
    return {key: stored.read(keys[key]) for key in shapes}, unused


def _configs(layout: Layout, shapes: Shapes) -> Iterator[TransformerConfig]:
    """Yield a config for the prompt "a b =", and for "a b" with and without an unused token."""
    sizes = layouts.axis_sizes(layout, shapes)
    tokens, classes, width = sizes["tokens"], sizes["classes"], sizes["width"]
    for context, modulus in ((3, tokens - 1), (2, classes), (2, tokens - 1)):
        if context <= sizes["positions"] and 3 <= modulus <= MAX_MODULUS:
            yield replace(
                config_for(modulus, context),
                width=width,
                heads=sizes["heads"],
                inner_width=None if sizes["inner"] == width else sizes["inner"],
                mlp_width=sizes["neurons"],
                attention_bias=any(".attn.b_" in key for key in shapes),
                head_bias="unembed.b_U" in shapes,
                head_rows=None if classes > modulus else classes,
            )


def _weights(candidate: _Candidate, tensors: dict[str, np.ndarray]) -> Weights:
    """Convert the tensors to our weights. A bias that the file lacks is zero."""
    config = candidate.config
    weights = {name: np.zeros(shape, np.float32) for name, shape in weight_shapes(config).items()}
    for key, axes in candidate.layout.items():
        weights[KEYS[key].names[key]] = layouts.as_ours(key, axes, tensors[key])
    padding = (0, config.vocabulary - len(weights[EMBEDDING])), (0, 0)
    positions = weights["positions"][: config.context]
    return weights | {EMBEDDING: np.pad(weights[EMBEDDING], padding), "positions": positions}


def _best_candidate(
    candidates: list[_Candidate], tensors: dict[str, np.ndarray]
) -> _Candidate | None:
    """Return the first candidate that scores at least half of the best score.

    Return None if none is clearly above chance. Several candidates may score well, because a nearly
    symmetric matrix also works when it is transposed.
    """
    scores = []
    for candidate in candidates:
        scores.append(_score_above_chance(candidate.config, _weights(candidate, tensors)))
        if scores[0] >= 1 / 2:
            return candidate
    threshold = max(_MIN_SCORE, max(scores) / 2)
    scored = zip(candidates, scores, strict=True)
    return next((candidate for candidate, score in scored if score >= threshold), None)


def _score_above_chance(config: TransformerConfig, weights: Weights) -> float:
    """Return the model's score on the modular operation that it does best.

    The score is the accuracy, rescaled so that the best constant answer gives 0 and 100% gives 1.
    """
    modulus = config.vocabulary - 1
    form = modular.form_of_length(config.context)
    pairs = np.random.RandomState(0).randint(modulus, size=(_PAIRS_TRIED, 2))
    logits = compiled_logits(config, form, weights, modular.prompts_of(form, pairs, modulus))
    predictions = np.asarray(logits)[:, :modulus].argmax(axis=-1)
    scores = []
    for name in modular_tasks():
        answers = TASKS[name].operation(*pairs.T) % modulus
        chance = np.bincount(answers).max() / len(answers)
        scores.append((np.mean(predictions == answers) - chance) / (1 - chance))
    return max(scores)


def _published_candidate(path: Path, candidates: list[_Candidate], shapes: Shapes) -> _Candidate:
    """Choose a candidate for a model that solves no task, perhaps because it has not learnt one.

    Such a model is read only if its shapes fit exactly one of the published layouts.
    """
    advice = "If it has constant attention or no ReLU, give --attention-rate or --activation."
    published = [
        candidate
        for candidate in candidates
        if candidate.layout in layouts.published_layouts(shapes)
    ]
    if not published or any(candidate.layout != published[0].layout for candidate in published):
        raise InputError(
            f"The shapes in {path} do not tell how its matrices are turned, and it answers no "
            f"task of {', '.join(modular_tasks())} in any of the {len(candidates)} ways. {advice}"
        )
    logger.warning("%s answers at chance. %s", path, advice)
    return published[0]


def _missing_keys(shapes: Shapes) -> list[str]:
    return [key for stored in layouts.WEIGHTS for key in stored.names if key not in shapes]


def _problems(shapes: Shapes, unused: list[str]) -> list[str]:
    """List every mismatch between the file and the closer of the two published layouts."""
    mismatches_by_layout = (
        layouts.mismatches(layout, shapes) for layout in layouts.published_layouts(shapes)
    )
    problems = [f"missing key {key}" for key in _missing_keys(shapes)]
    fewest = min(mismatches_by_layout, key=len)
    problems += fewest
    has_later_layers = any(map(_LATER_LAYER_KEY.match, unused))
    return problems + [f"unknown key {key}" for key in unused if problems or has_later_layers]


def _format_error(path: Path, problems: list[str]) -> InputError:
    heading = (
        f"{path} is not a one-layer model under the key names of TransformerLens or of Nanda et "
        "al. (For a Hugging Face model, give its folder.)"
    )
    return InputError("\n  ".join([heading, _join_truncated(problems, "\n  ")]))


def _join_truncated(items: list[str], separator: str = ", ") -> str:
    shown = items[:_PROBLEMS_SHOWN]
    if len(items) > _PROBLEMS_SHOWN:
        shown.append(f"and {len(items) - _PROBLEMS_SHOWN} more")
    return separator.join(shown)
