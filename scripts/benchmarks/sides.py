"""The two sides of a comparison, behind one method that trains and returns the losses."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxfourier.models.hf import gpt2
from jaxfourier.models.weights import EMBEDDING
from jaxfourier.runs.run import Run
from jaxfourier.tasks.tokenizer import PADDING
from jaxfourier.training.arms import PreparedArm
from jaxfourier.training.ensemble import Ensemble
from jaxfourier.training.hardware import present_hardware
from jaxfourier.training.layout import choose_layout
from jaxfourier.training.schedule import learning_rates
from jaxfourier.training.trainee import Trainee
from scripts.benchmarks import grokking_peer, peer

JobMaker = Callable[[PreparedArm, int, int], peer.Job | grokking_peer.Job]
"""From the arm, the seed and the number of steps."""


@dataclass(frozen=True)
class Mode:
    """A way for PyTorch to use the cores."""

    processes: int
    threads: int
    compiled: bool

    def __str__(self) -> str:
        kind = "torch.compile" if self.compiled else "eager"
        return f"PyTorch {kind}, {self.processes} x {self.threads} threads"

    def worker(self) -> ProcessPoolExecutor:
        context = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(1, context, peer.set_threads, (self.threads,))


class Ours:
    """Packing and transfers are inside the timed call."""

    def __init__(self, arms: list[PreparedArm], runs_at_once: int, steps: int) -> None:
        self._steps = steps
        self._groups = []
        for arm in arms:
            layout = choose_layout(arm.work, present_hardware(), [steps] * runs_at_once)
            ensemble = Ensemble(arm.recipe, layout)
            trainees = [Trainee(arm, Run(Path(), arm.name, seed)) for seed in range(layout.slots)]
            ensemble.seat(trainees, lambda trainee: trainee.initial_state)
            self._groups.append((ensemble, trainees))

    def advance(self) -> list[list[float]]:
        every_run = []
        for ensemble, trainees in self._groups:
            losses: dict[Trainee, list[float]] = {trainee: [] for trainee in trainees}
            while (left := self._steps - len(losses[trainees[0]])) > 0:
                stretches = {each: each.next_stretch(ensemble.layout) for each in trainees}
                for trainee, stretch in stretches.items():
                    stretches[trainee] = stretch._replace(length=np.minimum(stretch.length, left))
                for trainee, new in ensemble.train(stretches).items():
                    trainee.record_losses(new)
                    losses[trainee] += new.tolist()
            every_run += losses.values()
        return every_run


class Theirs:
    def __init__(
        self, arms: list[PreparedArm], mode: Mode, steps: int, total_steps: int, make_job: JobMaker
    ) -> None:
        self._arms, self._steps = len(arms), steps
        self._workers = [mode.worker() for _ in range(mode.processes)]
        for seed, worker in enumerate(self._workers):
            for arm in arms:
                job = make_job(arm, seed, total_steps)
                worker.submit(peer.start, job, mode.compiled).result()

    def advance(self) -> list[list[float]]:
        futures = [
            worker.submit(peer.advance, arm, self._steps)
            for arm in range(self._arms)
            for worker in self._workers
        ]
        return [future.result() for future in futures]

    def close(self) -> None:
        for worker in self._workers:
            worker.shutdown()


def peer_job(arm: PreparedArm, seed: int, steps: int, compact: bool) -> peer.Job:
    """With `compact`, the peer too holds only the embedding rows that the task uses."""
    config, feed, examples = arm.record.decoder, arm.feed, arm.feed.task.train
    weights, renumbered = arm.initial_weights(seed), np.arange(config.vocabulary)
    if compact:
        renumbered[:] = 0
        renumbered[feed.trained_tokens] = np.arange(len(feed.trained_tokens))
    else:
        weights[EMBEDDING] = arm.embedding

    def batch(chosen: np.ndarray) -> peer.Batch:
        prompts = examples.prompts[chosen]
        last = (prompts != PADDING).sum(axis=1) - 1
        return renumbered[np.maximum(prompts, 0)], last, examples.answers[chosen].astype(np.int64)

    return peer.Job(
        config={
            "vocab_size": len(weights[EMBEDDING]),
            "n_positions": config.context,
            "n_embd": config.width,
            "n_layer": config.layers,
            "n_head": config.heads,
        },
        weights={
            gpt2.FAMILY.short_key(key): stored.join(weights)
            for key, stored in gpt2.FAMILY.key_table(config).items()
        },
        frozen=arm.settings.embedding.frozen,
        number_ids=renumbered[arm.tokenizer.number_ids],
        weight_decay=arm.settings.train.weight_decay,
        learning_rates=learning_rates(arm.settings.train, arm.record.total_steps, np.arange(steps)),
        batches=[batch(row[row >= 0]) for row in feed.order(seed, 0, steps)],
    )


def grokking_job(arm: PreparedArm, seed: int, steps: int, trimmed: bool) -> grokking_peer.Job:
    settings, examples = arm.settings.train, arm.feed.task.train
    return grokking_peer.Job(
        weights=arm.initial_weights(seed),
        heads=arm.record.decoder.heads,
        prompts=examples.prompts,
        answers=examples.answers,
        betas=tuple(settings.betas),
        weight_decay=settings.weight_decay,
        learning_rates=learning_rates(settings, arm.record.total_steps, np.arange(steps)),
        trimmed=trimmed,
    )
