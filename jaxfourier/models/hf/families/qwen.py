"""Qwen2, which includes Qwen2.5, and Qwen3. Some of their layers may have a sliding window."""

from dataclasses import replace
from typing import Any, Literal

from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.hf.families import llama
from jaxfourier.models.hf.families.configs import GatedConfig, Size
from jaxfourier.models.hf.families.family import QUERY_KEY_NORMS


class _Qwen2(GatedConfig):
    sliding_window: Size | None
    layer_types: list[Literal["full_attention", "sliding_attention"]]

    def to_transformer_config(self) -> TransformerConfig:
        return self.gated(attention_bias=True, output_bias=False, windows=self.windows())

    def windows(self) -> tuple[int, ...]:
        if "sliding_attention" not in self.layer_types:
            return ()
        if not self.sliding_window:
            raise ValueError("layer_types has sliding layers, but use_sliding_window is off")
        return tuple(
            self.sliding_window if layer_type == "sliding_attention" else 0
            for layer_type in self.layer_types
        )

    @classmethod
    def written(cls, config: TransformerConfig) -> dict[str, Any]:
        windows = config.windows or (0,) * config.layers
        return super().written(config) | {
            "use_sliding_window": any(windows),
            "max_window_layers": windows.count(0),
            "layer_types": [
                "sliding_attention" if window else "full_attention" for window in windows
            ],
        }


class _Qwen3(_Qwen2):
    attention_bias: bool

    def to_transformer_config(self) -> TransformerConfig:
        return self.gated(
            attention_bias=self.attention_bias, query_key_norm="each_head", windows=self.windows()
        )


QWEN2 = replace(
    llama.FAMILY,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    example="Qwen/Qwen2.5-0.5B",
    config=_Qwen2,
)
QWEN3 = replace(
    llama.FAMILY,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    example="Qwen/Qwen3-0.6B",
    config=_Qwen3,
    block=llama.FAMILY.block | QUERY_KEY_NORMS,
)
