"""Llama 1 to 3, and the many models in its shape, such as SmolLM2."""

from typing import Any

from pydantic import PositiveFloat

from jaxfourier.models.config import DecoderConfig
from jaxfourier.models.hf.configs import Layers, RopeConfig, Size
from jaxfourier.models.hf.family import Family


class _Config(RopeConfig):
    vocab_size: Size = 32_000
    hidden_size: Size = 4_096
    num_hidden_layers: Layers = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    intermediate_size: Size = 11_008
    hidden_act: str = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False

    def decoder(self) -> DecoderConfig:
        if self.rope_parameters.partial_rotary_factor != 1:
            raise ValueError("partial_rotary_factor is not 1")
        return self.shaped(
            self.head_dim,
            norm="rms",
            norm_epsilon=self.rms_norm_eps,
            heads_per_key=self.heads_per_key(self.num_key_value_heads),
            attention_bias=self.attention_bias,
            gated_mlp=True,
            mlp_bias=self.mlp_bias,
        )

    @classmethod
    def written(cls, config: DecoderConfig) -> dict[str, Any]:
        return super().written(config) | {
            "head_dim": config.head_width,
            "rms_norm_eps": config.norm_epsilon,
            "num_key_value_heads": config.heads // config.heads_per_key,
            "attention_bias": config.attention_bias,
            "mlp_bias": config.mlp_bias,
        }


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
