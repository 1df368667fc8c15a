"""The shape of a decoder. Run folders record it, so a new field needs a default."""

from dataclasses import dataclass, replace
from typing import Any, Literal

Activation = Literal["gelu_tanh", "gelu", "relu", "silu"]


@dataclass(frozen=True)
class Yarn:
    """Waves that turn often in the original context stay as they are, and the others stretch."""

    original_context: int
    fast_turns: float
    slow_turns: float
    rounded: bool
    """Whether the blend between those two begins and ends at whole pairs."""


@dataclass(frozen=True)
class LongRope:
    """A factor for each pair's wavelength. Sequences past `TransformerConfig.context` take the long."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    long_context: int


@dataclass(frozen=True)
class Rotary:
    """Positions as rotations of each head's queries and keys."""

    width: int
    """How many leading dimensions of a head turn."""
    base: float = 10_000.0
    pairs: Literal["halves", "adjacent"] = "halves"
    stretch: float = 1.0
    """Wavelengths are multiplied by this."""
    stretch_from: float = 0.0
    stretch_fully_from: float = 0.0
    """If set, waves shorter than `stretch_from` stay as they are, and those between blend."""
    yarn: Yarn | None = None
    long_rope: LongRope | None = None
    attention_factor: float = 1.0
    """The dimensions that turn are multiplied by this."""


@dataclass(frozen=True)
class TransformerConfig:
    vocabulary: int
    context: int
    width: int
    layers: int
    heads: int
    mlp_width: int
    activation: Activation = "gelu_tanh"
    norm_epsilon: float = 1e-5
    scale_by_head_width: bool = True
    scale_by_layer: bool = False
    norm: Literal["layer", "rms", "none"] = "layer"
    attention_bias: bool = True
    tied_head: bool = True
    attention_rate: float = 1.0
    """The share of the pattern that is the softmax's. The rest is 1 for every visible key."""
    rotary: Rotary | None = None
    """Without it, positions are learned."""
    block: Literal["serial", "parallel", "parallel_one_norm", "post_norm"] = "serial"
    """In a parallel block, the MLP does not see its own layer's attention. In a post-norm block,
    the norms are on what the modules write, and not on what they read."""
    heads_per_key: int = 1
    inner_width: int | None = None
    """Of all attention heads together, where that is not the model's width."""
    gated_mlp: bool = False
    mlp_bias: bool = True
    head_bias: bool = False
    head_rows: int | None = None
    """Where training gives the head other tokens than the embedding."""
    fourier_places: int = 0
    """For FoNE, whose head is fixed: ten rows for each place, which read two entries."""
    output_bias: bool = True
    """Whether `attention_bias` holds for the output matrix too."""
    query_key_norm: Literal["none", "each_head", "all_heads"] = "none"
    windows: tuple[int, ...] = ()
    """For each layer, how many tokens a token sees, itself included. 0 is all before it."""
    embedding_scale: float = 1.0
    gain_offset: float = 0.0
    """An RMS norm multiplies by its gain plus this."""

    @classmethod
    def from_table(cls, table: dict[str, Any]) -> "TransformerConfig":
        """The inverse of `dataclasses.asdict`."""
        return _nested(cls, table)

    def for_length(self, length: int) -> "TransformerConfig":
        """LongRoPE turns every token of a long sequence otherwise, so that is another model."""
        if not (self.rotary and (rope := self.rotary.long_rope) and length > self.context):
            return self
        rotary = replace(self.rotary, long_rope=replace(rope, short_factors=rope.long_factors))
        return replace(self, rotary=rotary, context=rope.long_context)

    @property
    def without_depth(self) -> "TransformerConfig":
        """For programs that take the layers one at a time, so that all depths share them."""
        return replace(self, layers=0)

    @property
    def query_width(self) -> int:
        return self.inner_width or self.width

    @property
    def key_width(self) -> int:
        return self.query_width // self.heads_per_key

    @property
    def head_width(self) -> int:
        return self.query_width // self.heads

    def attention_scale(self, layer: Any) -> Any:
        scale = self.head_width**-0.5 if self.scale_by_head_width else 1.0
        return scale / (layer + 1) if self.scale_by_layer else scale


def _nested(kind: type, table: dict[str, Any]) -> Any:
    parts = {"rotary": Rotary, "yarn": Yarn, "long_rope": LongRope}
    values = {key: tuple(it) if isinstance(it, list) else it for key, it in table.items()}
    return kind(
        **values | {key: _nested(parts[key], table[key]) for key in parts if table.get(key)}
    )
