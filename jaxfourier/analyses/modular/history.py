"""How did the circuit form? The progress measures, at each kept checkpoint."""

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
    step: int
    train_loss: float | None
    train_accuracy: float | None
    test_loss: float | None
    test_accuracy: float | None
    """None where a split has no pair on the circle."""
    restricted_loss: float | None
    excluded_loss: float | None
    """None without key frequencies."""
    embedding_gini: float
    readout_gini: float
    weight_norm: float
    embedding_spectrum: Float[np.ndarray, " frequencies"]
    readout_spectrum: Float[np.ndarray, " frequencies"]


@dataclass(frozen=True)
class Curve:
    """From the run's metrics, which are denser than its checkpoints."""

    steps: list[int]
    train_loss: list[float | None]
    val_loss: list[float]
    grokked_at: int | None
    """The first validation that reaches 99%."""
    largest_rise: float | None
    """The most that the training loss stood above its lowest until then, as a factor."""


class History(NamedTuple):
    """Of a run, up to the step that is analysed."""

    metrics: list[Metrics]
    over_checkpoints: Callable[[Callable[[Model], Moment]], list[Moment]]


def read_curve(lines: list[Metrics]) -> Curve:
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
    train, test = (_on_circle(final, examples) for examples in (dataset.train, dataset.test))
    return history.over_checkpoints(
        lambda model: _moment(replace(final, model=model), key, train, test)
    )


def gini(norms: Float[np.ndarray, " count"]) -> float:
    """0 where all are equal, and near 1 where one has everything."""
    return float(share(np.abs(norms[:, None] - norms).mean(), 2 * norms.mean()))


def _moment(
    model: CircleModel,
    key: list[int],
    train: Bool[np.ndarray, "size size"],
    test: Bool[np.ndarray, "size size"],
) -> Moment:
    assert model.model.training and model.model.training.step is not None
    waves = LogitWaves(model.logits())
    on_train, on_test = (
        score(waves.logits, part) if part.any() else None for part in (train, test)
    )
    embedding, readout = map(circle_spectrum, (model.embedding, model.neuron_logit_map))
    weights = model.model.weights_on_one_device.values()
    return Moment(
        step=model.model.training.step,
        train_loss=on_train.loss if on_train else None,
        train_accuracy=on_train.accuracy if on_train else None,
        test_loss=on_test.loss if on_test else None,
        test_accuracy=on_test.accuracy if on_test else None,
        restricted_loss=waves.kept(key).loss if key else None,
        excluded_loss=score(waves.without(key), train).loss if key and on_train else None,
        embedding_gini=gini(embedding[1:]),
        readout_gini=gini(readout[1:]),
        weight_norm=float(
            np.sqrt(sum(np.square(np.asarray(weight, float)).sum() for weight in weights))
        ),
        embedding_spectrum=embedding,
        readout_spectrum=readout,
    )


def _on_circle(model: CircleModel, examples: Examples) -> Bool[np.ndarray, "size size"]:
    is_member = np.zeros((model.model.config.vocabulary,) * 2, bool)
    is_member[*examples.operands.T] = True
    return is_member[np.ix_(model.circle.first, model.circle.second)]
