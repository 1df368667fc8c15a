"""Runs every part of the circuit analysis on one model."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd

from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.modular import attention
from jaxfourier.analyses.modular.algorithm import correct_logits
from jaxfourier.analyses.modular.frequencies import Frequency, measure_frequencies
from jaxfourier.analyses.modular.history import Curve, History, Moment, read_curve, trace_history
from jaxfourier.analyses.modular.identity import terms_by_stage
from jaxfourier.analyses.modular.logits import LogitWaves
from jaxfourier.analyses.modular.mechanism import Mechanism, describe_mechanism
from jaxfourier.analyses.modular.neurons import Neurons, describe_neurons
from jaxfourier.analyses.modular.passes import CircleModel, Score, pair_logits, score_answers
from jaxfourier.analyses.modular.verdict import Answer, answer_questions
from jaxfourier.errors import Unanalysable
from jaxfourier.fourier.circle import circle_waves
from jaxfourier.inference.model import Model
from jaxfourier.models.grokking.tabled import has_tabled_shape
from jaxfourier.tasks import modular
from jaxfourier.tasks.dataset import Dataset, build_dataset
from jaxfourier.tasks.modular import Form
from jaxfourier.tasks.table import TASKS, modular_tasks

# The neurons and logits of all pairs are in memory at once.
MAX_VALUES = 2**27
# Always answering 0 is correct for twice as many products as sums. This margin in favour of
# addition keeps such a model from being taken for one that multiplies.
_ADDITION_MARGIN = 0.1

logger = logging.getLogger(__name__)


class Circuit(Result[None]):
    """The circuit analysis of one model of modular arithmetic.

    A model from a weights file has no arm, seed, step, status, splits or training history. Those
    fields are then None or empty.
    """

    COLUMNS = "operation", "modulus", "accuracy", "loss", "train_accuracy", "test_accuracy"
    AVERAGED = ()

    name: str
    """The name of the model."""
    arm: str | None
    seed: int | None
    step: int | None
    """The training step of the analysed checkpoint."""
    status: str | None
    """The status of the run, such as "finished"."""
    is_final: bool
    """Whether these are the final weights of the run. It is True for a weights file."""
    operation: str
    """The name of the task. For a weights file, it is the one that the model answers best."""
    modulus: int
    """The modulus P."""
    generator: int | None
    """The base of the discrete logarithm for multiplication, and otherwise None."""
    reading: str | None
    """A note that says what a, b and c stand for. It is None for addition."""
    accuracy: float
    """The accuracy over all pairs."""
    loss: float
    """The loss over all pairs."""
    train_accuracy: float | None
    """The accuracy on the training split."""
    test_accuracy: float | None
    """The accuracy on the test split."""
    key_frequencies: list[int]
    """The frequencies that the model uses to compute its answer."""
    answers: list[Answer]
    """The conclusions of the analysis, in words."""
    frequencies: list[Frequency]
    """The measurements for every frequency, starting at k = 1."""
    neurons: Neurons
    """The frequency that each MLP neuron computes and writes to."""
    heads: list[attention.Head]
    """The attention pattern of each attention head."""
    mechanism: Mechanism | None
    """How the key frequencies are computed, or None if there are none."""
    curve: Curve | None
    """The loss curves of the run."""
    progress: list[Moment]
    """The progress measures at each kept checkpoint."""
    arrays: dict[str, np.ndarray]
    """The arrays that the figures need. They are too large for JSON."""

    def to_frame(self) -> pd.DataFrame:
        return super().to_frame().assign(key_frequencies=" ".join(map(str, self.key_frequencies)))

    def without_details(self) -> Self:
        return replace(self, arrays={})


def find_circuit(model: Model, history: History | None = None) -> Circuit:
    """Analyse the circuit of a one-layer modular model, and with `history` also how it formed."""
    modulus = _require_analysable(model)
    run = model.training
    logger.info("Analysing the circuit of %s.", model.name)
    form = modular.form_of(run.task) if run else modular.form_of_length(model.config.context)
    dataset = build_dataset(run.task, model.tokenizer, model.config.context) if run else None
    operation, overall, train_accuracy, test_accuracy = _scores(model, form, modulus, dataset)
    try:
        circle = CircleModel(model, form, TASKS[operation].circle(modulus))
    except Unanalysable as error:
        raise Unanalysable(f"{model.name}: {error}") from error

    states = circle.states()
    stages = terms_by_stage(states)
    waves = LogitWaves(states.logits)
    embedding, readout = map(circle_waves, (circle.embedding, circle.neuron_logit_map))
    neurons = describe_neurons(stages["after_relu"], readout)
    frequencies = measure_frequencies(embedding, readout, stages["after_relu"], neurons, waves)
    key = [row.frequency for row in frequencies if row.is_key]
    mechanism, arrays = (
        describe_mechanism(circle, states, stages, neurons, waves, key) if key else (None, {})
    )
    arrays["attention"] = attention.on_operands(states.pattern, form)
    arrays["correct_logits"] = correct_logits(states.logits)

    return Circuit(
        name=model.name,
        arm=run.arm if run else None,
        seed=run.seed if run else None,
        step=run.step if run else None,
        status=run.status if run else None,
        is_final=run.is_final if run else True,
        operation=operation,
        modulus=modulus,
        generator=circle.circle.generator,
        reading=circle.circle.reading,
        accuracy=overall.accuracy,
        loss=overall.loss,
        train_accuracy=train_accuracy,
        test_accuracy=test_accuracy,
        key_frequencies=key,
        answers=answer_questions(overall.accuracy, train_accuracy, test_accuracy, key, mechanism),
        frequencies=frequencies,
        neurons=neurons,
        heads=attention.describe_heads(states.pattern, form),
        mechanism=mechanism,
        curve=read_curve(history.metrics) if history and history.metrics else None,
        progress=trace_history(circle, dataset, key, history) if history and dataset else [],
        arrays=arrays,
    )


def leading(circuits: Iterable[Circuit]) -> Circuit:
    """Return the circuit that represents all: that of the first finished run, or else the first."""
    return min(circuits, key=lambda circuit: circuit.status != "finished")


def _require_analysable(model: Model) -> int:
    """Return the model's modulus, or raise `Unanalysable` if the analysis does not apply to it."""
    config, modulus = model.config, model.modulus
    if modulus is None:
        raise Unanalysable(
            f"{model.name} is no model of modular arithmetic. Train one with `jaxfourier sweep "
            "grokking`, or study this one with `jaxfourier analyze`."
        )
    if config.layers > 1:
        raise Unanalysable(
            f"{model.name} has {config.layers} layers, and the circuit analysis takes one."
        )
    if not has_tabled_shape(config):
        raise Unanalysable(
            f"The circuit analysis takes the model of Nanda et al., which has learned positions, "
            f"no norms, no gating and an untied output layer. {model.name} differs."
        )
    widest = max(modulus, config.mlp_width, config.context * config.width)
    if (values := modulus**2 * widest) > MAX_VALUES:
        raise Unanalysable(
            f"The circuit of {model.name} takes {values:,} values for one state of all pairs; the "
            f"limit is {MAX_VALUES:,}. Use a smaller modulus or a narrower model."
        )
    return modulus


def _scores(
    model: Model, form: Form, modulus: int, dataset: Dataset | None
) -> tuple[str, Score, float | None, float | None]:
    """Return the operation, its score over all pairs, and the training and test accuracy."""
    pairs = modular.all_pairs(np.arange(modulus), np.arange(modulus))
    logits = pair_logits(model, form, modular.prompts_of(form, pairs, modulus))
    scores = {
        name: score_answers(logits, TASKS[name].operation(*pairs.T) % modulus)
        for name in modular_tasks()
    }
    if model.training is None or dataset is None:
        adjusted = {
            name: score.accuracy + _ADDITION_MARGIN * TASKS[name].is_sum
            for name, score in scores.items()
        }
        operation = max(adjusted, key=adjusted.__getitem__)
        return operation, scores[operation], None, None
    predictions = logits.argmax(axis=-1).reshape(modulus, modulus)
    train, test = (
        float(np.mean(predictions[*split.operands.T] == split.answers))
        for split in (dataset.train, dataset.test)
    )
    return model.training.task.name, scores[model.training.task.name], train, test
