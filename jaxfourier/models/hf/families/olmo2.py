"""OLMo 2, whose norms come after its modules."""

from dataclasses import replace

from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.hf.families import llama
from jaxfourier.models.hf.families.configs import GatedConfig
from jaxfourier.models.hf.families.family import QUERY_KEY_NORMS


class _Config(GatedConfig):
    attention_bias: bool

    def to_transformer_config(self) -> TransformerConfig:
        return self.gated(
            attention_bias=self.attention_bias, block="post_norm", query_key_norm="all_heads"
        )


FAMILY = replace(
    llama.FAMILY,
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    example="allenai/OLMo-2-0425-1B",
    config=_Config,
    block={
        **{
            key: module_name for key, module_name in llama.FAMILY.block.items() if "norm" not in key
        },
        **QUERY_KEY_NORMS,
        "post_attention_layernorm": "attention_norm",
        "post_feedforward_layernorm": "mlp_norm",
    },
)
