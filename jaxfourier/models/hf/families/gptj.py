"""GPT-J."""

from dataclasses import replace
from typing import Any

from jaxfourier.models.config import Rotary, TransformerConfig
from jaxfourier.models.hf.families.configs import GptConfig, Size
from jaxfourier.models.hf.families.family import Family
from jaxfourier.models.hf.families.rope import require_rotary_width


class _Config(GptConfig):
    rotary_dim: Size

    def to_transformer_config(self) -> TransformerConfig:
        config = super().to_transformer_config()
        require_rotary_width("rotary_dim", self.rotary_dim, config.head_width)
        return replace(
            config,
            positions="rotary",
            rotary=Rotary(self.rotary_dim, pairs="adjacent"),
            block="parallel_one_norm",
            attention_bias=False,
            head_bias=True,
        )

    @classmethod
    def written(cls, config: TransformerConfig) -> dict[str, Any]:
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
    dropouts=("embd_pdrop", "attn_pdrop", "resid_pdrop"),
)
