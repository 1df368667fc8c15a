"""The table of model families, and conversions between their configs and the transformer's."""

import json
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from jaxfourier.errors import InputError
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.hf.families import (
    gemma,
    gpt2,
    gptj,
    llama,
    mistral,
    neox,
    olmo2,
    phi,
    phi3,
    qwen,
)
from jaxfourier.models.hf.families.family import Family
from jaxfourier.models.hf.resolving import resolved_content

FAMILIES = {
    family.model_type: family
    for family in (
        *(gpt2.FAMILY, gptj.FAMILY, phi.FAMILY, neox.FAMILY, llama.FAMILY, mistral.FAMILY),
        *(qwen.QWEN2, qwen.QWEN3, olmo2.FAMILY, phi3.FAMILY, gemma.FAMILY),
    )
}


def family_named(name: str, content: dict[str, Any]) -> Family:
    if (model_type := str(content.get("model_type"))) not in FAMILIES:
        supported = ", ".join(f"{kind} ({family.example})" for kind, family in FAMILIES.items())
        raise InputError(
            f"{name} has model_type {model_type!r}. Supported: {supported}. For any other model, "
            "`jaxfourier embeddings` works, and so does `jaxfourier ask` with --endpoint."
        )
    return FAMILIES[model_type]


def transformer_config(name: str, resolved: dict[str, Any]) -> TransformerConfig:
    family = family_named(name, resolved)
    try:
        return family.config.model_validate(resolved).to_transformer_config()
    except ValueError as error:
        raise unsupported(name, error) from error


def unsupported(name: str, error: ValueError) -> InputError:
    problems = [str(error)]
    if isinstance(error, ValidationError):
        problems = [" ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors()]
    return InputError(f"The config.json of {name} is not supported: {'; '.join(problems)}.")


def family_of(config: TransformerConfig, first: str | None = None) -> tuple[Family, dict[str, Any]]:
    """Return the family whose config.json can describe `config`, and that file's content.

    If several families can, the one whose model type is `first` is preferred.
    """
    for family in sorted(FAMILIES.values(), key=lambda family: family.model_type != first):
        names = {"model_type": family.model_type, "architectures": [family.architecture]}
        content = names | family.config.written(config)
        with suppress(InputError):
            if _rounded(transformer_config("", resolved_content("", content))) == _rounded(config):
                return family, content
    raise InputError(
        f"No architecture of transformers has this model's shape: "
        f"positions = {config.positions!r}, norm = {config.norm!r}, "
        f"gated_mlp = {config.gated_mlp}, and its other keys. GPT-2 has learned positions and "
        "layer norms, and Llama has rotary positions, RMS norms and gating."
    )


def _rounded(config: TransformerConfig) -> Any:
    """Return the config with rounded floats, for comparisons.

    Llama 3's wavelengths are stored as ratios, so they are read back with a rounding error.
    """
    text = json.dumps(config, default=vars)
    return json.loads(text, parse_float=lambda number: float(f"{float(number):.12g}"))
