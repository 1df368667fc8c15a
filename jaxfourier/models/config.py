"""The architecture of a transformer. Run folders record it, so a new field needs a default."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal, get_args

from jaxfourier.config.settings import Activation, Norm, Positions
from jaxfourier.errors import InputError, require_choice, require_count

BlockKind = Literal["serial", "parallel", "parallel_one_norm", "post_norm"]
QueryKeyNorm = Literal["none", "each_head", "all_heads"]


@dataclass(frozen=True)
class Yarn:
    """The settings of YaRN, which extends the context of rotary positions.

    Pairs that rotate many times within the original context keep their wavelength. The others are
    stretched.
    """

    original_context: int
    fast_turns: float
    slow_turns: float
    rounded: bool
    """Whether the blend from `fast_turns` to `slow_turns` begins and ends at whole pairs."""


@dataclass(frozen=True)
class LongRope:
    """The settings of LongRoPE, which has a factor for each pair's wavelength.

    Sequences that are longer than the context use the long factors.
    """

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    long_context: int


@dataclass(frozen=True)
class Rotary:
    """The settings of rotary positions, which rotate each attention head's queries and keys."""

    width: int
    """The number of leading dimensions of an attention head that are rotated."""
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
    """The rotated dimensions are multiplied by this."""


class _DefaultRotary(Rotary):
    """Rotates whole attention heads. After `dataclasses.replace`, it is fitted to the new width."""


@dataclass(frozen=True)
class TransformerConfig:
    """The architecture of a `Transformer`. The defaults are those of GPT-2.

    Attributes:
        vocabulary: The number of tokens.
        context: The greatest number of tokens in a sequence.
        width: The size of the residual stream.
        layers: The number of blocks.
        heads: The number of attention heads in a block.
        mlp_width: The number of neurons in a block's MLP.
        activation: "gelu_tanh", "gelu", "relu" or "silu".
        gated_mlp: Whether the activations are multiplied by a second projection, as in SwiGLU.
        norm: "layer", "rms" or "none".
        positions: "learned", "rotary" or "none". By default "learned", unless `rotary` is given.
        tied_head: Whether the output layer is the token embedding.
        attention_bias, mlp_bias, head_bias: Whether attention, the MLP and the output layer have
            biases.
        output_bias: Whether `attention_bias` also applies to attention's output matrix.
        block: "serial" runs the MLP after attention. In a "parallel" block both read the same
            input, and in "parallel_one_norm" they also share a norm. "post_norm" normalises what
            they write instead of what they read.
        heads_per_key: How many attention heads share a key and a value.
        inner_width: The width of all attention heads together, if that is not `width`.
        query_key_norm: An RMS norm on queries and keys: "none", "each_head" or "all_heads".
        windows: For each layer, how many tokens a token attends to, itself included. 0 means all.
        rotary: The details of rotary positions. By default whole attention heads are rotated,
            with base 10,000.
        scale_by_head_width, scale_by_layer: Whether attention scores are divided by the square
            root of the head width, and by the number of the layer.
        attention_rate: The attention pattern is this share of the softmax. The rest is 1 for every
            visible key (Zhong et al.).
        norm_epsilon: Added to the variance in every norm.
        gain_offset: An RMS norm multiplies by its gain plus this.
        embedding_scale: Token embeddings are multiplied by this.
        head_rows: The number of logits, if an untied output layer does not have one per token.
        fourier_places: If positive, numbers are read and written as in FoNE. The embedding takes
            features, and a fixed output layer gives ten logits for each of that many digits.

    Raises:
        InputError: If a field is invalid, or does not fit another.
    """

    vocabulary: int
    context: int
    width: int
    layers: int
    heads: int
    mlp_width: int
    activation: str = "gelu_tanh"
    norm_epsilon: float = 1e-5
    scale_by_head_width: bool = True
    scale_by_layer: bool = False
    norm: str = "layer"
    attention_bias: bool = True
    tied_head: bool = True
    attention_rate: float = 1.0
    rotary: Rotary | None = None
    block: str = "serial"
    heads_per_key: int = 1
    inner_width: int | None = None
    gated_mlp: bool = False
    mlp_bias: bool = True
    head_bias: bool = False
    head_rows: int | None = None
    fourier_places: int = 0
    output_bias: bool = True
    query_key_norm: str = "none"
    windows: tuple[int, ...] = ()
    embedding_scale: float = 1.0
    gain_offset: float = 0.0
    positions: str | None = None

    def __post_init__(self) -> None:
        self._check_sizes()
        if self.positions is None:
            object.__setattr__(self, "positions", "rotary" if self.rotary else "learned")
        for name, choices in _CHOICES.items():
            require_choice(name, getattr(self, name), get_args(choices))
        if self.rotary is None or isinstance(self.rotary, _DefaultRotary):
            default = _DefaultRotary(self.head_width) if self.positions == "rotary" else None
            object.__setattr__(self, "rotary", default)
        if self.rotary:
            self._check_rotary(self.rotary)

    def _check_sizes(self) -> None:
        for name in ("vocabulary", "context", "width", "heads", "mlp_width", "heads_per_key"):
            require_count(name, getattr(self, name), 1)
        for name in ("inner_width", "head_rows"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), 1)
        require_count("layers", self.layers, 0)
        require_count("fourier_places", self.fourier_places, 0, self.width // 2)
        if self.query_width % self.heads:
            name = "inner_width" if self.inner_width else "width"
            raise InputError(f"heads = {self.heads} does not divide {name} = {self.query_width}.")
        if self.heads % self.heads_per_key:
            raise InputError(
                f"heads_per_key = {self.heads_per_key} does not divide heads = {self.heads}."
            )
        if 0 < len(self.windows) < self.layers:
            raise InputError(f"windows needs an entry for each of the {self.layers} layers.")
        if not self.norm_epsilon >= 0:
            raise InputError(f"norm_epsilon must be 0 or more; got {self.norm_epsilon}.")
        if not 0 <= self.attention_rate <= 1:
            raise InputError(f"attention_rate must be from 0 to 1; got {self.attention_rate}.")

    def _check_rotary(self, rotary: Rotary) -> None:
        if self.positions != "rotary":
            raise InputError(f'positions = "{self.positions}" needs rotary = None.')
        if rotary.width % 2 or not 0 < rotary.width <= self.head_width:
            raise InputError(
                "Rotary positions rotate pairs of dimensions, so they need an even number of the "
                f"width / heads = {self.head_width} in an attention head; got {rotary.width}."
            )

    @classmethod
    def from_table(cls, table: dict[str, Any]) -> "TransformerConfig":
        """Build a config from a dictionary. This is the inverse of `dataclasses.asdict`."""
        return _dataclass_from_table(cls, table)

    def for_length(self, length: int) -> "TransformerConfig":
        """Return the config for sequences of this length.

        LongRoPE rotates every token of a long sequence differently, so that needs another config.
        """
        if not (self.rotary and (rope := self.rotary.long_rope) and length > self.context):
            return self
        rotary = replace(self.rotary, long_rope=replace(rope, short_factors=rope.long_factors))
        return replace(self, rotary=rotary, context=rope.long_context)

    @property
    def without_depth(self) -> "TransformerConfig":
        """Return the config with no layers, so that all depths share the per-layer programs."""
        return _without_depth(self)

    @property
    def takes_features(self) -> bool:
        """Return whether each token comes with features that are added to its embedding."""
        return self.fourier_places > 0

    @property
    def is_parallel(self) -> bool:
        """Return whether a block's MLP reads the block's input, and not attention's output."""
        return self.block in ("parallel", "parallel_one_norm")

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


_CHOICES = {
    "activation": Activation,
    "norm": Norm,
    "positions": Positions,
    "block": BlockKind,
    "query_key_norm": QueryKeyNorm,
}


def _dataclass_from_table(kind: type, table: dict[str, Any]) -> Any:
    nested_types = {"rotary": Rotary, "yarn": Yarn, "long_rope": LongRope}
    values = {
        key: tuple(value) if isinstance(value, list) else value for key, value in table.items()
    }
    return kind(
        **values
        | {
            key: _dataclass_from_table(nested_types[key], table[key])
            for key in nested_types
            if table.get(key)
        }
    )


@lru_cache(maxsize=64)
def _without_depth(config: TransformerConfig) -> TransformerConfig:
    # Checking a new config takes the host about as long as running a layer takes a GPU.
    return replace(config, layers=0)
