"""A one-layer model of modular arithmetic, from a file of its weights alone.

Such a file does not say how its matrices are turned or what its prompts are. Where the shapes leave
a choice, the reading that answers the task is the right one.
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
_OF_A_LATER_LAYER = re.compile(r"blocks\.[1-9]")
_OF_A_NORM = re.compile(r"(?<![^.])(ln|norm|layer_?norm)")
_NO_MODULUS = f"it needs 2 positions or more, and the tokens of a modulus in 3..{MAX_MODULUS:,}"
_PROBLEMS_SHOWN = 25
_PAIRS_TRIED = 512
_FLAWLESS = 0.99
_DECAYED = 1e-3
# A wrong reading answers at chance, and a right one at least the pairs that it has learnt by heart.
_ABOVE_GUESSING = 0.15

logger = logging.getLogger(__name__)


class _Reading(NamedTuple):
    layout: Layout
    config: TransformerConfig


def is_weights_file(path: Path) -> bool:
    """By its name too, so that a mistyped one is not looked for on the hub."""
    return os.path.isfile(path) or (path.suffix.lower() in _SUFFIXES and not os.path.isdir(path))


def read_weights_file(
    path: Path, attention_rate: Any = None, activation: str | None = None
) -> tuple[TransformerConfig, Weights]:
    """The last token is "=". If prompts have none, the context is 2, and that row is zero."""
    rate, activation = 1.0 if attention_rate is None else attention_rate, activation or "relu"
    if not isinstance(rate, Real) or not 0 <= float(rate) <= 1:
        raise InputError(f"The attention rate is a number from 0 to 1; got {rate!r:.80}.")
    require_choice("activation", activation, ACTIVATIONS)
    tensors, unused = _read_tensors(path)
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    given: dict[str, Any] = {"attention_rate": float(rate), "activation": activation}
    readings = [
        _Reading(layout, replace(config, **given))
        for layout in layouts.fitting_layouts(shapes)
        for config in _configs(layout, shapes)
    ]
    if not readings:
        raise _refusal(path, _problems(shapes, unused) or [_NO_MODULUS])
    published = layouts.published_layouts(shapes)
    readings.sort(key=lambda each: each.layout not in published)
    reading = _answering(readings, tensors) or _without_evidence(path, readings, shapes)
    norms = list(filter(_OF_A_NORM.search, unused))
    if norms and _above_guessing(reading.config, _weights(reading, tensors)) < _FLAWLESS:
        raise InputError(f"{path} has norms ({_listing(norms)}), and `circuit` takes none.")
    positions = layouts.axis_sizes(reading.layout, shapes)["positions"]
    if positions > (context := reading.config.context):
        unused.append(f"the positions after the first {context}")
    if unused:
        logger.warning("%s is read without %s.", path, _listing(unused))
    queries, values = (np.linalg.norm(tensors[f"blocks.0.attn.W_{part}"]) for part in "QV")
    if attention_rate is None and queries < _DECAYED * values:  # It may answer all the same.
        logger.warning(
            "The queries of %s have decayed to nothing, as under constant attention. If it was "
            "trained so, give --attention-rate 0, or these results are of another model.",
            path,
        )
    return reading.config, _weights(reading, tensors)


def _read_tensors(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """Those that the model uses, and the keys of the others."""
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
    if _missing(shapes) or any(map(_OF_A_LATER_LAYER.match, unused)):
        raise _refusal(path, _problems(shapes, unused))
    return {key: stored.read(keys[key]) for key in shapes}, unused


def _configs(layout: Layout, shapes: Shapes) -> Iterator[TransformerConfig]:
    """For the prompt "a b =", and for "a b" with and without a spare token."""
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


def _weights(reading: _Reading, tensors: dict[str, np.ndarray]) -> Weights:
    """A bias that the file lacks is zero."""
    config = reading.config
    weights = {name: np.zeros(shape, np.float32) for name, shape in weight_shapes(config).items()}
    for key, axes in reading.layout.items():
        weights[KEYS[key].names[key]] = layouts.as_ours(key, axes, tensors[key])
    rows = (0, config.vocabulary - len(weights[EMBEDDING])), (0, 0)
    positions = weights["positions"][: config.context]
    return weights | {EMBEDDING: np.pad(weights[EMBEDDING], rows), "positions": positions}


def _answering(readings: list[_Reading], tensors: dict[str, np.ndarray]) -> _Reading | None:
    """The first that is half as good as any. A matrix that is nearly symmetric works both ways."""
    scores = []
    for reading in readings:
        scores.append(_above_guessing(reading.config, _weights(reading, tensors)))
        if scores[0] >= 1 / 2:
            return reading
    least = max(_ABOVE_GUESSING, max(scores) / 2)
    return next((it for it, score in zip(readings, scores, strict=True) if score >= least), None)


def _above_guessing(config: TransformerConfig, weights: Weights) -> float:
    """On its best operation: its share of the way from one constant answer to 100%."""
    modulus, form = config.vocabulary - 1, modular.form_of_length(config.context)
    pairs = np.random.RandomState(0).randint(modulus, size=(_PAIRS_TRIED, 2))
    logits = compiled_logits(config, form, weights, modular.prompts_of(form, pairs, modulus))
    given, gains = np.asarray(logits)[:, :modulus].argmax(axis=-1), []
    for name in modular_tasks():
        answers = TASKS[name].operation(*pairs.T) % modulus
        guessing = np.bincount(answers).max() / len(answers)
        gains.append((np.mean(given == answers) - guessing) / (1 - guessing))
    return max(gains)


def _without_evidence(path: Path, readings: list[_Reading], shapes: Shapes) -> _Reading:
    """A model may not have learnt its task. It is then read if it has one published layout."""
    advice = "If it has constant attention or no ReLU, give --attention-rate or --activation."
    published = [each for each in readings if each.layout in layouts.published_layouts(shapes)]
    if not published or any(each.layout != published[0].layout for each in published):
        raise InputError(
            f"The shapes in {path} do not tell how its matrices are turned, and it answers no "
            f"task of {', '.join(modular_tasks())} in any of the {len(readings)} ways. {advice}"
        )
    logger.warning("%s answers at chance. %s", path, advice)
    return published[0]


def _missing(shapes: Shapes) -> list[str]:
    return [key for stored in layouts.WEIGHTS for key in stored.names if key not in shapes]


def _problems(shapes: Shapes, unused: list[str]) -> list[str]:
    """Against the nearer of the published layouts. Every mismatch is reported."""
    wrong = (layouts.mismatches(layout, shapes) for layout in layouts.published_layouts(shapes))
    problems = [f"missing key {key}" for key in _missing(shapes)] + min(wrong, key=len)
    is_deep = any(map(_OF_A_LATER_LAYER.match, unused))
    return problems + [f"unknown key {key}" for key in unused if problems or is_deep]


def _refusal(path: Path, problems: list[str]) -> InputError:
    heading = (
        f"{path} is not a one-layer model under the key names of TransformerLens or of Nanda et "
        "al. (For a Hugging Face model, give its folder.)"
    )
    return InputError("\n  ".join([heading, _listing(problems, "\n  ")]))


def _listing(items: list[str], between: str = ", ") -> str:
    more = [f"and {len(items) - _PROBLEMS_SHOWN} more"] * (len(items) > _PROBLEMS_SHOWN)
    return between.join([*items[:_PROBLEMS_SHOWN], *more])
