"""Base classes that read and write the config keys that several model families share.

Every key that affects the logits is either read or refused. transformers has already resolved the
config, so the defaults are filled in and older keys are translated.
"""

import math
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from jaxfourier.models.config import Activation, Rotary, TransformerConfig
from jaxfourier.models.hf.families.rope import Rope, require_rotary_width, written_scaling

# If several names mean the same activation, an export writes the first of them.
ACTIVATIONS: dict[str, Activation] = {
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
    """The keys of config.json that every family has."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    vocab_size: Size
    tie_word_embeddings: bool = False
    is_causal: Literal[True] = True
    per_layer_config: Annotated[dict[Any, Any], Field(max_length=0)] | None = None

    def to_transformer_config(self) -> TransformerConfig:
        """Convert this config. Raise a ValueError if the transformer does not support it."""
        raise NotImplementedError

    @classmethod
    def written(cls, config: TransformerConfig) -> dict[str, Any]:
        """Return the config.json entries for a `config` that belongs to this family.

        This is the inverse of `to_transformer_config`.
        """
        raise NotImplementedError


class GptConfig(StoredConfig):
    """A config that uses the key names of GPT-2."""

    n_positions: Size
    n_embd: Size
    n_layer: Layers
    n_head: Size
    n_inner: Size | None
    activation_function: str
    layer_norm_epsilon: PositiveFloat

    def to_transformer_config(self) -> TransformerConfig:
        _require_divides("n_head", self.n_head, "n_embd", self.n_embd)
        return TransformerConfig(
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
    def written(cls, config: TransformerConfig) -> dict[str, Any]:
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


class RopeConfig(StoredConfig):
    """A config with rotary positions, which uses the key names of GPT-NeoX and its successors."""

    ROTARY_SHARE: ClassVar[float | None] = None
    """The default share of an attention head that is rotated. If None, it must be all of it."""
    BASE_KEY: ClassVar[str] = "rope_theta"
    """The older, top-level key of config.json for the base of the rotary positions."""
    SHARE_KEY: ClassVar[str] = "partial_rotary_factor"
    """The older, top-level key of config.json for the share that is rotated."""

    max_position_embeddings: Size
    hidden_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    intermediate_size: Size
    hidden_act: str
    rope_parameters: Rope

    def shaped(self, **others: Any) -> TransformerConfig:
        """Return a `TransformerConfig` with this config's sizes, and `others` as further fields."""
        heads = self.num_attention_heads
        rope = self.rope_parameters
        if not self.head_dim:
            _require_divides("num_attention_heads", heads, "hidden_size", self.hidden_size)
        head_width = self.head_dim or self.hidden_size // heads
        key_heads = self.num_key_value_heads or heads
        _require_divides("num_key_value_heads", key_heads, "num_attention_heads", heads)
        if self.ROTARY_SHARE is None and rope.partial_rotary_factor != 1:
            raise ValueError("partial_rotary_factor is not 1")
        rotary_width = int(head_width * rope.partial_rotary_factor)
        require_rotary_width(self.SHARE_KEY, rotary_width, head_width)
        rotary, context = rope.rotary(rotary_width, self.max_position_embeddings)
        return TransformerConfig(
            vocabulary=self.vocab_size,
            context=context,
            width=self.hidden_size,
            layers=self.num_hidden_layers,
            heads=heads,
            mlp_width=self.intermediate_size,
            activation=_activation("hidden_act", self.hidden_act),
            tied_head=self.tie_word_embeddings,
            rotary=rotary,
            heads_per_key=heads // key_heads,
            inner_width=None if heads * head_width == self.hidden_size else heads * head_width,
            **others,
        )

    @classmethod
    def written(cls, config: TransformerConfig) -> dict[str, Any]:
        """Return the config.json entries under the older keys, which transformers 4 and 5 read."""
        rotary = config.rotary or Rotary(config.head_width)
        share = rotary.width / config.head_width
        if int(config.head_width * share) < rotary.width:
            share = math.nextafter(share, 1)
        max_positions = rotary.long_rope.long_context if rotary.long_rope else config.context
        return {
            "vocab_size": config.vocabulary,
            "max_position_embeddings": max_positions,
            "hidden_size": config.width,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "num_key_value_heads": config.heads // config.heads_per_key,
            "head_dim": config.head_width,
            "intermediate_size": config.mlp_width,
            "hidden_act": _activation_name(config),
            "tie_word_embeddings": config.tied_head,
            "rope_scaling": written_scaling(rotary, config.context),
            cls.BASE_KEY: rotary.base,
            **({} if share == (cls.ROTARY_SHARE or 1) == 1 else {cls.SHARE_KEY: share}),
        }


class GatedConfig(RopeConfig):
    """The config of Llama and similar models, which have RMS norms and a gated MLP."""

    rms_norm_eps: PositiveFloat

    def gated(self, **others: Any) -> TransformerConfig:
        """Return a `TransformerConfig` like `shaped`, with RMS norms and a gated MLP.

        Attention and the MLP have no biases, unless `others` says so.
        """
        unbiased = {"attention_bias": False, "mlp_bias": False}
        return self.shaped(
            norm="rms", norm_epsilon=self.rms_norm_eps, gated_mlp=True, **unbiased | others
        )

    def in_every_layer(self, window: int | None) -> tuple[int, ...]:
        """Return the same sliding window for every layer, or () if there is no window."""
        return (window,) * self.num_hidden_layers if window else ()

    @classmethod
    def written(cls, config: TransformerConfig) -> dict[str, Any]:
        biases = {"attention_bias": config.attention_bias, "mlp_bias": config.mlp_bias}
        window = {"sliding_window": max(config.windows, default=None)}
        return (
            super().written(config)
            | {"rms_norm_eps": config.norm_epsilon}
            | {key: value for key, value in (biases | window).items() if key in cls.model_fields}
        )


def _require_divides(key: str, value: int, whole_key: str, whole: int) -> None:
    if whole % value:
        raise ValueError(f"{key} does not divide {whole_key}")


def _activation(key: str, name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise ValueError(f"{key} {name!r} is not one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def _activation_name(config: TransformerConfig) -> str:
    return next(name for name, activation in ACTIVATIONS.items() if activation == config.activation)
