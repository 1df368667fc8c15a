"""GPT-J."""

from dataclasses import replace
from typing import Any

from jaxfourier.models.config import DecoderConfig, Rotary
from jaxfourier.models.hf.configs import GptConfig, Layers, Size, require_rotary_width
from jaxfourier.models.hf.family import Family


class _Config(GptConfig):
    vocab_size: Size = 50_400
    n_positions: Size = 2_048
    n_embd: Size = 4_096
    n_layer: Layers = 28
    n_head: Size = 16
    rotary_dim: Size = 64

    def decoder(self) -> DecoderConfig:
        config = super().decoder()
        require_rotary_width("rotary_dim", self.rotary_dim, config.head_width)
        return replace(
            config,
            rotary=Rotary(self.rotary_dim, pairs="adjacent"),
            block="parallel_one_norm",
            attention_bias=False,
            head_bias=True,
        )

    @classmethod
    def written(cls, config: DecoderConfig) -> dict[str, Any]:
        return super().written(config) | {"rotary_dim": config.rotary and config.rotary.width}


FAMILY = Family(
    model_type="gptj",
    architecture="GPTJForCausalLM",
    example="EleutherAI/gpt-j-6b",
    config=_Config,
    prefix="transformer.",
    outer={"wte": "embedding", "ln_f": "final_norm"},
    layers="h",
    block={
        "ln_1": "attention_norm",
        "attn.q_proj": "attention.query",
        "attn.k_proj": "attention.key",
        "attn.v_proj": "attention.value",
        "attn.out_proj": "attention.output",
        "mlp.fc_in": "mlp_input",
        "mlp.fc_out": "mlp_output",
    },
    buffers=("attn.bias", "attn.masked_bias"),
)
