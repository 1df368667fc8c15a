"""Phi-1, Phi-1.5 and Phi-2."""

from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat

from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.hf.families.configs import RopeConfig
from jaxfourier.models.hf.families.family import Family


class _Config(RopeConfig):
    ROTARY_SHARE: ClassVar[float | None] = 0.5

    layer_norm_eps: PositiveFloat
    qk_layernorm: Literal[False] = False

    def to_transformer_config(self) -> TransformerConfig:
        return self.shaped(
            norm_epsilon=self.layer_norm_eps, block="parallel_one_norm", head_bias=True
        )

    @classmethod
    def written(cls, config: TransformerConfig) -> dict[str, Any]:
        return super().written(config) | {"layer_norm_eps": config.norm_epsilon}


FAMILY = Family(
    model_type="phi",
    architecture="PhiForCausalLM",
    example="microsoft/phi-2",
    config=_Config,
    prefix="model.",
    outer={"embed_tokens": "embedding", "final_layernorm": "final_norm"},
    layers="layers",
    block={
        "input_layernorm": "attention_norm",
        "self_attn.q_proj": "attention.query",
        "self_attn.k_proj": "attention.key",
        "self_attn.v_proj": "attention.value",
        "self_attn.dense": "attention.output",
        "mlp.fc1": "mlp_input",
        "mlp.fc2": "mlp_output",
    },
    buffers=("self_attn.rotary_emb.inv_freq",),
    dropouts=("embd_pdrop", "attention_dropout", "resid_pdrop"),
)
