"""Finds the problems in files that repeat or contradict each other, or leak into the test."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from jaxfourier.tasks.problems import Problems
from jaxfourier.tasks.text_answers import last_number

_DIGITS = re.compile("([0-9]+)")


@dataclass(frozen=True)
class Overlap:
    """The counts that a sweep reports about its files before it trains."""

    training_problems: int
    """The number of problems in the training file, including any that other splits draw."""
    duplicates: int
    """The number of those that repeat an earlier prompt."""
    conflicting_prompts: int
    """The number of prompts, in all files, that have more than one answer."""
    test_problems: int
    test_in_training: int
    """The number of test problems whose prompt is in the training file."""
    test_mirrored: int
    """The number of further test problems whose mirror image is there."""
    validation_leaked: int
    """The number of validation problems of either kind."""

    @property
    def is_clean(self) -> bool:
        leaked = self.test_in_training + self.test_mirrored + self.validation_leaked
        return not (self.duplicates or self.conflicting_prompts or leaked)

    def __str__(self) -> str:
        return (
            f"the training file has {self.training_problems:,} problems, of which "
            f"{self.duplicates:,} are duplicates. {self.conflicting_prompts:,} prompts have more "
            f"than one answer. Of {self.test_problems:,} test problems, {self.test_in_training:,} "
            f"are in the training file and {self.test_mirrored:,} more have their mirror image "
            f"there. The test accuracy leaves those out. {self.validation_leaked:,} validation "
            "problems leak in the same ways."
        )


def mirror_key(prompt: str, answer: str) -> str:
    """Return a text that two problems share if they differ only in the order of their numbers.

    A scratchpad's working depends on that order, so only its last number is compared.
    """
    parts = _DIGITS.split(prompt)
    parts[1::2] = sorted(parts[1::2])
    return f"{''.join(parts)}\0{last_number(answer) or answer}"


def groups_of(problems: Problems) -> Int[np.ndarray, " problems"]:
    """Label the problems, so that equal prompts and mirror images have the same label.

    A prompt with several answers is grouped by the first of them.
    """
    by_key: dict[str, int] = {}
    by_prompt: dict[str, int] = {}
    labels = []
    for prompt, answer in zip(problems.prompts, problems.answers or [], strict=True):
        if prompt not in by_prompt:
            by_prompt[prompt] = by_key.setdefault(mirror_key(prompt, answer), len(by_key))
        labels.append(by_prompt[prompt])
    return np.array(labels, int)


def find_overlap(
    problems: Problems, in_training_file: Bool[np.ndarray, " problems"], groups: np.ndarray
) -> tuple[Overlap, Bool[np.ndarray, " problems"]]:
    """Return the counts, and which problems outside the training file leak from it."""
    prompts = problems.prompts
    trained = set(problems.texts(np.flatnonzero(in_training_file)))
    is_leaked = ~in_training_file & np.isin(groups, groups[in_training_file])
    test = problems.splits["test"]
    leaked_test = test[is_leaked[test]]
    repeated = sum(prompts[index] in trained for index in leaked_test)
    distinct = set(zip(prompts, problems.right_answers.tolist(), strict=True))
    answer_counts = Counter(prompt for prompt, _ in distinct)
    overlap = Overlap(
        training_problems=int(in_training_file.sum()),
        duplicates=int(in_training_file.sum()) - len(trained),
        conflicting_prompts=sum(count > 1 for count in answer_counts.values()),
        test_problems=len(test),
        test_in_training=repeated,
        test_mirrored=len(leaked_test) - repeated,
        validation_leaked=int(is_leaked[problems.splits["validation"]].sum()),
    )
    return overlap, is_leaked
