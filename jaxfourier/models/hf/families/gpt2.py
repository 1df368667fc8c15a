"""GPT-2 of every size."""

from dataclasses import replace
from typing import Any, Literal

from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.hf.families.configs import GptConfig
from jaxfourier.models.hf.families.family import FUSED_ATTENTION, Family

# The larger GPT-2 models have the tokenizer and config of the smallest, except for these sizes.
SMALLEST = "openai-community/gpt2"
LARGER_SIZES = {
    "gpt2-medium": {"width": 1024, "layers": 24, "heads": 16, "mlp_width": 4096},
    "gpt2-large": {"width": 1280, "layers": 36, "heads": 20, "mlp_width": 5120},
    "gpt2-xl": {"width": 1600, "layers": 48, "heads": 25, "mlp_width": 6400},
}


class _Config(GptConfig):
    scale_attn_weights: bool
    scale_attn_by_inverse_layer_idx: bool
    add_cross_attention: Literal[False] = False

    def to_transformer_config(self) -> TransformerConfig:
        return replace(
            super().to_transformer_config(),
            scale_by_head_width=self.scale_attn_weights,
            scale_by_layer=self.scale_attn_by_inverse_layer_idx,
        )

    @classmethod
    def written(cls, config: TransformerConfig) -> dict[str, Any]:
        return super().written(config) | {
            "scale_attn_weights": config.scale_by_head_width,
            "scale_attn_by_inverse_layer_idx": config.scale_by_layer,
        }


FAMILY = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    example=SMALLEST,
    config=_Config,
    prefix="transformer.",
    outer={"wte": "embedding", "wpe": "positions", "ln_f": "final_norm"},
    layers="h",
    block={
        "ln_1": "attention_norm",
        "attn.c_attn": FUSED_ATTENTION,
        "attn.c_proj": "attention.output",
        "ln_2": "mlp_norm",
        "mlp.c_fc": "mlp_input",
        "mlp.c_proj": "mlp_output",
    },
    buffers=("attn.bias", "attn.masked_bias"),
    dropouts=("embd_pdrop", "attn_pdrop", "resid_pdrop"),
    is_transposed=False,  # GPT-2's Conv1D stores matrices as (in, out).
)
