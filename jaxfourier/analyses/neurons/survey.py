"""Finds the MLP neurons that the answer needs at the last token, and what each responds to."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
from jaxfourier.analyses.neurons.effects import LastTokenPasses, NeuronMask
from jaxfourier.analyses.neurons.fits import RuleFits, WaveFits, fit_rules, fit_waves
from jaxfourier.analyses.probing.operand_grid import grid_of, last_token_values, on_grid
from jaxfourier.analyses.spectral.module_spectra import EXPLAINED
from jaxfourier.errors import Unanalysable
from jaxfourier.inference.model import Model
from jaxfourier.models.context import Site
from jaxfourier.tasks.dataset import Examples, possible_problems

PATCHED = 12
"""The number of top neurons that are patched and drawn, and of random ones patched as a control."""
FITTED = 200
"""The number of top neurons that get a rule fitted."""
KEPT_ACCURACY_SHARE = 0.95
"""The share of the model's accuracy that the needed neurons must keep."""
FITS = ("wave", "rule", "either", "neither")
_TIE = 0.05
_MIN_WAVE_EXPLAINED = 0.1
_RANDOM_ORDERS = 3
_MIN_PROMPTS = 16
_MAX_PROMPTS = 1_024
_FIT_PAIRS = 2_048
_MAX_VALUES = 2**28
# The maps cover all operands for a small model, and only the smallest ones for a large model.
_MAP_MULTIPLICATIONS = 2e12
_MAP_SIDES = (20, 300)
_NO_MAPS = np.empty((0, 0, 0), np.float32)
_SAMPLED_SIDE = 100
# The fits try every frequency and every range, so a wider column is taken by its last digits.
_WIDEST_VARIABLE = 4_001
_LAST_DIGITS = 1_000
_MAX_VARIABLES = 8


@dataclass(frozen=True)
class TopNeuron:
    """One of the neurons with the largest estimated effect on the answer."""

    layer: int
    neuron: int
    """The index of the neuron within its layer."""
    effect: float
    """The mean absolute change of the correct logit, as estimated by attribution patching."""
    patched_effect: float | None
    """The same change, measured by really patching the neuron. It is None after the first 12."""
    variable: str | None
    """The variable of the best sinusoid, or None if that explains less than 10% of the variance."""
    period: float | None
    """The period of that sinusoid, or None in the same case."""
    explained: float
    """The share of the neuron's variance that the sinusoid explains on held-out pairs."""
    rule: str
    """The range or residue class that describes the neuron best, such as "a mod 10 = 3"."""
    rule_explained: float
    """The share of the neuron's variance that the rule explains on held-out pairs."""
    better_fit: str
    """Which fit is better: "wave", "rule", "either" if they are within 5 points, or "neither" if
    both explain less than 25%."""


@dataclass(frozen=True)
class PooledNeurons:
    """The neuron survey, summarised over the seeds of an arm."""

    needed: Spread
    control_needed: Spread
    better_fits: dict[str, int]
    """How often each `better_fit` occurs among the needed neurons of all seeds. Only neurons that
    are in `top` are counted."""


class Neurons(Result[PooledNeurons]):
    """The effect of each MLP neuron on the answer at the last token, and what it responds to."""

    AXES = {"layer": 0, "neuron": 0}
    COLUMNS = "effect", "variable", "period", "explained"
    AVERAGED = "accuracy", "control_accuracy"
    NOT_IN_JSON = (*COLUMNS, "maps")

    effect: Float[np.ndarray, "layers neurons"]
    """The mean absolute change of the correct logit if the neuron took its value from another
    problem, estimated to first order. A signed mean would hide neurons that the model needs."""
    variable: np.ndarray
    """The variable of each neuron's best sinusoid: "a", "b", "a + b", "answer" or a numeric column.
    It is "" if the sinusoid explains less than 10% of the neuron's variance."""
    period: Float[np.ndarray, "layers neurons"]
    """The period of that sinusoid, or NaN in the same case."""
    explained: Float[np.ndarray, "layers neurons"]
    """The share of the neuron's variance that its best sinusoid explains on held-out pairs."""
    top: list[TopNeuron]
    """The neurons with the largest `effect`, largest first. There are at most 200."""
    control_effect: float
    """The mean effect of really patching a random neuron."""
    control_explained: float
    """The median of `explained` over all neurons."""
    kept: Int[np.ndarray, " counts"]
    """The number of neurons that are kept in each trial. The others are set to their means."""
    accuracy: Float[np.ndarray, " counts"]
    """The accuracy in each trial, when the top neurons are kept."""
    control_accuracy: Float[np.ndarray, " counts"]
    """The accuracy in each trial, when random neurons are kept."""
    needed: int
    """The smallest number of top neurons that keeps 95% of the accuracy."""
    control_needed: int
    """The smallest number of random neurons that keeps 95% of the accuracy."""
    maps: Float[np.ndarray, "top side side"]
    """The activations of the first 12 top neurons over (a, b), starting at `first_operand`. An
    entry is NaN if the task does not have that pair."""
    first_operand: int
    """The task's smallest operand."""

    def to_frame(self) -> pd.DataFrame:
        frame = super().to_frame()
        frame["variable"] = frame["variable"].where(frame["variable"] != "")
        top = pd.DataFrame(map(vars, self.top)).drop(columns=list(self.COLUMNS))
        joined = frame.merge(top, "left", on=list(self.AXES))
        return joined.sort_values("effect", ascending=False, kind="stable", ignore_index=True)

    def without_details(self) -> Self:
        return replace(self, maps=_NO_MAPS)

    @classmethod
    def pool(cls, name: str, seeds: Sequence[Self]) -> PooledNeurons:
        fits = Counter(neuron.better_fit for seed in seeds for neuron in seed.top[: seed.needed])
        return PooledNeurons(
            needed=spread([seed.needed for seed in seeds]),
            control_needed=spread([seed.control_needed for seed in seeds]),
            better_fits={fit: fits[fit] for fit in FITS},
        )


def find_neurons(model: Model, eval_set: EvalSet, with_maps: bool = True) -> Neurons:
    """Rank the neurons on one half of the prompts, and test that ranking on the other half."""
    shape = model.config.layers, model.config.mlp_width
    total = math.prod(shape)
    if len(eval_set.examples) < _MIN_PROMPTS:
        raise Unanalysable(f"it takes {_MIN_PROMPTS} prompts or more.")
    half = min(len(eval_set.examples), _MAX_PROMPTS, max(_MIN_PROMPTS, _MAX_VALUES // total)) // 2
    ranking = eval_set.examples.take(slice(0, half))
    testing = eval_set.examples.take(slice(half, 2 * half))
    kept = _trial_counts(total)
    progress = Progress(
        f"Neurons of {model.name}", 2 * PATCHED + (1 + _RANDOM_ORDERS) * (len(kept) + 5)
    )

    def mask(indices: Sequence[int] | np.ndarray) -> NeuronMask:
        return np.isin(np.arange(total), indices).reshape(shape)

    def scores(replaced: NeuronMask) -> tuple[float, np.ndarray]:
        progress.advance(1)
        return passes.scores(replaced)

    passes = LastTokenPasses(model, eval_set, ranking)
    random = np.random.RandomState(0)
    values, gradients = passes.values_and_gradients()
    others = values[:, _other_problems(ranking)]
    effect = np.abs((others - values) * gradients).mean(axis=1)
    order = np.argsort(-effect, axis=None, kind="stable")
    passes.replace_by(others)
    unpatched = passes.scores(mask([]))[1]

    def patched_effect(neuron: int) -> float:
        return float(np.abs(scores(mask([neuron]))[1] - unpatched).mean())

    patched = [patched_effect(neuron) for neuron in order[:PATCHED].tolist()]
    control = [patched_effect(neuron) for neuron in random.permutation(total)[:PATCHED].tolist()]

    passes = LastTokenPasses(model, eval_set, testing)
    passes.replace_by(_template_means(values, ranking, testing))
    del values, gradients, others
    top_accuracy = cache(lambda count: scores(~mask(order[:count]))[0])
    draws = [random.permutation(total) for _ in range(_RANDOM_ORDERS)]
    random_accuracy = cache(lambda count: fmean(scores(~mask(draw[:count]))[0] for draw in draws))
    target = KEPT_ACCURACY_SHARE * top_accuracy(total)

    waves, rules = _fit_neurons(model, eval_set, order[:FITTED])
    return Neurons(
        effect=effect,
        variable=waves.variable.reshape(shape),
        period=waves.period.reshape(shape),
        explained=waves.explained.reshape(shape),
        top=_top_neurons(order, effect, patched, waves, rules),
        control_effect=float(np.mean(control)),
        control_explained=float(np.median(waves.explained)),
        kept=np.array(kept),
        accuracy=np.array(list(map(top_accuracy, kept))),
        control_accuracy=np.array(list(map(random_accuracy, kept))),
        needed=_smallest_sufficient(kept, lambda count: top_accuracy(count) >= target),
        control_needed=_smallest_sufficient(kept, lambda count: random_accuracy(count) >= target),
        maps=_activation_maps(model, eval_set, order[:PATCHED]) if with_maps else _NO_MAPS,
        first_operand=eval_set.pair_task.min_operand if eval_set.pair_task else 0,
    )


def _trial_counts(total: int) -> list[int]:
    """Return 0, 1, 2, 5, 10, 20, 50 and so on, ending with `total`."""
    rising = (step * 10**power for power in range(9) for step in (1, 2, 5))
    return [0, *(count for count in rising if count < total), total]


def _smallest_sufficient(counts: list[int], is_enough: Callable[[int], bool]) -> int:
    """Return the smallest count that is enough, refined to within 2% by bisection."""
    index = next(index for index, count in enumerate(counts) if is_enough(count))
    low, high = counts[max(index - 1, 0)], counts[index]
    while high - low > max(1, high / 50):
        middle = (low + high) // 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def _other_problems(examples: Examples) -> Int[np.ndarray, " prompts"]:
    """Return, for each prompt, the index of another prompt to patch from.

    Nearly all of them have the same template, so that an effect comes from the operands alone.
    """
    order = np.argsort(examples.templates, kind="stable")
    return np.roll(order, 1)[np.argsort(order)]


def _template_means(values: np.ndarray, source: Examples, target: Examples) -> np.ndarray:
    """Return, for each target prompt, the mean values of the source prompts with its template.

    A template that is rare among the source prompts gets the mean over all of them.
    """
    templates, inverse = np.unique(target.templates, return_inverse=True)
    masks = (source.templates == template for template in templates)
    means = [values[:, rows if rows.sum() >= 4 else slice(None)].mean(axis=1) for rows in masks]
    return np.stack(means, axis=1)[:, inverse]


def _fit_neurons(
    model: Model, eval_set: EvalSet, top: Int[np.ndarray, " top"]
) -> tuple[WaveFits, RuleFits]:
    """Fit a sinusoid to every neuron, and a rule to each of the top neurons."""
    config = model.config
    total = config.layers * config.mlp_width
    pair_count = min(_FIT_PAIRS, max(_MIN_PROMPTS, _MAX_VALUES // total))
    examples, variables = problems_to_fit(model, eval_set, pair_count)
    if not variables:
        waves = WaveFits(np.full(total, ""), np.full(total, np.nan), np.zeros(total))
        return waves, RuleFits([""] * len(top), np.zeros(len(top)))
    all_neurons = {Site("neurons", layer): slice(None) for layer in range(config.layers)}
    values = last_token_values(model, examples.prompts, all_neurons, eval_set.preamble)
    variable, period, explained = fit_waves(variables, values)
    is_named = explained >= _MIN_WAVE_EXPLAINED
    waves = WaveFits(
        np.where(is_named, variable, ""), np.where(is_named, period, np.nan), explained
    )
    return waves, fit_rules(variables, values[:, top])


def problems_to_fit(
    model: Model, eval_set: EvalSet, count: int
) -> tuple[Examples, dict[str, np.ndarray]]:
    """Return up to `count` problems, and the whole numbers that the neurons may follow in them."""
    if task := eval_set.pair_task:
        pairs, answers = possible_problems(task, model.tokenizer)
        drawn = np.random.RandomState(0).permutation(len(pairs))[:count]
        examples = eval_set.encode_pairs(model, pairs[drawn], answers[drawn])
        variables = dict(zip("ab", examples.operands.T, strict=True))
    else:
        examples = eval_set.examples.take(slice(count))
        names = list(eval_set.problems.whole_variables)[:_MAX_VARIABLES]
        variables = {name: eval_set.variable(name)[:count] for name in names}
    if (
        eval_set.place is not None
        and eval_set.answer_format.is_plain_number
        and (not task or task.digits)
    ):
        # A long number is represented by its digit group at the answer's place.
        base = 10 ** (model.tokenizer.group_digits or 1)
        scale = base**eval_set.place
        variables = {
            name: values.astype(object) // scale % base for name, values in variables.items()
        }
    for name, values in list(variables.items()):
        if values.max() - values.min() >= _WIDEST_VARIABLE:
            variables[f"{name} mod {_LAST_DIGITS}"] = variables.pop(name) % _LAST_DIGITS
    if eval_set.answer_format.scale != "unordered":
        is_sum = eval_set.operation.is_sum and examples.operands.shape[1] == 2
        is_whole_sum = is_sum and eval_set.place is None and not model.classes
        variables["a + b" if is_whole_sum else "answer"] = examples.answers
    return examples, {name: values.astype(int) for name, values in variables.items()}


def _top_neurons(
    order: np.ndarray, effect: np.ndarray, patched: list[float], waves: WaveFits, rules: RuleFits
) -> list[TopNeuron]:
    top = []
    for rank, (index, rule, rule_explained) in enumerate(zip(order.tolist(), *rules, strict=False)):
        variable, period, wave_explained = (field[index].item() for field in waves)
        better = "wave" if wave_explained > rule_explained else "rule"
        better = "either" if abs(wave_explained - rule_explained) < _TIE else better
        top.append(
            TopNeuron(
                layer=index // effect.shape[1],
                neuron=index % effect.shape[1],
                effect=float(effect.flat[index]),
                patched_effect=patched[rank] if rank < len(patched) else None,
                variable=variable or None,
                period=period if variable else None,
                explained=wave_explained,
                rule=rule,
                rule_explained=float(rule_explained),
                better_fit=better
                if max(wave_explained, rule_explained) >= EXPLAINED
                else "neither",
            )
        )
    return top


def _activation_maps(model: Model, eval_set: EvalSet, top: Int[np.ndarray, " top"]) -> np.ndarray:
    """Return the activations of these neurons over the grid of operand pairs."""
    config = model.config
    multiplications = 12 * config.layers * config.width**2
    max_side = int(np.clip(math.sqrt(_MAP_MULTIPLICATIONS / multiplications), *_MAP_SIDES))
    if task := eval_set.pair_task:
        most = min(max_side, _SAMPLED_SIDE) if task.digits else max_side
        examples, cells, side = grid_of(model, eval_set, most)
    else:
        operands = eval_set.examples.operands
        is_inside = ((operands >= 0) & (operands < max_side)).all(axis=1) & (operands.shape[1] == 2)
        examples = eval_set.examples.take(np.flatnonzero(is_inside)[: max_side**2])
        cells = examples.operands.astype(int)
        side = int(cells.max(initial=0)) + 1
    if not len(examples):
        return np.full((len(top), side, side), np.nan, np.float32)
    layers, neurons = np.divmod(top, config.mlp_width)
    units = {Site("neurons", int(layer)): neurons[layers == layer] for layer in np.unique(layers)}
    values = last_token_values(model, examples.prompts, units, eval_set.preamble)
    in_rank_order = values[:, np.argsort(np.argsort(layers, kind="stable"))]
    return on_grid(cells, in_rank_order, (side, side)).filled(np.nan).transpose(2, 0, 1)
