"""Builds an arm's architecture from that of its base and the changes that the study asks for."""

import json
import math
from dataclasses import replace
from typing import Any

from jaxfourier.config.settings import ARCHITECTURE_KEYS, Arm
from jaxfourier.errors import InputError
from jaxfourier.models.config import Rotary, TransformerConfig
from jaxfourier.tasks.encodings.base import NumberEncoding
from jaxfourier.training.setup.bases import Base


def arm_config(arm: Arm, base: Base, encoding: NumberEncoding) -> TransformerConfig:
    """Return the config of the arm's model, with a row for each token of its encoding."""
    config = changed_architecture(base.config, arm)
    known = encoding.plain.size if base.embedding_model else config.vocabulary
    if arm.needs_pretrained and encoding.size > known:
        raise InputError(
            f"task.number_tokens = {arm.task.number_tokens} needs a token for each number below "
            f"{len(encoding.number_ids):,}, and the embedding of "
            f"{arm.embedding.base or arm.model.base} stops at "
            f"{len(encoding.plain.number_ids) - 1}. Use smaller groups, or random weights."
        )
    # A parent's encoding may have been another one.
    changes: dict[str, Any] = {"fourier_places": 0} | encoding.config_changes(config.width)
    return replace(config, vocabulary=max(config.vocabulary, encoding.size), **changes)


def changed_architecture(base: TransformerConfig, arm: Arm) -> TransformerConfig:
    model = arm.model
    requested = model.model_dump(include=set(ARCHITECTURE_KEYS), exclude_none=True)
    changed = {key: value for key, value in requested.items() if value != getattr(base, key)}
    if changed and model.weights == "pretrained":
        fixed = ", ".join(f"model.{key} = {json.dumps(getattr(base, key))}" for key in changed)
        raise InputError(
            f"the pre-trained weights of {model.base} need {fixed}. "
            'Leave these keys out, or set model.weights = "random".'
        )
    width, heads = requested.get("width", base.width), requested.get("heads", base.heads)
    layers = requested.get("layers", base.layers)
    derived: dict[str, Any] = {"attention_rate": model.attention_rate}
    head_width = base.head_width
    if changed.keys() & {"width", "heads"}:
        if width % heads:
            raise InputError(f"model.heads = {heads} does not divide model.width = {width}.")
        head_width = width // heads
        derived |= {"inner_width": None, "heads_per_key": math.gcd(base.heads_per_key, heads)}
    if "width" in changed:
        derived["mlp_width"] = 4 * width
        derived["embedding_scale"] = math.sqrt(width) if base.embedding_scale != 1 else 1.0
    if "norm" in changed:
        derived["gain_offset"] = 0.0
    if changed.get("tied_head"):
        derived["head_bias"] = False
    if base.windows:  # Further layers are like the last.
        windows = (*base.windows, *base.windows[-1:] * layers)[:layers]
        derived["windows"] = windows if any(windows) else ()
    derived["rotary"] = None
    if requested.get("positions", base.positions) == "rotary":
        is_resized = bool(changed.keys() & {"width", "heads", "context"})
        derived["rotary"] = _fitted_rotary(base, head_width, is_resized)
    return replace(base, **derived | requested)


def _fitted_rotary(base: TransformerConfig, head_width: int, is_resized: bool) -> Rotary:
    """Return the rotary settings for the new size of an attention head.

    If the base model rotates a quarter of each attention head, so does the resized one. That part
    must have an even size.
    """
    if base.rotary and not is_resized:
        return base.rotary
    if head_width % 2 and (head_width != base.head_width or not base.rotary):
        raise InputError(
            "rotary positions turn pairs of dimensions, and model.width / model.heads is "
            f"{head_width}. Make it even."
        )
    if not base.rotary:
        return Rotary(head_width)
    width = 2 * max(1, base.rotary.width * head_width // base.head_width // 2)
    if base.rotary.long_rope:  # Its factors suit only the base's attention heads and context.
        return Rotary(width, base.rotary.base)
    return replace(base.rotary, width=width)
