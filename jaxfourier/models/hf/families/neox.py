"""GPT-NeoX, which includes Pythia."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import PositiveFloat

from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.hf.families.configs import RopeConfig
from jaxfourier.models.hf.families.family import FUSED_ATTENTION, Family


class _Config(RopeConfig):
    ROTARY_SHARE: ClassVar[float | None] = 0.25
    BASE_KEY: ClassVar[str] = "rotary_emb_base"
    SHARE_KEY: ClassVar[str] = "rotary_pct"

    layer_norm_eps: PositiveFloat
    use_parallel_residual: bool
    attention_bias: bool

    def to_transformer_config(self) -> TransformerConfig:
        config = self.shaped(
            norm_epsilon=self.layer_norm_eps,
            block="parallel" if self.use_parallel_residual else "serial",
            attention_bias=self.attention_bias,
        )
        if config.inner_width:
            raise ValueError("head_dim is not hidden_size / num_attention_heads")
        return replace(config, heads_per_key=1)

    @classmethod
    def written(cls, config: TransformerConfig) -> dict[str, Any]:
        return super().written(config) | {
            "layer_norm_eps": config.norm_epsilon,
            "use_parallel_residual": config.block != "serial",
            "attention_bias": config.attention_bias,
        }


FAMILY = Family(
    model_type="gpt_neox",
    architecture="GPTNeoXForCausalLM",
    example="EleutherAI/pythia-70m",
    config=_Config,
    prefix="gpt_neox.",
    outer={"embed_in": "embedding", "final_layer_norm": "final_norm"},
    layers="layers",
    block={
        "input_layernorm": "attention_norm",
        "attention.query_key_value": FUSED_ATTENTION,
        "attention.dense": "attention.output",
        "post_attention_layernorm": "mlp_norm",
        "mlp.dense_h_to_4h": "mlp_input",
        "mlp.dense_4h_to_h": "mlp_output",
    },
    buffers=("attention.bias", "attention.masked_bias", "attention.rotary_emb.inv_freq"),
    dropouts=("attention_dropout", "hidden_dropout"),
    head="embed_out",
    fuses_by_head=True,
)
