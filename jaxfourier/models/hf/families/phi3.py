"""Phi-3 and Phi-4."""

from dataclasses import replace
from typing import Any, ClassVar

from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.hf.families import llama, phi
from jaxfourier.models.hf.families.configs import GatedConfig, Size
from jaxfourier.models.hf.families.family import FUSED_ATTENTION


class _Config(GatedConfig):
    ROTARY_SHARE: ClassVar[float | None] = 1.0

    sliding_window: Size | None

    def to_transformer_config(self) -> TransformerConfig:
        return self.gated(windows=self.in_every_layer(self.sliding_window))

    @classmethod
    def written(cls, config: TransformerConfig) -> dict[str, Any]:
        """Also write the original context at the top level, where it overrides rope_scaling."""
        return super().written(config) | {"original_max_position_embeddings": config.context}


FAMILY = replace(
    llama.FAMILY,
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    example="microsoft/Phi-4-mini-instruct",
    config=_Config,
    block={
        "input_layernorm": "attention_norm",
        "self_attn.qkv_proj": FUSED_ATTENTION,
        "self_attn.o_proj": "attention.output",
        "post_attention_layernorm": "mlp_norm",
        "mlp.gate_up_proj": "mlp_input mlp_factor",
        "mlp.down_proj": "mlp_output",
    },
    dropouts=phi.FAMILY.dropouts,
)
