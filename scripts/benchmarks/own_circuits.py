"""Our side of the circuit cases, through the public calls. It does not import PyTorch."""

from collections.abc import Callable

import numpy as np

import jaxfourier
from scripts.benchmarks.race import Turn

STEPS = 5
SubjectMaker = Callable[[], jaxfourier.Subject]


def pairs_of(subject: jaxfourier.Subject, count: int) -> jaxfourier.Problems:
    """Problems of the paper's addition, each with a partner that has another first operand."""
    problems = jaxfourier.examples(subject, split="train", limit=2 * count, as_problems=True)
    return problems.take(np.flatnonzero(problems.corrupt_prompt_column)[:count])


def head_patching(make: SubjectMaker, count: int) -> Callable[[], Turn]:
    subject = make()
    problems = pairs_of(subject, count)

    def turn() -> Turn:
        found = jaxfourier.head_patching(subject, problems=problems, split="all")
        return Turn(1, patching_evidence(found.effect + found.corrupt))

    return turn


def edge_attribution(make: SubjectMaker, count: int) -> Callable[[], Turn]:
    subject = make()
    problems = pairs_of(subject, count)

    def turn() -> Turn:
        found = jaxfourier.edge_attribution(subject, problems=problems, split="all", steps=STEPS)
        return Turn(1, edge_evidence(found.scores))

    return turn


def patching_evidence(metrics: np.ndarray) -> np.ndarray:
    """The sides are compared by relative error, which means nothing for a value near zero."""
    return metrics.ravel() + 2 * np.abs(metrics).max()


def edge_evidence(scores: np.ndarray) -> np.ndarray:
    return np.sort(np.abs(scores.ravel()))[-20:]
