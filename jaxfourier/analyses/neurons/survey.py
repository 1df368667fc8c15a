"""Which MLP neurons does the answer need at the last token, and what does each respond to?"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.core.seed_statistics import Spread, spread
from jaxfourier.analyses.neurons.effects import Chosen, LastTokenPasses
from jaxfourier.analyses.neurons.fits import Rules, Waves, fit_rules, fit_waves
from jaxfourier.analyses.probing.operand_grid import grid_of, on_grid, values_at
from jaxfourier.analyses.spectral.module_spectra import EXPLAINED
from jaxfourier.errors import Unanalysable
from jaxfourier.inference.model import Model
from jaxfourier.models.context import Site
from jaxfourier.tasks.dataset import Examples, possible_problems
from jaxfourier.tasks.table import TASKS

PATCHED = 12
"""So many of the top neurons are really patched and drawn, and as many random ones patched."""
FITTED = 200
ENOUGH = 0.95
"""The share of the model's accuracy that the needed neurons keep."""
FITS = ("wave", "rule", "either", "neither")
_TIE = 0.05
_NAMED_FROM = 0.1
_CONTROLS = 3
_MIN_PROMPTS, _MAX_PROMPTS, _FIT_PAIRS = 16, 1_024, 2_048
_MAX_VALUES = 2**28
# The maps take the whole plane for a small model, and its first corner for a large one.
_MAP_PRODUCTS, _MAP_SIDES, _SAMPLED_SIDE = 2e12, (20, 300), 100


@dataclass(frozen=True)
class TopNeuron:
    layer: int
    neuron: int
    effect: float
    patched_effect: float | None
    """What really patching it gives. Only the first 12 have it."""
    variable: str | None
    period: float | None
    explained: float
    rule: str
    rule_explained: float
    better_fit: str
    """It is "wave", "rule", "either" or "neither"."""


@dataclass(frozen=True)
class PooledNeurons:
    needed: Spread
    control_needed: Spread
    better_fits: dict[str, int]
    """Over the needed neurons of all seeds, as far as they were fitted."""


class Neurons(Result[PooledNeurons]):
    AXES = {"layer": 0, "neuron": 0}
    COLUMNS = "effect", "variable", "period", "explained"
    AVERAGED = "accuracy", "control_accuracy"
    NOT_IN_JSON = (*COLUMNS, "maps")

    effect: Float[np.ndarray, "layers neurons"]
    """How far the right logit would move if the neuron took its value on another problem: the mean
    size of that change, to first order. The signed mean hides neurons that the model needs."""
    variable: np.ndarray
    period: Float[np.ndarray, "layers neurons"]
    explained: Float[np.ndarray, "layers neurons"]
    """Of its best wave. One that explains next to nothing has no variable and no period."""
    top: list[TopNeuron]
    control_effect: float
    """What really patching a random neuron gives."""
    control_explained: float
    """The median neuron's."""
    kept: Int[np.ndarray, " counts"]
    """How many neurons are kept in each trial. The others are set to their means."""
    accuracy: Float[np.ndarray, " counts"]
    control_accuracy: Float[np.ndarray, " counts"]
    """With only so many neurons kept: the top ones, and random ones."""
    needed: int
    control_needed: int
    """The fewest top neurons, and random ones, that keep 95% of the accuracy."""
    maps: Float[np.ndarray, "top side side"]
    """Over (a, b), from the task's first operand on. NaN is no pair of the task."""
    first_operand: int

    def to_frame(self) -> pd.DataFrame:
        every = super().to_frame()
        every["variable"] = every["variable"].where(every["variable"] != "")
        top = pd.DataFrame(map(vars, self.top)).drop(columns=list(self.COLUMNS))
        joined = every.merge(top, "left", on=list(self.AXES))
        return joined.sort_values("effect", ascending=False, kind="stable", ignore_index=True)

    @classmethod
    def pool(cls, name: str, seeds: Sequence[Self]) -> PooledNeurons:
        fits = Counter(each.better_fit for seed in seeds for each in seed.top[: seed.needed])
        needed, control = zip(*((seed.needed, seed.control_needed) for seed in seeds), strict=True)
        return PooledNeurons(spread(needed), spread(control), {fit: fits[fit] for fit in FITS})


def find_neurons(model: Model, eval_set: EvalSet) -> Neurons:
    """One half of the prompts ranks the neurons, and the other tests that ranking."""
    shape = model.config.layers, model.config.mlp_width
    total = math.prod(shape)
    if len(eval_set.examples) < _MIN_PROMPTS:
        raise Unanalysable(f"it takes {_MIN_PROMPTS} prompts or more.")
    half = min(len(eval_set.examples), _MAX_PROMPTS, max(_MIN_PROMPTS, _MAX_VALUES // total)) // 2
    ranking, testing = (eval_set.examples.take(slice(at, at + half)) for at in (0, half))
    kept = _counts(total)
    progress = Progress(f"Neurons of {model.name}", 2 * PATCHED + (1 + _CONTROLS) * (len(kept) + 5))

    def only(places: Sequence[int] | np.ndarray) -> Chosen:
        return np.isin(np.arange(total), places).reshape(shape)

    def scores(replaced: Chosen) -> tuple[float, np.ndarray]:
        progress.advance(1)
        return passes.scores(replaced)

    passes, random = LastTokenPasses(model, eval_set, ranking), np.random.RandomState(0)
    values, gradients = passes.values_and_gradients()
    others = values[:, _other_problems(ranking)]
    effect = np.abs((others - values) * gradients).mean(axis=1)
    order = np.argsort(-effect, axis=None, kind="stable")
    passes.replace_by(others)
    unpatched = passes.scores(only([]))[1]
    patched, control = (
        [float(np.abs(scores(only([it]))[1] - unpatched).mean()) for it in places[:PATCHED]]
        for places in (order, random.permutation(total))
    )

    passes = LastTokenPasses(model, eval_set, testing)
    passes.replace_by(_template_means(values, ranking, testing))
    del values, gradients, others
    by_rank = cache(lambda count: scores(~only(order[:count]))[0])
    draws = [random.permutation(total) for _ in range(_CONTROLS)]
    by_chance = cache(lambda count: fmean(scores(~only(it[:count]))[0] for it in draws))
    enough = ENOUGH * by_rank(total)

    waves, rules = _fits(model, eval_set, order[:FITTED])
    return Neurons(
        effect=effect,
        variable=waves.variable.reshape(shape),
        period=waves.period.reshape(shape),
        explained=waves.explained.reshape(shape),
        top=_top(order, effect, patched, waves, rules),
        control_effect=float(np.mean(control)),
        control_explained=float(np.median(waves.explained)),
        kept=np.array(kept),
        accuracy=np.array(list(map(by_rank, kept))),
        control_accuracy=np.array(list(map(by_chance, kept))),
        needed=_fewest(kept, lambda count: by_rank(count) >= enough),
        control_needed=_fewest(kept, lambda count: by_chance(count) >= enough),
        maps=_maps(model, eval_set, order[:PATCHED]),
        first_operand=eval_set.task.min_operand,
    )


def _counts(total: int) -> list[int]:
    rising = (step * 10**power for power in range(9) for step in (1, 2, 5))
    return [0, *(count for count in rising if count < total), total]


def _fewest(counts: list[int], is_enough: Callable[[int], bool]) -> int:
    """The first of `counts` that is enough, narrowed to 2% by bisection."""
    place = next(place for place, count in enumerate(counts) if is_enough(count))
    low, high = counts[max(place - 1, 0)], counts[place]
    while high - low > max(1, high / 50):
        middle = (low + high) // 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def _other_problems(examples: Examples) -> Int[np.ndarray, " prompts"]:
    """Nearly all in the same template, so that an effect is that of the operands."""
    order = np.argsort(examples.templates, kind="stable")
    return np.roll(order, 1)[np.argsort(order)]


def _template_means(values: np.ndarray, own: Examples, wanted: Examples) -> np.ndarray:
    """For each wanted prompt. A rare template takes the mean over all."""
    templates, places = np.unique(wanted.templates, return_inverse=True)
    alike = (own.templates == template for template in templates)
    means = [values[:, rows if rows.sum() >= 4 else slice(None)].mean(axis=1) for rows in alike]
    return np.stack(means, axis=1)[:, places]


def _fits(model: Model, eval_set: EvalSet, top: Int[np.ndarray, " top"]) -> tuple[Waves, Rules]:
    config, task = model.config, eval_set.task
    pairs, answers = possible_problems(task, model.tokenizer)
    most = min(_FIT_PAIRS, max(_MIN_PROMPTS, _MAX_VALUES // (config.layers * config.mlp_width)))
    drawn = np.random.RandomState(0).permutation(len(pairs))[:most]
    every = {Site("neurons", layer): slice(None) for layer in range(config.layers)}
    asked = eval_set.about(model, pairs[drawn], answers[drawn])
    values, operands = values_at(model, asked.prompts, every, eval_set.preamble), asked.operands
    if task.digits:  # Their groups at the answer's place stand for them.
        base = 10 ** (model.tokenizer.group_digits or 1)
        operands = (operands // base ** (eval_set.place or 0) % base).astype(int)
    of_answer = "a + b" if TASKS[task.name].is_sum and eval_set.place is None else "answer"
    variables = {"a": operands[:, 0], "b": operands[:, 1], of_answer: asked.answers}
    variable, period, explained = fit_waves(variables, values)
    is_named = explained >= _NAMED_FROM
    waves = Waves(np.where(is_named, variable, ""), np.where(is_named, period, np.nan), explained)
    return waves, fit_rules(variables, values[:, top])


def _top(
    order: np.ndarray, effect: np.ndarray, patched: list[float], waves: Waves, rules: Rules
) -> list[TopNeuron]:
    top = []
    for rank, (place, rule, by_rule) in enumerate(zip(order.tolist(), *rules, strict=False)):
        variable, period, by_wave = (field[place].item() for field in waves)
        better = "wave" if by_wave > by_rule else "rule"
        better = "either" if abs(by_wave - by_rule) < _TIE else better
        top.append(
            TopNeuron(
                layer=place // effect.shape[1],
                neuron=place % effect.shape[1],
                effect=float(effect.flat[place]),
                patched_effect=patched[rank] if rank < len(patched) else None,
                variable=variable or None,
                period=period if variable else None,
                explained=by_wave,
                rule=rule,
                rule_explained=float(by_rule),
                better_fit=better if max(by_wave, by_rule) >= EXPLAINED else "neither",
            )
        )
    return top


def _maps(model: Model, eval_set: EvalSet, top: Int[np.ndarray, " top"]) -> np.ndarray:
    config = model.config
    products = 12 * config.layers * config.width**2
    most = int(np.clip(math.sqrt(_MAP_PRODUCTS / products), *_MAP_SIDES))
    examples, cells, side = grid_of(
        model, eval_set, min(most, _SAMPLED_SIDE) if eval_set.task.digits else most
    )
    if not len(examples):
        return np.full((len(top), side, side), np.nan, np.float32)
    layers, neurons = np.divmod(top, config.mlp_width)
    units = {Site("neurons", int(layer)): neurons[layers == layer] for layer in np.unique(layers)}
    values = values_at(model, examples.prompts, units, eval_set.preamble)
    in_rank_order = values[:, np.argsort(np.argsort(layers, kind="stable"))]
    return on_grid(cells, in_rank_order, side).filled(np.nan).transpose(2, 0, 1)
