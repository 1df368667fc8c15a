"""Collects a site's values at the answer position over the grid of operand pairs (a, b)."""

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
    """Problems that are arranged in a square, with a row for each a and a column for each b."""

    examples: Examples
    cells: Int[np.ndarray, "pairs 2"]
    """The row and the column of each problem."""
    side: int
    """The number of rows, which is also the number of columns."""


def grid_of(model: Model, eval_set: EvalSet, most: int | None = None, template: int = -1) -> Grid:
    """Return the task's operand pairs, arranged in a grid.

    If the task samples its operands, the grid runs over all values of the digit group at
    `eval_set.place` instead, and the other digits are zero. `most` limits the number of rows and
    columns, which are counted from the smallest operand.
    """
    task = eval_set.task
    group = model.tokenizer.group_digits or 1
    if not task.digits:
        pairs, answers = possible_problems(task, model.tokenizer)
        side = min(len(task.operands), most or sys.maxsize)
        first = task.min_operand
        scale = 1
        is_inside = pairs.max(axis=1) < first + side
        pairs, answers = pairs[is_inside], answers[is_inside]
    else:
        first = 0
        scale = 10 ** (group * (eval_set.place or 0))
        side = min(10**group, max(1, 10**task.digits // scale), most or sys.maxsize)
        pairs = all_pairs(np.arange(side), np.arange(side)).astype(object) * scale
        if task.order == "ascending":
            pairs = TASKS[task.name].oriented(pairs[pairs[:, 0] <= pairs[:, 1]])
        answers = TASKS[task.name].operation(*pairs.T)
    examples = eval_set.encode_problems(model, pairs, answers, template)
    return Grid(examples, ((examples.operands - first) // scale).astype(int), side)


def last_token_values(
    model: Model, prompts: Prompts, units: Mapping[Site, Any], preamble: Sequence[int] = ()
) -> Float[np.ndarray, "pairs units"]:
    """Return the values of the chosen units at the last token of each prompt.

    `units` maps each site to an index into its units. The sites' values are concatenated in order.
    """
    progress = Progress(model.name, len(prompts))
    preamble_cache = decoding.read_preamble(model, preamble)
    names = tuple(sorted({site.name for site in units}))
    values: Any = None
    for batch in batches(model, prompts, "prefill"):
        prefilled = decoding.prefill(model, batch, preamble=preamble_cache)
        states = decoding.complete(model, prefilled, capture=names).states
        batch_values = np.hstack([to_host(states[site])[:, index] for site, index in units.items()])
        if values is None:
            values = np.empty((len(prompts), batch_values.shape[1]), np.float32)
        values[batch.indices] = batch_values[: len(batch.indices)]
        progress.advance(len(batch.indices))
    return values


def on_grid(pairs: Pairs, values: Float[np.ndarray, "pairs units"], size: int) -> np.ma.MaskedArray:
    """Arrange the values in an array of shape (a, b, units), masked where there is no pair."""
    grid = np.ma.masked_array(np.zeros((size, size, values.shape[1]), np.float32), True)
    grid[*pairs.T] = values
    return grid
