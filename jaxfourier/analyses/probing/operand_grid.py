"""A site's values at the answer position, over the pairs (a, b)."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.devices import to_host
from jaxfourier.inference import decoding
from jaxfourier.inference.batching import batches
from jaxfourier.inference.model import Model
from jaxfourier.models.context import Site
from jaxfourier.tasks.dataset import Examples, possible_problems
from jaxfourier.tasks.modular import all_pairs
from jaxfourier.tasks.table import TASKS
from jaxfourier.tasks.tokenizer import Prompts

Pairs = Int[np.ndarray, "pairs 2"]


class Grid(NamedTuple):
    examples: Examples
    cells: Int[np.ndarray, "pairs 2"]
    """Each problem's row and column."""
    side: int


def grid_of(model: Model, eval_set: EvalSet, most: int | None = None, template: int = -1) -> Grid:
    """The task's pairs, or if those are sampled, all groups at the place with zeros elsewhere.

    With `most`, so many rows and columns from the task's first operand on.
    """
    task, group = eval_set.task, model.tokenizer.group_digits or 1
    if not task.digits:
        pairs, answers = possible_problems(task, model.tokenizer)
        side, first, scale = min(len(task.operands), most or sys.maxsize), task.min_operand, 1
        is_inside = pairs.max(axis=1) < first + side
        pairs, answers = pairs[is_inside], answers[is_inside]
    else:
        first, scale = 0, 10 ** (group * (eval_set.place or 0))
        side = min(10**group, max(1, 10**task.digits // scale), most or sys.maxsize)
        pairs = all_pairs(np.arange(side), np.arange(side)).astype(object) * scale
        if task.order == "ascending":
            pairs = TASKS[task.name].oriented(pairs[pairs[:, 0] <= pairs[:, 1]])
        answers = TASKS[task.name].operation(*pairs.T)
    examples = eval_set.about(model, pairs, answers, template)
    return Grid(examples, ((examples.operands - first) // scale).astype(int), side)


def values_at(
    model: Model, prompts: Prompts, units: Mapping[Site, Any], preamble: Sequence[int] = ()
) -> Float[np.ndarray, "pairs units"]:
    """`units` has an index for each site, and their values stand side by side."""
    progress, read = Progress(model.name, len(prompts)), decoding.read_preamble(model, preamble)
    names = tuple(sorted({site.name for site in units}))
    values: Any = None
    for batch in batches(model, prompts, "prefill"):
        prefilled = decoding.prefill(model, batch, preamble=read)
        states = decoding.complete(model, prefilled, capture=names).states
        own = np.hstack([to_host(states[site])[:, index] for site, index in units.items()])
        if values is None:
            values = np.empty((len(prompts), own.shape[1]), np.float32)
        values[batch.indices] = own[: len(batch.indices)]
        progress.advance(len(batch.indices))
    return values


def on_grid(pairs: Pairs, values: Float[np.ndarray, "pairs units"], size: int) -> np.ma.MaskedArray:
    """(a, b, units), masked where there is no pair."""
    grid = np.ma.masked_array(np.zeros((size, size, values.shape[1]), np.float32), True)
    grid[*pairs.T] = values
    return grid
