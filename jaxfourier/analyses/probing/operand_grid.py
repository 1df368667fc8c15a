"""Collects a site's values at the answer position over the grid of operand pairs (a, b)."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.devices import to_host
from jaxfourier.errors import InputError
from jaxfourier.inference import decoding
from jaxfourier.inference.batching import batches
from jaxfourier.inference.forward import forward
from jaxfourier.inference.model import Model
from jaxfourier.models.context import Site
from jaxfourier.tasks.dataset import Examples, possible_problems
from jaxfourier.tasks.modular import all_pairs
from jaxfourier.tasks.problems import is_whole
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
    encode = partial(_encode_grid, model, eval_set, most, template)
    return eval_set.shared((Grid, most, template), encode)


def _encode_grid(model: Model, eval_set: EvalSet, most: int | None, template: int) -> Grid:
    task = eval_set.pair_task
    assert task
    group = model.tokenizer.group_digits or 1
    if not task.digits:
        pairs, answers = possible_problems(task, model.tokenizer)
        side = min(len(task.operand_range), most or sys.maxsize)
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
    examples = eval_set.encode_pairs(model, pairs, answers, template)
    return Grid(examples, ((examples.operands - first) // scale).astype(int), side)


def cells_by_variables(eval_set: EvalSet, names: Sequence[str]) -> Int[np.ndarray, "prompts 2"]:
    """Return the row and the column of each prompt, in a grid over two variables.

    A whole number is its own index. Other values are numbered in their sorted order.
    """
    if len(names) != 2:
        raise InputError(f'variables names two columns, as in ("a", "b"); got {names!r:.80}.')
    indices = []
    for name in names:
        values = eval_set.variable(name)
        if is_whole(values) and not 0 <= values.min() <= values.max() < 2**31:
            raise InputError(
                f"{name} runs from {values.min()} to {values.max()}, so it cannot index a grid."
            )
        indices.append(values if is_whole(values) else np.unique(values, return_inverse=True)[1])
    return np.column_stack(indices).astype(int)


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
        last_tokens, cache, _ = decoding.prefill(model, batch, preamble=preamble_cache)
        # Nothing here reads the logits, so the pass ends at the last of the sites.
        _, states = forward(
            model, last_tokens, names, cache=cache, preamble=preamble_cache, needs_stream=False
        )
        batch_values = np.hstack([to_host(states[site])[:, index] for site, index in units.items()])
        if values is None:
            values = np.empty((len(prompts), batch_values.shape[1]), np.float32)
        values[batch.indices] = batch_values[: len(batch.indices)]
        progress.advance(len(batch.indices))
    return values


def on_grid(
    cells: Pairs, values: Float[np.ndarray, "pairs units"], shape: tuple[int, int]
) -> np.ma.MaskedArray:
    """Return each cell's mean value as an array (a, b, units), masked where it has no prompt."""
    sums = np.zeros((*shape, values.shape[1]), np.float32)
    counts = np.zeros((*shape, 1), np.float32)
    np.add.at(sums, (*cells.T,), values)
    np.add.at(counts, (*cells.T,), 1)
    sums /= np.maximum(counts, 1)
    return np.ma.masked_array(sums, np.broadcast_to(counts == 0, sums.shape).copy())
