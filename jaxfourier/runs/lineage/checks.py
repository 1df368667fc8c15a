"""Checks that an arm's parents give it the initial weights that the user intends."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Bool

from jaxfourier.config.settings import Arm, TaskSettings
from jaxfourier.errors import InputError
from jaxfourier.models.config import TransformerConfig
from jaxfourier.runs.differences import changed_keys
from jaxfourier.runs.folder import ArmRecord
from jaxfourier.runs.lineage.ancestors import Ancestor
from jaxfourier.runs.lineage.leaks import leaked
from jaxfourier.runs.lineage.parents import BASE, SOURCE, Parent, matching_numbers
from jaxfourier.tasks.dataset import Dataset, build_dataset
from jaxfourier.tasks.files.splitting import task_files

logger = logging.getLogger(__name__)


def check_kept_step(parent: Parent, total_steps: int) -> None:
    """Check that a parent that is not yet trained will keep the checkpoint that is asked for."""
    step = parent.step or 0
    every = parent.settings.checkpoints.keep_every_steps or total_steps
    if step > total_steps or (step % every and step != total_steps):
        raise InputError(
            f"{parent.key}: arm {parent.arm} will keep no checkpoint at step {step}, only at 0, at "
            f"its last, {total_steps}, and at multiples of its checkpoints.keep_every_steps."
        )


def check_same_parents(
    begun: ArmRecord, parents: Mapping[str, Parent], ancestors: Sequence[Ancestor]
) -> None:
    """Check that an arm's parents have not changed since it was begun.

    The results of an arm's seeds are pooled, so a new seed must start as the others did.
    """
    advice = "Its seeds would not be alike. Restore the parent, or train a new arm or folder."
    for key, table in begun.parent_arms.items():
        parent = parents[key]
        changed = changed_keys(Arm.model_validate(table), parent.settings)
        harmless = {"seeds", "checkpoints.keep_every_steps"}
        if parent.step is not None and parent.settings.train.schedule == "constant":
            harmless.add("train.epochs")
        if changes := [
            f"{name} was {before}, and is {now}"
            for name, (before, now) in changed.items()
            if name not in harmless
        ]:
            raise InputError(
                f"{key}: {parent.name} has changed since this arm was begun: "
                f"{'; '.join(changes)}. {advice}"
            )
    before, now = (
        {TaskSettings.model_validate(ancestor["task"]).model_dump_json() for ancestor in lineage}
        for lineage in (begun.ancestors, ancestors)
    )
    if before != now:
        raise InputError(f"what it starts from has since been trained on other problems. {advice}")


def check_donor(donor: Parent, config: TransformerConfig, dataset: Dataset) -> None:
    if donor.config.width != config.width:
        raise InputError(
            f"embedding.source: {donor.name} has width {donor.config.width}, and this model "
            f"{config.width}. Set model.width to match."
        )
    matching_numbers(donor, dataset)


def leaked_test_prompts(
    arm: str, task: TaskSettings, ancestors: Sequence[Ancestor], dataset: Dataset
) -> Bool[np.ndarray, " test_prompts"]:
    """Return which test prompts are in the training file or an ancestor's training set."""
    splits = (dataset.problems.take(split.rows) for split in (dataset.validation, dataset.test))
    validation, test = (leaked(ancestors, task, problems) for problems in splits)
    if validation.any() or test.any():
        logger.warning("Arm %s: %s", arm, _leak_warning(ancestors, validation, test))
    return test | task_files(task).is_leaked[dataset.test.rows] if task.files else test


def _leak_warning(ancestors: Sequence[Ancestor], validation: np.ndarray, test: np.ndarray) -> str:
    names = ", ".join(dict.fromkeys(ancestor["name"] for ancestor in ancestors))
    outcome = (
        "No test prompt is clean."
        if test.all()
        else f"Its accuracy on the other {(~test).sum():,} is reported as the clean test accuracy."
    )
    return (
        f"a leak: {test.sum():,} of its {len(test):,} test prompts and {validation.sum():,} of its "
        f"{len(validation):,} validation prompts are in the training set of what it starts from "
        f"({names}). {outcome} To avoid this, keep the parent's task, split and data_seed."
    )


def parent_warnings(arm: Arm, parents: Mapping[str, Parent], dataset: Dataset) -> Iterator[str]:
    """Yield warnings about how an arm uses its parents.

    These are not errors, because a study may intend exactly that.
    """
    if base := parents.get(BASE):
        yield from _base_warnings(arm, base)
    if (donor := parents.get(SOURCE)) and (count := _unused_rows(donor, dataset)):
        yield (
            f"{count:,} of the number tokens that the task uses are in no problem of {donor.name}, "
            "so their rows have not learned from one. Compare the two arms' operands, and whether "
            "their templates have a space before a number."
        )


def _base_warnings(arm: Arm, base: Parent) -> Iterator[str]:
    if not arm.needs_pretrained:
        yield (
            f'model.weights = "random" takes none of the weights of {base.name}. To go on from '
            'them, set it to "pretrained".'
        )
    if arm.model.weights != "pretrained":
        return
    if arm.embedding_source in ("random", "pca"):
        yield (
            f'embedding.source = "{arm.embedding_source}" replaces the embedding that the other '
            "weights of model.base were trained with. To keep it, leave that key out."
        )
    for key in ("number_tokens", "reverse_answer"):
        if (base_value := getattr(base.settings.task, key)) != (
            arm_value := getattr(arm.task, key)
        ):
            yield (
                f"{base.name} has learned numbers as task.{key} = {json.dumps(base_value)} writes "
                f"them, and this arm has {json.dumps(arm_value)}. A task's keys are not inherited."
            )


def _unused_rows(donor: Parent, dataset: Dataset) -> int:
    """Count the number tokens that the task uses, but that are in no problem of the donor.

    If the donor's embedding did not start as random, or was edited, the count is 0.
    """
    settings = donor.settings
    if settings.embedding_source != "random" or settings.embedding.edits:
        return 0
    arm_tokens, donor_tokens = matching_numbers(donor, dataset)
    learned = build_dataset(settings.task, donor.tokenizer, donor.config.context).used_tokens
    return int((np.isin(arm_tokens, dataset.used_tokens) & ~np.isin(donor_tokens, learned)).sum())
