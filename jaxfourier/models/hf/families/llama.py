"""Llama 1 to 3, and the many models with the same architecture, such as SmolLM2."""

from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.hf.families.configs import GatedConfig
from jaxfourier.models.hf.families.family import Family


class _Config(GatedConfig):
    attention_bias: bool
    mlp_bias: bool

    def to_transformer_config(self) -> TransformerConfig:
        return self.gated(attention_bias=self.attention_bias, mlp_bias=self.mlp_bias)


FAMILY = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    example="HuggingFaceTB/SmolLM2-135M-Instruct",
    config=_Config,
    prefix="model.",
    outer={"embed_tokens": "embedding", "norm": "final_norm"},
    layers="layers",
    block={
        "input_layernorm": "attention_norm",
        "self_attn.q_proj": "attention.query",
        "self_attn.k_proj": "attention.key",
        "self_attn.v_proj": "attention.value",
        "self_attn.o_proj": "attention.output",
        "post_attention_layernorm": "mlp_norm",
        "mlp.gate_proj": "mlp_input",
        "mlp.up_proj": "mlp_factor",
        "mlp.down_proj": "mlp_output",
    },
    buffers=("self_attn.rotary_emb.inv_freq",),
)
