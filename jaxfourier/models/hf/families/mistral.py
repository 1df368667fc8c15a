"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.hf.families import llama
from jaxfourier.models.hf.families.configs import GatedConfig, Size


class _Config(GatedConfig):
    sliding_window: Size | None

    def to_transformer_config(self) -> TransformerConfig:
        return self.gated(windows=self.in_every_layer(self.sliding_window))


FAMILY = replace(
    llama.FAMILY,
    model_type="mistral",
    architecture="MistralForCausalLM",
    example="mistralai/Mistral-7B-v0.1",
    config=_Config,
)
