"""GPT-NeoX, which includes Pythia."""

from typing import Any, ClassVar

from pydantic import PositiveFloat

from jaxfourier.models.config import DecoderConfig
from jaxfourier.models.hf.configs import Layers, RopeConfig, Size
from jaxfourier.models.hf.family import FUSED_ATTENTION, Family


class _Config(RopeConfig):
    ROTARY_SHARE: ClassVar[float] = 0.25
    BASE_KEY: ClassVar[str] = "rotary_emb_base"
    SHARE_KEY: ClassVar[str] = "rotary_pct"

    vocab_size: Size = 50_432
    hidden_size: Size = 6_144
    num_hidden_layers: Layers = 44
    num_attention_heads: Size = 64
    intermediate_size: Size = 24_576
    hidden_act: str = "gelu"
    layer_norm_eps: PositiveFloat = 1e-5
    use_parallel_residual: bool = True
    attention_bias: bool = True

    def decoder(self) -> DecoderConfig:
        return self.shaped(
            norm_epsilon=self.layer_norm_eps,
            block="parallel" if self.use_parallel_residual else "serial",
            attention_bias=self.attention_bias,
        )

    @classmethod
    def written(cls, config: DecoderConfig) -> dict[str, Any]:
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
    head="embed_out",
    fuses_by_head=True,
)
