"""Chooses the problems over which attention heads and neurons are mapped, by their operands."""

import math
import re
from dataclasses import dataclass
from functools import cache

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.probing.operand_grid import grid_of, on_grid
from jaxfourier.inference.model import Model
from jaxfourier.studies.exploring.limits import map_side
from jaxfourier.tasks.dataset import Examples, possible_problems
from jaxfourier.tasks.tokenizer import PADDING

# A range of operands that is at most this many times a map's side is shown whole.
_WHOLE_RANGE = 1.5
_LARGEST_OPERAND = 2**53  # A browser holds larger whole numbers inexactly.
_DIGITS = re.compile(r"[0-9]+")


@dataclass(frozen=True)
class Axes:
    """The rows and columns of a map. Rows are values of a, and columns are values of b."""

    kind: str
    """What a cell is: "every" pair, every pair of "digits" at the analysed place, a pair of round
    numbers that are "spaced" over the whole range, or the mean of the "given" problems in it."""
    first: int
    step: int
    side: int


@dataclass(frozen=True)
class Plane:
    """Problems, and the cell of each in a map."""

    axes: Axes
    examples: Examples
    cells: Int[np.ndarray, "prompts 2"]

    def maps(self, values: Float[np.ndarray, "prompts units"]) -> Float[np.ndarray, "units a b"]:
        """Return the mean in each cell, or NaN. Prompts whose values are NaN are left out."""
        is_known = ~np.isnan(values).any(axis=1)
        grid = on_grid(self.cells[is_known], values[is_known], (self.axes.side,) * 2)
        return grid.filled(np.nan).transpose(2, 0, 1)


def planes_of(model: Model, eval_set: EvalSet) -> list[Plane]:
    """Return the planes to map. There are none unless the problems have two operands.

    Every pair of small operands shows the short periods. Over the whole range, only operands that
    end in 0 are taken, so that the last digit does not hide how size matters.
    """
    side, task = map_side(model.config), eval_set.pair_task
    if not task:
        return _given_plane(eval_set, side)
    is_whole = not task.digits and len(task.operand_range) <= _WHOLE_RANGE * side
    examples, cells, count = grid_of(model, eval_set, None if is_whole else side)
    axes = Axes("digits", 0, 1, count) if task.digits else Axes("every", task.min_operand, 1, count)
    planes = [_without_repeats(axes, examples, cells)]
    if not is_whole and not task.digits:
        step = 10 * math.ceil(len(task.operand_range) / (10 * _WHOLE_RANGE * side))
        first = task.min_operand + -task.min_operand % step
        pairs, answers = possible_problems(task, model.tokenizer)
        is_round = (pairs % step == 0).all(axis=1)
        if is_round.any():
            examples = eval_set.encode_pairs(model, pairs[is_round], answers[is_round])
            axes = Axes("spaced", first, step, (task.max_operand - first) // step + 1)
            cells = ((examples.operands - first) // step).astype(int)
            planes.append(_without_repeats(axes, examples, cells))
    return [plane for plane in planes if len(plane.examples)]


def operand_tokens(model: Model, examples: Examples) -> Bool[np.ndarray, "prompts 2 length"]:
    """Mark the tokens of a and of b in each prompt, or none if they are not written in digits."""
    decode = cache(lambda *ids: model.tokenizer.decode(ids))
    marks = np.zeros((len(examples), 2, examples.prompts.shape[1]), bool)
    for mark, row, operands in zip(marks, examples.prompts, examples.operands, strict=True):
        ids = row[row != PADDING].tolist()
        spans: list[slice] = []
        for index, token in enumerate(ids):
            if index and decode(ids[index - 1])[-1:].isdigit() and decode(token)[:1].isdigit():
                spans.append(slice(spans.pop().start if spans else index, index + 1))
            elif _DIGITS.search(decode(token)):
                spans.append(slice(index, index + 1))
        numbers = [list(map(int, _DIGITS.findall(decode(*ids[span])))) for span in spans]
        places = [
            [span for span, found in zip(spans, numbers, strict=True) if abs(operand) in found]
            for operand in operands
        ]
        if all(places):
            # If a equals b, the earlier number is taken for a until all prompts have been read.
            is_repeated = operands[0] == operands[1] and len(places[1]) > 1
            mark[0, places[0][0]] = mark[1, places[1][int(is_repeated)]] = True
    is_equal = examples.operands[:, 0] == examples.operands[:, 1]
    a_start, b_start = marks[~is_equal].argmax(axis=-1).T
    if (b_start < a_start).sum() > (a_start < b_start).sum():  # As in "Subtract b from a".
        marks[is_equal] = marks[is_equal, ::-1]
    return marks


def _without_repeats(axes: Axes, examples: Examples, cells: Int[np.ndarray, "prompts 2"]) -> Plane:
    """A task that has both orders of the operands lists the pairs with a = b twice."""
    rows = np.unique(cells, axis=0, return_index=True)[1]
    return Plane(axes, examples.take(rows), cells[rows])


def _given_plane(eval_set: EvalSet, side: int) -> list[Plane]:
    """Return a plane of the problems as they are, since no others can be worded."""
    most_cells = int(_WHOLE_RANGE * side)
    examples = eval_set.examples.take(slice(most_cells**2))
    operands = examples.operands
    if operands.shape[1] != 2 or np.abs(operands).max() > _LARGEST_OPERAND:
        return []
    first = int(operands.min())
    step = math.ceil((int(operands.max()) - first + 1) / most_cells)
    cells = ((operands - first) // step).astype(int)
    return [Plane(Axes("given", first, step, int(cells.max()) + 1), examples, cells)]
