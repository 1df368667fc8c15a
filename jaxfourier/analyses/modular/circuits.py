"""Runs every part of the circuit analysis on one model."""

import logging
from collections.abc import Iterable

import numpy as np
import pandas as pd

from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.modular import attention
from jaxfourier.analyses.modular.algorithm import correct_logits
from jaxfourier.analyses.modular.frequencies import Frequency, weigh_frequencies
from jaxfourier.analyses.modular.history import Curve, History, Moment, read_curve, trace_history
from jaxfourier.analyses.modular.identity import terms_by_stage
from jaxfourier.analyses.modular.logits import LogitWaves
from jaxfourier.analyses.modular.mechanism import Mechanism, take_apart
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

# Every neuron and logit of every pair is held at once.
MAX_VALUES = 2**27
# Guessing 0 is right for twice as many products as sums, which must not pass for multiplying.
_CLEARLY_BETTER = 0.1

logger = logging.getLogger(__name__)


class Circuit(Result[None]):
    """A weights file has no arm, seed, step, status, splits or history."""

    COLUMNS = "operation", "modulus", "accuracy", "loss", "train_accuracy", "test_accuracy"
    AVERAGED = ()

    name: str
    arm: str | None
    seed: int | None
    step: int | None
    status: str | None
    is_final: bool
    operation: str
    modulus: int
    generator: int | None
    reading: str | None
    """What a, b and c stand for, unless it is addition."""
    accuracy: float
    loss: float
    train_accuracy: float | None
    test_accuracy: float | None
    key_frequencies: list[int]
    answers: list[Answer]
    frequencies: list[Frequency]
    neurons: Neurons
    heads: list[attention.Head]
    mechanism: Mechanism | None
    curve: Curve | None
    progress: list[Moment]
    arrays: dict[str, np.ndarray]
    """For the figures. They are too large for JSON."""

    def to_frame(self) -> pd.DataFrame:
        return super().to_frame().assign(key_frequencies=" ".join(map(str, self.key_frequencies)))


def find_circuit(model: Model, history: History | None = None) -> Circuit:
    modulus, run = _require_analysable(model), model.training
    logger.info("Analysing the circuit of %s.", model.name)
    form = modular.form_of(run.task) if run else modular.form_of_length(model.config.context)
    dataset = build_dataset(run.task, model.tokenizer, model.config.context) if run else None
    operation, overall, on_train, on_test = _scores(model, form, modulus, dataset)
    try:
        circle = CircleModel(model, form, TASKS[operation].circle(modulus))
    except Unanalysable as error:
        raise Unanalysable(f"{model.name}: {error}") from error

    states = circle.states()
    stages, waves = terms_by_stage(states), LogitWaves(states.logits)
    embedding, readout = map(circle_waves, (circle.embedding, circle.neuron_logit_map))
    neurons = describe_neurons(stages["after_relu"], readout)
    frequencies = weigh_frequencies(embedding, readout, stages["after_relu"], neurons, waves)
    key = [each.frequency for each in frequencies if each.is_key]
    mechanism, arrays = (
        take_apart(circle, states, stages, neurons, waves, key) if key else (None, {})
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
        train_accuracy=on_train,
        test_accuracy=on_test,
        key_frequencies=key,
        answers=answer_questions(overall.accuracy, on_train, on_test, key, mechanism),
        frequencies=frequencies,
        neurons=neurons,
        heads=attention.describe_heads(states.pattern, form),
        mechanism=mechanism,
        curve=read_curve(history.metrics) if history and history.metrics else None,
        progress=trace_history(circle, dataset, key, history) if history and dataset else [],
        arrays=arrays,
    )


def leading(circuits: Iterable[Circuit]) -> Circuit:
    """The one that stands for all: the first that finished, if any did."""
    return min(circuits, key=lambda circuit: circuit.status != "finished")


def _require_analysable(model: Model) -> int:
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
    """The operation, its score over all pairs, and the training and test accuracy."""
    pairs = modular.all_pairs(np.arange(modulus), np.arange(modulus))
    logits = pair_logits(model, form, modular.prompts_of(form, pairs, modulus))
    scores = {
        name: score_answers(logits, TASKS[name].operation(*pairs.T) % modulus)
        for name in modular_tasks()
    }
    if model.training is None or dataset is None:
        lead = {
            name: score.accuracy + _CLEARLY_BETTER * TASKS[name].is_sum
            for name, score in scores.items()
        }
        operation = max(lead, key=lead.__getitem__)
        return operation, scores[operation], None, None
    given = logits.argmax(axis=-1).reshape(modulus, modulus)
    train, test = (
        float(np.mean(given[*split.operands.T] == split.answers))
        for split in (dataset.train, dataset.test)
    )
    return model.training.task.name, scores[model.training.task.name], train, test
