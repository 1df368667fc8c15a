"""Computes the progress measures at each kept checkpoint, to show how the circuit formed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxfourier.analyses.core.thresholds import MASTERED
from jaxfourier.analyses.modular.logits import LogitWaves
from jaxfourier.analyses.modular.passes import CircleModel, score
from jaxfourier.fourier.circle import circle_spectrum
from jaxfourier.fourier.moments import share
from jaxfourier.inference.model import Model
from jaxfourier.runs.run import Metrics
from jaxfourier.tasks.dataset import Dataset, Examples

MAX_CHECKPOINTS = 200


@dataclass(frozen=True)
class Moment:
    """The progress measures at one checkpoint.

    For multiplication, pairs that contain 0 are left out. A split's loss and accuracy are None if
    it has no pair left.
    """

    step: int
    """The training step of the checkpoint."""
    train_loss: float | None
    """The loss on the training pairs."""
    train_accuracy: float | None
    """The accuracy on the training pairs."""
    test_loss: float | None
    """The loss on the test pairs."""
    test_accuracy: float | None
    """The accuracy on the test pairs."""
    restricted_loss: float | None
    """The loss on all pairs when the logits keep only the key frequencies' waves of a + b and the
    mean of each class. It is None if there are no key frequencies."""
    excluded_loss: float | None
    """The loss on the training pairs when those waves are removed. It is None if there are no key
    frequencies."""
    embedding_gini: float
    """The Gini coefficient of `embedding_spectrum` without the constant. Higher is sparser."""
    readout_gini: float
    """The Gini coefficient of `readout_spectrum` without the constant."""
    weight_norm: float
    """The L2 norm of all weights together."""
    embedding_spectrum: Float[np.ndarray, " frequencies"]
    """The norm of each frequency in the embedding, starting at k = 0."""
    readout_spectrum: Float[np.ndarray, " frequencies"]
    """The norm of each frequency in W_L, the map from the MLP neurons to the logits."""


@dataclass(frozen=True)
class Curve:
    """The loss curves from the run's metrics, which are recorded more often than checkpoints."""

    steps: list[int]
    """The step of each validation."""
    train_loss: list[float | None]
    """The training loss at each of those steps, or None if none was recorded."""
    val_loss: list[float]
    """The validation loss at each of those steps."""
    grokked_at: int | None
    """The first step at which the validation accuracy reaches 99%, or None if it never does."""
    largest_rise: float | None
    """The largest ratio of the training loss to its lowest value up to that step."""


class History(NamedTuple):
    """The training history of a run, up to the step that is analysed."""

    metrics: list[Metrics]
    over_checkpoints: Callable[[Callable[[Model], Moment]], list[Moment]]
    """Applies a function to the model at each kept checkpoint, and returns the results."""


def read_curve(lines: list[Metrics]) -> Curve:
    """Build the loss curves from the lines of a run's metrics."""
    losses = np.array([line.train_loss for line in lines if line.train_loss])
    return Curve(
        steps=[line.step for line in lines],
        train_loss=[line.train_loss for line in lines],
        val_loss=[line.val_loss for line in lines],
        grokked_at=next((line.step for line in lines if line.val_accuracy >= MASTERED), None),
        largest_rise=float((losses / np.minimum.accumulate(losses)).max()) if len(losses) else None,
    )


def trace_history(
    final: CircleModel, dataset: Dataset, key: list[int], history: History
) -> list[Moment]:
    """Return the progress measures of each checkpoint, for the given key frequencies."""
    train, test = (_pair_mask(final, examples) for examples in (dataset.train, dataset.test))
    return history.over_checkpoints(
        lambda model: _progress_measures(replace(final, model=model), key, train, test)
    )


def gini(norms: Float[np.ndarray, " count"]) -> float:
    """Return the Gini coefficient: 0 if all norms are equal, and near 1 if only one is nonzero."""
    return float(share(np.abs(norms[:, None] - norms).mean(), 2 * norms.mean()))


def _progress_measures(
    model: CircleModel,
    key: list[int],
    train: Bool[np.ndarray, "size size"],
    test: Bool[np.ndarray, "size size"],
) -> Moment:
    assert model.model.training and model.model.training.step is not None
    waves = LogitWaves(model.logits())
    train_score, test_score = (
        score(waves.logits, mask) if mask.any() else None for mask in (train, test)
    )
    embedding, readout = map(circle_spectrum, (model.embedding, model.neuron_logit_map))
    weights = model.model.weights_on_one_device.values()
    return Moment(
        step=model.model.training.step,
        train_loss=train_score.loss if train_score else None,
        train_accuracy=train_score.accuracy if train_score else None,
        test_loss=test_score.loss if test_score else None,
        test_accuracy=test_score.accuracy if test_score else None,
        restricted_loss=waves.kept(key).loss if key else None,
        excluded_loss=score(waves.without(key), train).loss if key and train_score else None,
        embedding_gini=gini(embedding[1:]),
        readout_gini=gini(readout[1:]),
        weight_norm=float(
            np.sqrt(sum(np.square(np.asarray(weight, float)).sum() for weight in weights))
        ),
        embedding_spectrum=embedding,
        readout_spectrum=readout,
    )


def _pair_mask(model: CircleModel, examples: Examples) -> Bool[np.ndarray, "size size"]:
    """Return a mask of the examples' pairs, with the operands in the order of the circle."""
    is_member = np.zeros((model.model.config.vocabulary,) * 2, bool)
    is_member[*examples.operands.T] = True
    return is_member[np.ix_(model.circle.first, model.circle.second)]
