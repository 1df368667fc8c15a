"""The shape of a decoder."""

from dataclasses import dataclass
from typing import Any, Literal

Activation = Literal["gelu_tanh", "gelu", "relu", "silu"]


@dataclass(frozen=True)
class DecoderConfig:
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
    norm: Literal["layer", "none"] = "layer"
    attention_bias: bool = True
    tied_head: bool = True
    attention_rate: float = 1.0
    """The share of the pattern that is the softmax's. The rest is 1 for every visible key."""

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    def attention_scale(self, layer: Any) -> Any:
        scale = self.head_width**-0.5 if self.scale_by_head_width else 1.0
        return scale / (layer + 1) if self.scale_by_layer else scale
