"""Training steps. Both sides train in float32, from the same weights, on the same batches."""

import time
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxfourier.devices import use_every_core
from jaxfourier.study import parse_study
from jaxfourier.study_file import read_study
from jaxfourier.training.arms import PreparedArm, prepare_arms
from jaxfourier.training.outlines import outline_arms
from scripts.benchmarks.rounds import OURS, note, take_turns
from scripts.benchmarks.sides import JobMaker, Mode, Ours, Theirs, grokking_job, peer_job

use_every_core()
CORES = jax.local_device_count()
THREADED = [Mode(1, CORES, compiled) for compiled in (False, True)]
RUN_PER_CORE = [Mode(CORES, 1, compiled) for compiled in (False, True)]
DESK_MODES = list(dict.fromkeys(THREADED + RUN_PER_CORE))


def gpt2_step(rounds: int) -> dict[str, Any]:
    """A fine-tuning step of the real GPT-2-small at batch 16."""
    settings = {"model": {"weights": "pretrained"}, "train": {"lr": 1e-5, "head": "numbers"}}
    arms = prepare_arms(outline_arms(parse_study(settings).arms))
    return _race(arms, THREADED, partial(peer_job, compact=False), 1, steps=16, rounds=rounds)


def desk_step(rounds: int) -> dict[str, Any]:
    """A step of one desk run, averaged over both arms, with every core at work."""
    arms = prepare_arms(outline_arms(read_study("desk").arms))
    return _race(arms, DESK_MODES, partial(peer_job, compact=True), CORES, steps=100, rounds=rounds)


def grokking_step(rounds: int, trimmed: bool = False) -> dict[str, Any]:
    """A full-batch step of one grokking seed, with every core at work."""
    arms = prepare_arms(outline_arms(read_study("grokking").arms))
    return _race(arms, THREADED, partial(grokking_job, trimmed=trimmed), 1, steps=50, rounds=rounds)


def _race(
    arms: list[PreparedArm],
    modes: list[Mode],
    make_job: JobMaker,
    runs_at_once: int,
    steps: int,
    rounds: int,
) -> dict[str, Any]:
    peers = {str(mode): Theirs(arms, mode, steps, steps * (rounds + 1), make_job) for mode in modes}
    sides = {OURS: Ours(arms, runs_at_once, steps), **peers}
    first_losses, warm_up = {}, {}
    for name, side in sides.items():
        note(f"warming up {name}")
        started = time.perf_counter()
        first_losses[name] = side.advance()[0][:10]
        warm_up[name] = time.perf_counter() - started
        # A timing means nothing unless both sides do the same work.
        np.testing.assert_allclose(first_losses[name], first_losses[OURS], rtol=1e-3, err_msg=name)

    turns = {name: lambda side=side: len(side.advance()) * steps for name, side in sides.items()}
    result = take_turns(turns, rounds, "step")
    for side in peers.values():
        side.close()
    return result | {"warm_up_seconds": warm_up}
