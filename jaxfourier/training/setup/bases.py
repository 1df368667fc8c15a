"""The model that an arm is made after: its config at the arm's sizes, and its tokenizer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxfourier.config.settings import BUILTIN_BASE, GROKKING_BASE, MODULUS_AND_BASE, Arm
from jaxfourier.errors import InputError
from jaxfourier.models.config import Rotary, TransformerConfig
from jaxfourier.models.grokking import shape as grokking
from jaxfourier.models.hf.families import gpt2
from jaxfourier.models.hf.pretrained import Pretrained
from jaxfourier.runs.lineage.leaks import Ancestor
from jaxfourier.runs.lineage.parents import Parent
from jaxfourier.tasks.encodings.table import FourierTokenizer
from jaxfourier.tasks.tokenizer import Tokenizer


@dataclass(frozen=True)
class Base:
    config: TransformerConfig
    tokenizer: Tokenizer
    model: Pretrained | None = None
    unreachable: InputError | None = None
    """Why published sizes stand in for the model. They serve to plan, but not to train."""
    ancestors: Sequence[Ancestor] = ()


def base_of(parent: Parent, settings: Arm) -> Base:
    if settings.model.revision:
        raise InputError("model.base is a run, which has no revisions. Use model.step.")
    if (modulus := parent.settings.task.modulus) != settings.task.modulus:
        wanted = f"task.modulus = {modulus}" if modulus else "no task.modulus"
        raise InputError(f"the tokens of {parent.name} are for {wanted}. Give this arm the same.")
    return Base(parent.config, parent.tokenizer.plain, ancestors=parent.ancestors)


def find_base(settings: Arm, kept: Tokenizer | None = None) -> Base:
    """One that is no run. A `kept` tokenizer stands in for a Hugging Face model's."""
    model, task = settings.model, settings.task
    if model.step is not None:
        raise InputError(f"model.step is for a run, and {model.base} is none. Leave it out.")
    if task.modulus and model.base != GROKKING_BASE:
        raise InputError(f"{MODULUS_AND_BASE}. Or name a run; {model.base} is none.")
    if task.modulus:
        tokenizer = Tokenizer.modular(GROKKING_BASE, task.modulus)
        return Base(grokking.config_for(task.modulus, len(task.modular_words)), tokenizer)
    if model.base == BUILTIN_BASE:
        tokenizer = Tokenizer.builtin(BUILTIN_BASE)
        sizes = {"context": 64, "width": 64, "layers": 2, "heads": 4, "mlp_width": 256}
        return Base(TransformerConfig(tokenizer.size, **sizes), tokenizer)  # type: ignore[arg-type]
    try:
        stored = Pretrained(model.base, model.revision)
    except InputError as error:
        larger: Any = gpt2.LARGER_SIZES.get(model.base.removeprefix("openai-community/"))
        if not larger or model.revision:
            raise
        smallest = Pretrained(gpt2.SMALLEST)
        return Base(replace(smallest.config, **larger), smallest.tokenizer, unreachable=error)
    return Base(stored.config, kept or stored.tokenizer, stored, ancestors=stored.ancestors)


def resized(base: TransformerConfig, settings: Arm) -> TransformerConfig:
    model = settings.model
    given = model.model_dump(include={"width", "layers", "heads", "context"}, exclude_none=True)
    changed = {key: value for key, value in given.items() if value != getattr(base, key)}
    if changed and model.weights == "pretrained":
        fixed = ", ".join(f"model.{key} = {getattr(base, key)}" for key in changed)
        raise InputError(
            f"the pre-trained weights of {model.base} need {fixed}. "
            'Leave these keys out, or set model.weights = "random".'
        )
    config = replace(base, **changed, attention_rate=model.attention_rate)
    if changed.keys() & {"width", "heads"}:
        config = _with_fitting_heads(config, base)
    if base.windows:  # Further layers are like the last.
        windows = (*base.windows, *base.windows[-1:] * config.layers)[: config.layers]
        config = replace(config, windows=windows if any(windows) else ())
    if config.rotary and config.rotary.long_rope and changed.keys() - {"layers"}:
        # Its factors were found for the base's heads and context.
        config = replace(config, rotary=Rotary(config.rotary.width, config.rotary.base))
    if "width" not in changed:
        return config
    if settings.embedding_source == "pretrained":
        raise InputError(
            f"the embedding of {model.base} has width {base.width}, and model.width is "
            f'{config.width}. Set embedding.source = "pca" to reduce it.'
        )
    scale = math.sqrt(config.width) if base.embedding_scale != 1 else 1.0
    return replace(config, mlp_width=4 * config.width, embedding_scale=scale)


def for_notation(
    config: TransformerConfig, tokenizer: Tokenizer, base: Base, arm: Arm
) -> TransformerConfig:
    """With a row for each group of digits, or with FoNE's head."""
    places = tokenizer.places if isinstance(tokenizer, FourierTokenizer) else 0
    if 2 * places > config.width:
        raise InputError(
            f"a Fourier token takes two entries for each of the answer's {places} places, so "
            f"model.width must be {2 * places} or more, and it is {config.width}."
        )
    known = tokenizer.plain.size if base.model else config.vocabulary
    if arm.needs_pretrained and tokenizer.size > known:
        raise InputError(
            f"task.number_tokens = {arm.task.number_tokens} needs a token for each number below "
            f"{len(tokenizer.number_ids):,}, and the embedding of {arm.model.base} stops at "
            f"{len(tokenizer.plain.number_ids) - 1}. Use smaller groups, or random weights."
        )
    config = replace(
        config, vocabulary=max(config.vocabulary, tokenizer.size), fourier_places=places
    )
    return replace(config, tied_head=True, head_bias=False) if places else config


def _with_fitting_heads(config: TransformerConfig, base: TransformerConfig) -> TransformerConfig:
    """The base's sharing of keys where that divides, and its share of turning dimensions."""
    if config.width % config.heads:
        raise InputError(
            f"model.heads = {config.heads} does not divide model.width = {config.width}."
        )
    config = replace(
        config, inner_width=None, heads_per_key=math.gcd(base.heads_per_key, config.heads)
    )
    if base.rotary is None:
        return config
    if config.head_width % 2:
        raise InputError(
            f"rotary positions turn pairs of dimensions, and model.width / model.heads is "
            f"{config.head_width}. Make it even."
        )
    pairs = max(1, base.rotary.width * config.head_width // base.head_width // 2)
    return replace(config, rotary=replace(base.rotary, width=2 * pairs))
