"""Distributed alignment search (Geiger et al.), with its controls and the Fourier planes."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from flax import nnx
from jaxtyping import Float, Int
from scipy.linalg import subspace_angles

from jaxfourier.analyses.causal.helix import helix_terms
from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.subspaces.search import Basis, Interchanges, Intervener
from jaxfourier.analyses.subspaces.variables import ANSWER, NO_ANSWER, CausalModel, Variable
from jaxfourier.config.settings import OPERAND_NAMES
from jaxfourier.errors import InputError, Unanalysable
from jaxfourier.fourier.projection import random_directions
from jaxfourier.inference.model import Model
from jaxfourier.inference.running import left_pad
from jaxfourier.models.context import Site
from jaxfourier.models.transformer import Transformer
from jaxfourier.tasks.dataset import encode_texts
from jaxfourier.tasks.partners import with_partners
from jaxfourier.tasks.tokenizer import PADDING

SUBSPACES = "learned", "random", "untrained"
PERIODS = (2, 2.5, 10 / 3, 5, 10, 100)
MIN_PAIRS = 10
_CLASS_PERIODS = 6
_TRAINING_DRAWS, _TEST_DRAWS, _RANDOM_SUBSPACES = 32, 2, 3
_ATTEMPTS = 10
_STREAM_SITES = "embed", "attn_out", "resid_mid", "mlp_in", "mlp_out", "resid"

Planes = list[Float[np.ndarray, "directions units"]]


class CausalSubspace(Result[None]):
    """The subspace that distributed alignment search finds for a variable, and its controls.

    Attributes:
        basis: (rank, units): orthonormal rows that span the learned subspace.
        accuracy: The share of held-out pairs in which copying the subspace from the source problem
            gives exactly the answer that the source's value of the variable implies.
        random_accuracy: The same for random subspaces of this rank.
        untrained_accuracy: The same for the search on a model with new random weights.
        variable_accuracy: (3,): for those three, the share in which the variable alone comes out
            right. It is NaN unless the variable is a part of the answer.
        periods: The periods of the Fourier planes. There are none unless the variable is numeric.
        angles: (periods, 2): the principal angles, in degrees, to the plane in which the states
            move round as the number grows. Period 2 has a line, so its second angle is NaN.
        random_angles, untrained_angles: The same for the two controls.
        readout_angles: The same to the planes that the number logits read. They are NaN unless the
            variable is a part of the answer, and the site is in the residual stream or adds to it.
        pairs: The number of held-out pairs.
        variable, site: What was searched for, and where.
    """

    basis: Basis
    accuracy: float
    random_accuracy: float
    untrained_accuracy: float
    variable_accuracy: Float[np.ndarray, " 3"]
    periods: Float[np.ndarray, " periods"]
    angles: Float[np.ndarray, "periods 2"]
    random_angles: Float[np.ndarray, "periods 2"]
    untrained_angles: Float[np.ndarray, "periods 2"]
    readout_angles: Float[np.ndarray, "periods 2"]
    pairs: int
    variable: str
    site: tuple[str, int]

    def to_frame(self) -> pd.DataFrame:
        """Return a row for the subspace and for each control, with the mean angle to each plane."""
        angles = np.nanmean([self.angles, self.random_angles, self.untrained_angles], axis=-1)
        return pd.DataFrame(
            {
                "subspace": SUBSPACES,
                "accuracy": [self.accuracy, self.random_accuracy, self.untrained_accuracy],
                "variable_accuracy": self.variable_accuracy,
            }
            | {f"angle_{period:.3g}": angles[:, i] for i, period in enumerate(self.periods)}
        )


class _Half(NamedTuple):
    """The problems that a subspace is learned on, or those that it is tested on."""

    rows: Int[np.ndarray, " problems"]
    draws: Interchanges


def find_subspace(
    model: Model,
    eval_set: EvalSet,
    variable: Variable,
    site: Site,
    *,
    rank: int,
    position: int | None,
    steps: int,
    seed: int,
) -> CausalSubspace:
    """Learn the subspace on half of the problems, and score it and its controls on the others."""
    causal = CausalModel(model, eval_set, variable)
    examples = eval_set.examples.prompts
    preamble = np.tile(np.array(eval_set.preamble, examples.dtype), (len(examples), 1))
    prompts = np.hstack([preamble, examples])
    positions = _positions(model, eval_set, variable, position)
    random = np.random.RandomState(seed)
    # A prompt that is given twice must not be in both halves.
    _, first_rows = np.unique(eval_set.problems.texts(eval_set.examples.rows), return_index=True)
    first_half, second_half = np.array_split(
        random.permutation(first_rows[positions[first_rows] < 0]), 2
    )
    training = _draw(causal, first_half, _TRAINING_DRAWS, random)
    test = _draw(causal, second_half, _TEST_DRAWS, random)
    periods = _periods(model, causal)

    def search(searched: Model) -> tuple[Basis, Intervener, Planes]:
        learner = Intervener(searched, prompts[training.rows], site, positions[training.rows])
        basis = learner.learn(training.draws, rank, steps, seed)
        planes = _planes(learner.states, causal.column[training.rows], periods)
        del learner
        return basis, Intervener(searched, prompts[test.rows], site, positions[test.rows]), planes

    basis, tester, planes = search(model)
    random_bases = [
        random_directions(rank, basis.shape[1], seed + 1 + draw)
        for draw in range(_RANDOM_SUBSPACES)
    ]
    scores = [
        _scores(tester, basis, test, variable),
        np.mean([_scores(tester, other, test, variable) for other in random_bases], axis=0),
    ]
    untrained_basis, tester, untrained_planes = search(_untrained(model, seed))
    scores.append(_scores(tester, untrained_basis, test, variable))
    accuracy, variable_accuracy = np.transpose(scores)
    readout_angles = np.full((len(periods), 2), np.nan)
    if len(periods) and variable.column == ANSWER and site.name in _STREAM_SITES:
        unembedding = model.unembedding("folded")
        readout_angles = _angles(basis, _planes(unembedding, np.arange(len(unembedding)), periods))
    return CausalSubspace(
        basis=basis,
        accuracy=float(accuracy[0]),
        random_accuracy=float(accuracy[1]),
        untrained_accuracy=float(accuracy[2]),
        variable_accuracy=variable_accuracy,
        periods=periods,
        angles=_angles(basis, planes),
        random_angles=np.mean([_angles(other, planes) for other in random_bases], axis=0),
        untrained_angles=_angles(untrained_basis, untrained_planes),
        readout_angles=readout_angles,
        pairs=int((test.draws.answers != NO_ANSWER).sum()),
        variable=str(variable),
        site=(site.name, site.layer),
    )


def _positions(
    model: Model, eval_set: EvalSet, variable: Variable, position: int | None
) -> Int[np.ndarray, " problems"]:
    """Return each prompt's position from its end, or 0 for a prompt that is left out."""
    prompts = eval_set.examples.prompts
    if position is None and eval_set.task and variable.column != ANSWER:
        # The operand ends at the last token that changes with it.
        operand = OPERAND_NAMES.index(variable.column)
        paired = with_partners(eval_set.problems, eval_set.task, model.tokenizer, operand)
        texts = zip(paired.corrupt_prompts or [], paired.prompts, strict=True)
        others = [partner or prompt for partner, prompt in texts]
        context, preamble = model.config.context, len(eval_set.preamble)
        encoded = encode_texts(paired, others, model.tokenizer, context, preamble)
        differs = (left_pad(prompts) != left_pad(encoded))[:, ::-1]
        return np.where(differs.any(axis=1), -1 - differs.argmax(axis=1), 0)
    position = position or -1
    if -position > (shortest := (prompts != PADDING).sum(axis=1).min()):
        raise InputError(f"The shortest prompt has {shortest} tokens, so no position {position}.")
    return np.full(len(prompts), position)


def _draw(
    causal: CausalModel, rows: np.ndarray, count: int, random: np.random.RandomState
) -> _Half:
    """Draw sources for these problems from among themselves, such that the answer changes."""
    sources, answers = np.zeros((count, len(rows)), int), np.full((count, len(rows)), NO_ANSWER)
    for _ in range(_ATTEMPTS):
        draws, bases = np.nonzero(answers == NO_ANSWER)
        if len(bases):
            sources[draws, bases] = random.randint(len(rows), size=len(bases))
            answers[draws, bases] = causal.answers_with(rows[bases], rows[sources[draws, bases]])
    if (usable := (answers != NO_ANSWER).any(axis=0).sum()) < MIN_PAIRS:
        raise Unanalysable(
            f"In half of the problems, only {usable} have a known answer that changes with another "
            f"problem's {causal.variable}, and the search needs {MIN_PAIRS}. Give more problems. "
            "For a column, they must include the problem with that other value."
        )
    return _Half(rows, Interchanges(sources, answers))


def _scores(tester: Intervener, basis: Basis, test: _Half, variable: Variable) -> list[float]:
    """Return the share of right answers, and the share in which the variable is right."""
    is_counted = test.draws.answers != NO_ANSWER
    wanted = test.draws.answers[is_counted]
    given = np.array([tester.predict(basis, sources) for sources in test.draws.sources])[is_counted]
    is_of_answer = variable.column == ANSWER
    follows = np.mean(variable.value(given) == variable.value(wanted)) if is_of_answer else np.nan
    return [float(np.mean(given == wanted)), float(follows)]


def _untrained(model: Model, seed: int) -> Model:
    weights = Transformer(model.config, rngs=nnx.Rngs(seed)).weights
    arrays = ((name, np.asarray(weights.pop(name))) for name in list(weights))
    return model.with_weights(f"{model.name} with random weights", arrays)


def _periods(model: Model, causal: CausalModel) -> Float[np.ndarray, " periods"]:
    if not causal.is_numeric:
        return np.zeros(0)
    if model.classes and causal.variable.column == ANSWER:
        return model.basis().periods[1 : 1 + _CLASS_PERIODS]
    # Over less than one turn, a wave cannot be told from the others.
    return np.array([period for period in PERIODS if period <= np.ptp(causal.column) + 1])


def _planes(states: np.ndarray, numbers: np.ndarray, periods: np.ndarray) -> Planes:
    """Regress the states on all the periods' waves, and return each period's directions."""
    if not len(periods):
        return []
    terms = helix_terms(numbers.astype(np.int64), periods.tolist())
    fit = np.linalg.lstsq(terms - terms.mean(axis=0), states - states.mean(axis=0), rcond=1e-9)[0]
    return [fit[2 * i : 2 * i + (1 if period == 2 else 2)] for i, period in enumerate(periods)]


def _angles(basis: Basis, planes: Planes) -> Float[np.ndarray, "periods 2"]:
    angles = np.full((len(planes), 2), np.nan)
    for row, plane in zip(angles, planes, strict=True):
        principal = (
            subspace_angles(basis.T.astype(np.float64), plane.T) if plane.any() else [np.pi / 2]
        )
        row[: len(principal)] = np.degrees(np.sort(principal))
    return angles
