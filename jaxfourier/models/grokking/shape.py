"""The shape of the one-layer model of Nanda et al."""

from jaxfourier.config.settings import GROKKING_WIDTH
from jaxfourier.models.config import TransformerConfig


def config_for(modulus: int, context: int) -> TransformerConfig:
    return TransformerConfig(
        vocabulary=modulus + 1,
        context=context,
        width=GROKKING_WIDTH,
        layers=1,
        heads=4,
        mlp_width=4 * GROKKING_WIDTH,
        activation="relu",
        norm="none",
        attention_bias=False,
        tied_head=False,
    )
