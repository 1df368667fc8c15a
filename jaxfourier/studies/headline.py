"""States the main result of a study in one sentence, which needs none of the analyses."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import fields
from operator import itemgetter
from typing import Any

from jaxfourier.analyses.core.seed_statistics import spread
from jaxfourier.runs.run import RunSummary
from jaxfourier.studies.wording import joined

MAX_ARMS = 20


def headline(summary: Mapping[str, Any]) -> str | None:
    """Return each arm's mean test accuracy over its finished seeds, or None if there are none.

    Args:
        summary: The summary of a run folder, as `status` returns it.
    """
    finished = (run for run in summary["runs"] if run["status"] == "finished")
    arms = itertools.groupby(finished, itemgetter("arm"))
    parts = [_arm_accuracy(name, list(runs)) for name, runs in arms]
    if not parts:
        return None
    listing = joined(parts[:MAX_ARMS], MAX_ARMS)
    note = f" These are the first {MAX_ARMS} of {len(parts)} arms." if len(parts) > MAX_ARMS else ""
    return f"The mean test accuracy is {listing}.{note}"


def _arm_accuracy(name: str, runs: Sequence[Mapping[str, Any]]) -> str:
    seeds = [RunSummary(*(run[field.name] for field in fields(RunSummary))) for run in runs]
    mean = spread([seed.unseen_test_accuracy for seed in seeds]).mean
    details = "1 seed" if len(seeds) == 1 else f"{len(seeds)} seeds"
    if any(seed.leaked_test_prompts for seed in seeds):
        details += ", all prompts leaked" if mean is None else ", without the prompts that leaked"
    return f"{'unknown' if mean is None else format(mean, '.2%')} for {name} ({details})"
