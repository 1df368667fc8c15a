"""The parts of config.json that families share. A key that affects the logits is read or refused.

Defaults are those of transformers.
"""

import math
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from jaxfourier.models.config import Activation, DecoderConfig, Rotary

# Export writes the first name of each.
_ACTIVATIONS: dict[str, Activation] = {
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}

Size = Annotated[int, Field(ge=1, le=2**24)]
Layers = Annotated[int, Field(ge=1, le=1_024)]


class StoredConfig(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    vocab_size: Size
    tie_word_embeddings: bool = False

    def decoder(self) -> DecoderConfig:
        """Raises ValueError for what the decoder cannot do."""
        raise NotImplementedError

    @classmethod
    def written(cls, config: DecoderConfig) -> dict[str, Any]:
        """The inverse of `decoder`, for a config that is of this family."""
        raise NotImplementedError


class GptConfig(StoredConfig):
    """In GPT-2's words."""

    n_positions: Size
    n_embd: Size
    n_layer: Layers
    n_head: Size
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: PositiveFloat = 1e-5

    def decoder(self) -> DecoderConfig:
        _require_divides("n_head", self.n_head, "n_embd", self.n_embd)
        return DecoderConfig(
            vocabulary=self.vocab_size,
            context=self.n_positions,
            width=self.n_embd,
            layers=self.n_layer,
            heads=self.n_head,
            mlp_width=self.n_inner or 4 * self.n_embd,
            activation=_activation("activation_function", self.activation_function),
            norm_epsilon=self.layer_norm_epsilon,
            tied_head=self.tie_word_embeddings,
        )

    @classmethod
    def written(cls, config: DecoderConfig) -> dict[str, Any]:
        return {
            "vocab_size": config.vocabulary,
            "n_positions": config.context,
            "n_embd": config.width,
            "n_layer": config.layers,
            "n_head": config.heads,
            "n_inner": config.mlp_width,
            "activation_function": _activation_name(config),
            "layer_norm_epsilon": config.norm_epsilon,
            "tie_word_embeddings": config.tied_head,
        }


class Rope(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3"]
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: float = Field(gt=0, le=1)
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt | None = None


class RopeConfig(StoredConfig):
    """In the words of NeoX and its successors."""

    ROTARY_SHARE: ClassVar[float] = 1.0
    BASE_KEY: ClassVar[str] = "rope_theta"
    SHARE_KEY: ClassVar[str] = "partial_rotary_factor"
    """The older keys, which stand at the top of config.json."""

    max_position_embeddings: Size = 2_048
    hidden_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    intermediate_size: Size
    hidden_act: str
    rope_parameters: Rope

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, content: dict[str, Any]) -> dict[str, Any]:
        rope = content.get("rope_scaling") or content.get("rope_parameters") or {}
        if isinstance(rope, dict):
            share = content.get(cls.SHARE_KEY)
            older = {
                "rope_type": rope.get("type", "default"),
                "rope_theta": content.get(cls.BASE_KEY, 10_000.0),
                "partial_rotary_factor": cls.ROTARY_SHARE if share is None else share,
            }
            rope = older | rope
        return content | {"rope_parameters": rope}

    def shaped(self, head_width: int | None = None, **others: Any) -> DecoderConfig:
        heads = self.num_attention_heads
        _require_divides("num_attention_heads", heads, "hidden_size", self.hidden_size)
        head_width = head_width or self.hidden_size // heads
        return DecoderConfig(
            vocabulary=self.vocab_size,
            context=self.max_position_embeddings,
            width=self.hidden_size,
            layers=self.num_hidden_layers,
            heads=heads,
            mlp_width=self.intermediate_size,
            activation=_activation("hidden_act", self.hidden_act),
            tied_head=self.tie_word_embeddings,
            rotary=self._rotary(head_width),
            inner_width=None if heads * head_width == self.hidden_size else heads * head_width,
            **others,
        )

    def heads_per_key(self, num_key_value_heads: int | None) -> int:
        heads = self.num_attention_heads
        keys = num_key_value_heads or heads
        _require_divides("num_key_value_heads", keys, "num_attention_heads", heads)
        return heads // keys

    def _rotary(self, head_width: int) -> Rotary:
        rope = self.rope_parameters
        width = int(head_width * rope.partial_rotary_factor)
        require_rotary_width(self.SHARE_KEY, width, head_width)
        if rope.rope_type != "llama3":
            stretch = rope.factor if rope.rope_type == "linear" else 1.0
            return Rotary(width, rope.rope_theta, stretch=stretch)
        if rope.low_freq_factor >= rope.high_freq_factor:
            raise ValueError("low_freq_factor is not below high_freq_factor")
        context = rope.original_max_position_embeddings or self.max_position_embeddings
        waves = context / rope.high_freq_factor, context / rope.low_freq_factor
        return Rotary(width, rope.rope_theta, "halves", rope.factor, *waves)

    @classmethod
    def written(cls, config: DecoderConfig) -> dict[str, Any]:
        """With the older keys, which transformers 4 and 5 both read."""
        rotary = config.rotary or Rotary(config.head_width)
        share = rotary.width / config.head_width
        if int(config.head_width * share) < rotary.width:
            share = math.nextafter(share, 1)
        scaling: dict[str, Any] | None = {"rope_type": "linear", "factor": rotary.stretch}
        if rotary.stretch_from:
            context = math.ceil(rotary.stretch_fully_from)
            scaling = {
                "rope_type": "llama3",
                "factor": rotary.stretch,
                "original_max_position_embeddings": context,
                "low_freq_factor": context / rotary.stretch_fully_from,
                "high_freq_factor": context / rotary.stretch_from,
            }
        elif rotary.stretch == 1:
            scaling = None
        return {
            "vocab_size": config.vocabulary,
            "max_position_embeddings": config.context,
            "hidden_size": config.width,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "intermediate_size": config.mlp_width,
            "hidden_act": _activation_name(config),
            "tie_word_embeddings": config.tied_head,
            "rope_scaling": scaling,
            cls.BASE_KEY: rotary.base,
            **({} if share == cls.ROTARY_SHARE == 1 else {cls.SHARE_KEY: share}),
        }


def require_rotary_width(key: str, width: int, head_width: int) -> None:
    if width % 2 or not 0 < width <= head_width:
        raise ValueError(
            f"{key} turns {width} of a head's {head_width} dimensions, not whole pairs"
        )


def _require_divides(key: str, value: int, whole_key: str, whole: int) -> None:
    if whole % value:
        raise ValueError(f"{key} does not divide {whole_key}")


def _activation(key: str, name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ValueError(f"{key} {name!r} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _activation_name(config: DecoderConfig) -> str:
    return next(name for name, ours in _ACTIVATIONS.items() if ours == config.activation)
