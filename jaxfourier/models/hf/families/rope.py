"""Converts between the rope_parameters of a config and the transformer's rotary positions."""

import math
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from jaxfourier.models.config import LongRope, Rotary, Yarn


class Rope(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope"]
    rope_theta: PositiveFloat
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    attention_factor: PositiveFloat | None = None
    # Parameters of Llama 3.
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # Parameters of YaRN.
    beta_fast: float | None = Field(None, ge=0)
    beta_slow: float | None = Field(None, ge=0)
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    # Parameters of LongRoPE.
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()

    def rotary(self, width: int, context: int) -> tuple[Rotary, int]:
        """Return the rotary positions, and the longest sequence length that they are valid for."""
        base = self.rope_theta
        original = self.original_max_position_embeddings or context
        factor = self.factor or context / original
        if self.rope_type == "default":
            return Rotary(width, base), context
        if self.rope_type == "linear":
            return Rotary(width, base, stretch=factor), context
        if self.rope_type == "llama3":
            if self.low_freq_factor >= self.high_freq_factor:
                raise ValueError("low_freq_factor is not below high_freq_factor")
            rotary = Rotary(
                width,
                base,
                pairs="halves",
                stretch=factor,
                stretch_from=original / self.high_freq_factor,
                stretch_fully_from=original / self.low_freq_factor,
            )
            return rotary, context

        log_factor = max(0.0, math.log(factor))
        if self.rope_type == "yarn":
            yarn = Yarn(original, self.beta_fast or 32.0, self.beta_slow or 1.0, self.truncate)
            scale = 1 + log_factor / 10
            if self.mscale and self.mscale_all_dim:
                scale = (10 + self.mscale * log_factor) / (10 + self.mscale_all_dim * log_factor)
            scale = self.attention_factor or scale
            return Rotary(width, base, stretch=factor, yarn=yarn, attention_factor=scale), context
        if {len(self.short_factor), len(self.long_factor)} != {width // 2}:
            raise ValueError(f"short_factor and long_factor do not have {width // 2} entries each")
        rope = LongRope(self.short_factor, self.long_factor, context)
        scale = self.attention_factor or math.sqrt(1 + log_factor / math.log(max(original, 2)))
        return Rotary(width, base, long_rope=rope, attention_factor=scale), min(original, context)


def written_scaling(rotary: Rotary, context: int) -> dict[str, Any] | None:
    """Return the rope_scaling entry of config.json. This is the inverse of `Rope.rotary`."""
    if rope := rotary.long_rope:
        return {
            "rope_type": "longrope",
            "factor": rope.long_context / context,
            "original_max_position_embeddings": context,
            "attention_factor": rotary.attention_factor,
            "short_factor": list(rope.short_factors),
            "long_factor": list(rope.long_factors),
        }
    if yarn := rotary.yarn:
        return {
            "rope_type": "yarn",
            "factor": rotary.stretch,
            "original_max_position_embeddings": yarn.original_context,
            "attention_factor": rotary.attention_factor,
            "beta_fast": yarn.fast_turns,
            "beta_slow": yarn.slow_turns,
            "truncate": yarn.rounded,
        }
    if rotary.stretch_from:
        original = math.ceil(rotary.stretch_fully_from)
        return {
            "rope_type": "llama3",
            "factor": rotary.stretch,
            "original_max_position_embeddings": original,
            "low_freq_factor": original / rotary.stretch_fully_from,
            "high_freq_factor": original / rotary.stretch_from,
        }
    return None if rotary.stretch == 1 else {"rope_type": "linear", "factor": rotary.stretch}


def require_rotary_width(key: str, width: int, head_width: int) -> None:
    if width % 2 or not 0 < width <= head_width:
        raise ValueError(
            f"{key} rotates {width} of a head's {head_width} dimensions, not whole pairs"
        )
