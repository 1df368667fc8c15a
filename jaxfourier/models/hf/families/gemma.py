"""The first Gemma. It scales up its token embeddings, and stores each norm's gain minus 1."""

import logging
import math
from dataclasses import replace
from typing import Literal

from pydantic import field_validator

from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.hf.families import llama
from jaxfourier.models.hf.families.configs import ACTIVATIONS, GatedConfig

logger = logging.getLogger(__name__)


class _Config(GatedConfig):
    attention_bias: bool
    use_bidirectional_attention: Literal[False] | None = None
    hidden_activation: str | None = None
    """Some releases of transformers 4 read this key. Version 5 reads only hidden_act."""

    @field_validator("hidden_act")
    @classmethod
    def _correct_gelu(cls, name: str) -> str:
        """Read "gelu" as the tanh approximation, which is what the published configs mean.

        transformers 5.1 does not make this correction.
        """
        return "gelu_pytorch_tanh" if name == "gelu" else name

    def to_transformer_config(self) -> TransformerConfig:
        scale = math.sqrt(self.hidden_size)
        config = self.gated(
            attention_bias=self.attention_bias, embedding_scale=scale, gain_offset=1.0
        )
        if self.hidden_activation and ACTIVATIONS.get(self.hidden_activation) != config.activation:
            logger.warning(
                "This Gemma's hidden_activation, %r, is ignored, as it is in transformers 5. Its "
                "activation is %r, from hidden_act.",
                self.hidden_activation,
                self.hidden_act,
            )
        return config


FAMILY = replace(
    llama.FAMILY,
    model_type="gemma",
    architecture="GemmaForCausalLM",
    example="google/gemma-2b",
    config=_Config,
)
