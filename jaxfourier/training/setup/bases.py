"""Finds the model that an arm is based on: its config, its tokenizer and its weights' source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxfourier.config.settings import BUILTIN_BASE, GROKKING_BASE, MODULUS_AND_BASE, Arm
from jaxfourier.errors import InputError
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.grokking.shape import config_for
from jaxfourier.models.hf.families import gpt2
from jaxfourier.models.hf.pretrained import Pretrained
from jaxfourier.runs.lineage.ancestors import Ancestor
from jaxfourier.runs.lineage.leaks import ancestors_of_export
from jaxfourier.runs.lineage.parents import Parent
from jaxfourier.tasks.tokenizer import Tokenizer


@dataclass(frozen=True)
class Base:
    config: TransformerConfig
    tokenizer: Tokenizer
    model: Pretrained | None = None
    unreachable: InputError | None = None
    """The error from reading the model, if its published sizes are used instead.

    Those sizes are enough for planning, but not for training.
    """
    ancestors: Sequence[Ancestor] = ()
    other_embedding: Pretrained | None = None
    """The model that embedding.base names. It then provides the tokenizer and the vocabulary."""

    @property
    def embedding_model(self) -> Pretrained | None:
        return self.other_embedding or self.model

    @property
    def embedding_width(self) -> int:
        return (self.other_embedding or self).config.width

    def ancestors_for(self, arm: Arm) -> list[Ancestor]:
        """Return the ancestors of those weights that the arm takes."""
        ancestors = list(self.ancestors) if arm.needs_base_weights else []
        if self.other_embedding and arm.needs_pretrained:
            ancestors += ancestors_of_export(self.other_embedding)
        return ancestors


def base_of(parent: Parent, settings: Arm) -> Base:
    if settings.model.revision:
        raise InputError("model.base is a run, which has no revisions. Use model.step.")
    if settings.embedding.base:
        raise InputError(
            "model.base is a run, which has its own tokenizer. Leave out embedding.base."
        )
    if (modulus := parent.settings.task.modulus) != settings.task.modulus:
        wanted = f"task.modulus = {modulus}" if modulus else "no task.modulus"
        raise InputError(f"the tokens of {parent.name} are for {wanted}. Give this arm the same.")
    return Base(parent.config, parent.tokenizer.plain, ancestors=parent.ancestors)


def find_base(settings: Arm, kept: Tokenizer | None = None) -> Base:
    """Return the arm's base, where that is a built-in or a Hugging Face model and not a run.

    If a `kept` tokenizer is given, it replaces that of the Hugging Face model.
    """
    model, task = settings.model, settings.task
    if model.step is not None:
        raise InputError(f"model.step is for a run, and {model.base} is none. Leave it out.")
    if task.modulus and model.base != GROKKING_BASE:
        raise InputError(f"{MODULUS_AND_BASE}. Or name a run; {model.base} is none.")
    if task.modulus:
        tokenizer = Tokenizer.modular(GROKKING_BASE, task.modulus)
        return Base(config_for(task.modulus, len(task.modular_words)), tokenizer)
    if model.base == BUILTIN_BASE:
        tokenizer = Tokenizer.builtin(BUILTIN_BASE)
        sizes = {"context": 64, "width": 64, "layers": 2, "heads": 4, "mlp_width": 256}
        return Base(TransformerConfig(tokenizer.size, **sizes), tokenizer)  # type: ignore[arg-type]
    try:
        pretrained = Pretrained(model.base, model.revision)
    except InputError as error:
        larger_sizes: Any = gpt2.LARGER_SIZES.get(model.base.removeprefix("openai-community/"))
        if not larger_sizes or model.revision:
            raise
        smallest = Pretrained(gpt2.SMALLEST)
        return Base(replace(smallest.config, **larger_sizes), smallest.tokenizer, unreachable=error)
    return Base(
        pretrained.config,
        kept or pretrained.tokenizer,
        pretrained,
        ancestors=ancestors_of_export(pretrained),
    )


def with_embedding_base(base: Base, settings: Arm) -> Base:
    """Return the base with the tokenizer and the vocabulary of embedding.base, if that is set."""
    if not settings.embedding.base:
        return base
    try:
        pretrained = Pretrained(settings.embedding.base)
    except InputError as error:
        raise InputError(f"embedding.base must be a Hugging Face model. {error}") from error
    config = replace(base.config, vocabulary=pretrained.config.vocabulary)
    return replace(base, config=config, tokenizer=pretrained.tokenizer, other_embedding=pretrained)
