"""GPT-2 of every size: its config, and where each tensor goes."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator

from jaxfourier.models.config import Activation, DecoderConfig

PREFIX = "transformer."
TIED_HEAD = "lm_head.weight"

# The larger GPT-2s share the smallest one's tokenizer, and all of its config but these.
SMALLEST = "openai-community/gpt2"
LARGER_SIZES = {
    "gpt2-medium": {"width": 1024, "layers": 24, "heads": 16, "mlp_width": 4096},
    "gpt2-large": {"width": 1280, "layers": 36, "heads": 20, "mlp_width": 5120},
    "gpt2-xl": {"width": 1600, "layers": 48, "heads": 25, "mlp_width": 6400},
}

_ACTIVATIONS: dict[str, Activation] = {
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}

# GPT-2's Conv1D is (in, out), as the decoder's Linear is, so nothing is transposed.
_MODULES = {
    "attn.c_attn": ("attention.query", "attention.key", "attention.value"),
    "attn.c_proj": ("attention.output",),
    "mlp.c_fc": ("mlp_input",),
    "mlp.c_proj": ("mlp_output",),
}
_NORMS = {"ln_1": "attention_norm", "ln_2": "mlp_norm"}
_MASK_BUFFERS = ("attn.bias", "attn.masked_bias")


class _Config(BaseModel):
    """The keys of config.json that affect the logits, with transformers' defaults."""

    model_config = ConfigDict(extra="ignore")

    vocab_size: PositiveInt = 50257
    n_positions: PositiveInt = 1024
    n_embd: PositiveInt = 768
    n_layer: PositiveInt = 12
    n_head: PositiveInt = 12
    n_inner: PositiveInt | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: PositiveFloat = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: Literal[False] = False
    tie_word_embeddings: Literal[True] = True

    @model_validator(mode="after")
    def _check(self) -> "_Config":
        if self.activation_function not in _ACTIVATIONS:
            raise ValueError(
                f"activation_function {self.activation_function!r} is not one of "
                f"{', '.join(_ACTIVATIONS)}"
            )
        if self.n_embd % self.n_head:
            raise ValueError("n_head does not divide n_embd")
        return self


def decoder_config(content: dict[str, Any]) -> DecoderConfig:
    config = _Config.model_validate(content)
    return DecoderConfig(
        vocabulary=config.vocab_size,
        context=config.n_positions,
        width=config.n_embd,
        layers=config.n_layer,
        heads=config.n_head,
        mlp_width=config.n_inner or 4 * config.n_embd,
        activation=_ACTIVATIONS[config.activation_function],
        norm_epsilon=config.layer_norm_epsilon,
        scale_by_head_width=config.scale_attn_weights,
        scale_by_layer=config.scale_attn_by_inverse_layer_idx,
    )


def key_table(config: DecoderConfig) -> dict[str, tuple[str, ...]]:
    """For each stored key, the weights that it holds side by side. Buffers hold none."""
    table: dict[str, tuple[str, ...]] = {
        "wte.weight": ("embedding",),
        "wpe.weight": ("positions",),
        "ln_f.weight": ("final_norm.gain",),
        "ln_f.bias": ("final_norm.bias",),
    }
    for layer in range(config.layers):
        stored, block = f"h.{layer}", f"blocks.{layer}"
        for key, modules in _MODULES.items():
            for part in ("weight", "bias"):
                table[f"{stored}.{key}.{part}"] = tuple(f"{block}.{m}.{part}" for m in modules)
        for key, norm in _NORMS.items():
            table[f"{stored}.{key}.weight"] = (f"{block}.{norm}.gain",)
            table[f"{stored}.{key}.bias"] = (f"{block}.{norm}.bias",)
        table.update({f"{stored}.{key}": () for key in _MASK_BUFFERS})
    return table
