"""Loads a whole model from a run's checkpoint and its arm's files."""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxfourier.errors import InputError
from jaxfourier.inference.model import Model, Training
from jaxfourier.models.embedding.initial import random_embedding
from jaxfourier.models.weights import EMBEDDING, HEAD, HEAD_BIAS, Weights, random_head
from jaxfourier.runs import integrity
from jaxfourier.runs.arm_files import STARTS, read_arm_tensors, task_tokenizer
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.lineage.parents import BASE, read_start
from jaxfourier.runs.run import Run, RunSummary

_SAMPLE_STRIDE = 97


def load_model(
    folder: RunFolder,
    run: Run,
    step: int | None = None,
    hosts: Sequence[Sequence[Any]] | None = None,
) -> Model:
    step = integrity.last_step(run) if step is None else run.saved_step(step)
    summary = folder.outcome(run) or RunSummary("unfinished", step)
    weights = whole_weights(folder, run, step)
    record, arm = folder.arm_record(run.arm), folder.arm(run.arm)
    is_final = summary.status == "finished" and step == summary.step
    training = Training(
        task=arm.task,
        head=arm.train.head,
        arm=run.arm,
        seed=run.seed,
        step=step,
        status=summary.status,
        data_hash=record.data_hash,
        weights_digest=_digest(weights),
        is_final=is_final,
        stopped_early=is_final and step < record.total_steps,
    )
    return Model(
        run.name,
        record.decoder,
        weights,
        partial(task_tokenizer, folder, run.arm),
        training=training,
        hosts=hosts,
        modulus=arm.task.modulus,
        start=record.start(arm),
        hub_commit=folder.hub_commit(run.arm),
        ancestors=record.ancestors,
        dropout=arm.train.dropout,
    )


def _digest(weights: Weights) -> str:
    """Return a hash that shows whether two seeds are identical.

    A sample of each weight suffices.
    """
    samples = (weights[name].flat[::_SAMPLE_STRIDE].tobytes() for name in sorted(weights))
    return hashlib.sha256(b"".join(samples)).hexdigest()


def whole_weights(folder: RunFolder, run: Run, step: int) -> Weights:
    """Return the weights at a saved step, with a row for every token of the vocabulary."""
    try:
        position, weights = run.checkpoints.restore_weights(step)
    except InputError as error:
        is_latest = run.checkpoints.steps()[-1:] == [step]  # No sweep writes an earlier one again.
        raise (integrity.with_repair(run, error) if is_latest else error) from None
    record, arm = folder.arm_record(run.arm), folder.arm(run.arm)
    tensors = read_arm_tensors(folder, run.arm)
    if BASE in record.parents:
        tensors |= read_start(run)
    config = record.decoder
    std = arm.model.init_std
    initialisers = {
        EMBEDDING: lambda: random_embedding(config.vocabulary, config.width, run.seed, std),
        HEAD: lambda: random_head(config, run.seed, std)[HEAD],
        HEAD_BIAS: lambda: np.zeros(config.vocabulary, np.float32),
    }
    for name in weights.keys() & STARTS:
        trained = tensors["trained_tokens"]
        trained = trained if name == EMBEDDING else tensors.get("head_tokens", trained)
        if len(trained) == config.vocabulary:
            whole = np.empty_like(weights[name])
        else:
            scale = np.float32(1 if arm.freezes(name) else position.untrained_row_scale)
            whole = scale * (
                tensors[STARTS[name]] if STARTS[name] in tensors else initialisers[name]()
            )
        whole[trained] = weights[name]
        weights[name] = whole
    return weights
