"""The GPU's cases. Models have the real sizes and random weights, so nothing is downloaded.

Each case is a context manager. Entering it starts its sides and warms them up, and gives a function
that times them.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxfourier
from jaxfourier.config.settings import Arm
from jaxfourier.config.study_file import read_study
from jaxfourier.models.hf.pretrained import Pretrained
from jaxfourier.training.parallel.ensemble import Ensemble
from jaxfourier.training.parallel.sharding import ShardingSpec
from jaxfourier.training.planning import costs
from jaxfourier.training.setup.arm_spec import arm_specs
from scripts.benchmarks import (
    analyses,
    circuit_peer,
    circuits,
    own_analyses,
    own_training,
    torch_training,
    training,
)
from scripts.benchmarks.gpu import graphs, spectra, stacked
from scripts.benchmarks.hosts import Host, Maker
from scripts.benchmarks.machine import Cost, machine_name
from scripts.benchmarks.plain_gpt2 import Shape
from scripts.benchmarks.race import OURS, Race
from scripts.benchmarks.stand_in import write_stand_in

EAGER, COMPILED, GRAPHED = (
    "PyTorch, eager",
    "PyTorch, compiled",
    "PyTorch, a CUDA graph for each run",
)
STACKED_GRAPHED = "PyTorch, stacked with vmap, in a CUDA graph"
STACKED_COMPILED = "PyTorch, stacked with vmap, compiled"
WITH_HOOKS = "PyTorch, with hooks"
_XL = {"n_embd": 1_600, "n_layer": 48, "n_head": 25}
_TINY = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 32, "vocab_size": 1_200}

Measure = Callable[[], dict[str, Any]]


@dataclass(frozen=True)
class Setup:
    scratch: Path
    device: str
    """As PyTorch names it."""
    rounds: int
    small: bool

    def base(self, **config: int) -> str:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        return write_stand_in(folder, **_TINY if self.small else config)

    def sized(self, full: Any, small: Any) -> Any:
        return small if self.small else full

    def measure(self, race: Race, peers: list[str]) -> dict[str, Any]:
        race.run(self.rounds)
        result = race.result([OURS], peers)
        if EAGER in peers:
            result["ratio_to_eager"] = race.result([OURS], [EAGER])["ratio"]
        return result


def paper_step(setup: Setup) -> AbstractContextManager[Measure]:
    arm = read_study("gpt2-small-seeds", {"model.base": setup.base()}).arms["scratch"]
    return _step(setup, arm, setup.sized(5, 2), setup.sized(300, 4), training.plain_network)


def desk_step(setup: Setup) -> AbstractContextManager[Measure]:
    changes = {"model.base": setup.base(), "train.precision": "mixed"}
    arm = read_study("desk", changes).arms["scratch"]
    return _step(
        setup, arm, setup.sized(100, 2), setup.sized(200, 4), training.plain_network, with_vmap=True
    )


def grokking_step(setup: Setup) -> AbstractContextManager[Measure]:
    [arm] = read_study("grokking", setup.sized({}, {"task.modulus": 13})).arms.values()
    network = partial(training.grokking_network, trimmed=True)
    return _step(setup, arm, setup.sized(100, 2), setup.sized(50, 4), network, with_vmap=True)


@contextmanager
def xl_step(setup: Setup) -> Iterator[Measure]:
    arms = read_study("gpt2-xl-scratch", {"model.base": setup.base(**_XL)}).arms
    [arm] = arm_specs(arms)
    with Race(Cost(0, costs.step_bytes(arm.step_config)), "step", device=setup.device) as race:
        race.enter(OURS, [partial(own_training.trainer, arms, 1, setup.sized(40, 4))])
        yield partial(setup.measure, race, [])


@contextmanager
def xl_spectra(setup: Setup) -> Iterator[Measure]:
    base, limit = setup.base(**_XL), setup.sized(None, 64)
    shallow, config = spectra.model_from(base, layers=1), Pretrained(base).config
    prompts = own_analyses.asked("test", limit, shallow)[1].examples.prompts
    reader, cost = analyses.spectra_work(shallow, config, prompts)
    first = {name: np.asarray(weight) for name, weight in shallow.weights.items()}
    peer = Shape(config.layers, config.heads), first, prompts, reader, setup.device
    with Race(cost, "pass", device=setup.device) as race:
        race.enter_at_once(
            {
                OURS: partial(spectra.ours, base, limit),
                WITH_HOOKS: partial(spectra.with_hooks, *peer),
            }
        )
        yield partial(setup.measure, race, [WITH_HOOKS])


@contextmanager
def circuit_case(case: str, setup: Setup) -> Iterator[Measure]:
    ours, peer, cost = circuit_sides(
        case, setup.base(), setup.sized(circuits.PAIRS[case], 8), setup.device
    )
    with Race(cost, "call", device=setup.device) as race:
        race.enter_at_once({OURS: ours, WITH_HOOKS: peer})
        yield partial(setup.measure, race, [WITH_HOOKS])


def circuit_sides(case: str, base: str, count: int, device: str) -> tuple[Maker, Maker, Cost]:
    """The peer takes all the prompts of one length at once."""
    model = spectra.model_from(base)
    weights = {name: np.asarray(weight) for name, weight in model.weights.items()}
    shape = Shape(model.config.layers, model.config.heads)
    network = partial(circuit_peer.PlainGpt2, weights, shape, device)
    return circuits.sides(case, partial(spectra.subject_from, base), network, count, count)


@contextmanager
def sweep(setup: Setup) -> Iterator[Measure]:
    """Three epochs of five runs, validated after each, with a checkpoint after the second."""
    changes = {"model.base": setup.base(), "train.epochs": 3}
    changes |= setup.sized({}, {"task.max_operand": 20, "seeds": [0, 1]})
    [arm] = arm_specs(read_study("gpt2-small-seeds", changes).select("scratch"))
    changes["checkpoints.keep_every_steps"] = 2 * arm.loader.steps_per_epoch
    with closing(Host(partial(partial, _timed_sweep, changes, setup.scratch / "sweep"))) as host:
        yield lambda: {"machine": machine_name(setup.device), **host.start().result()}


CASES = {
    "paper-step": paper_step,
    "sweep": sweep,
    "desk-step": desk_step,
    "grokking-step": grokking_step,
    "xl-step": xl_step,
    "xl-spectra": xl_spectra,
    **{case: partial(circuit_case, case) for case in circuits.PAIRS},
}


@contextmanager
def _step(
    setup: Setup,
    settings: Arm,
    runs: int,
    steps: int,
    network: training.NetworkMaker,
    with_vmap: bool = False,
) -> Iterator[Measure]:
    """An eager or a compiled peer trains its runs one after another, so one stands for all."""
    arms, peer_steps = {"main": settings}, min(steps, 40)
    [arm] = arm_specs(arms)
    total, is_mixed = peer_steps * (setup.rounds + 1), arm.step_config.precision.is_mixed
    job = training.job(arm, network(arm, 0, total), total)
    cost = Cost(costs.step_flops(arm.step_config, arm.loader, ShardingSpec()))
    if is_mixed:  # Beside its bytes, a tensor core's arithmetic is no limit.
        cost = Cost(0, costs.step_bytes(arm.step_config))
    alone = partial(
        torch_training.trainer, [job], peer_steps, None, autocast=is_mixed, device=setup.device
    )
    makers = {
        OURS: partial(own_training.trainer, arms, runs, steps),
        EAGER: partial(alone, compiled=False),
        COMPILED: partial(alone, compiled=True),
        GRAPHED: partial(graphs.trainer, job, runs, peer_steps, is_mixed, setup.device),
    }
    if with_vmap:
        for name, compiled in ((STACKED_GRAPHED, False), (STACKED_COMPILED, True)):
            options = compiled, is_mixed, setup.device
            makers[name] = partial(stacked.trainer, job, runs, peer_steps, *options)
    peers = [name for name in makers if name != OURS]
    with Race(cost, "step", compared=slice(4), device=setup.device) as race:
        race.enter_at_once(makers, *[training.BFLOAT16_TOLERANCE] * is_mixed)
        yield partial(setup.measure, race, peers)


def _timed_sweep(changes: dict[str, Any], out: Path) -> dict[str, float]:
    """The device counts as busy while a program runs, from the first step's end to the last's."""
    call, spans = Ensemble._call, []

    def timed(ensemble: Ensemble, program: Any, *arguments: Any) -> Any:
        started = time.perf_counter()
        results = jax.block_until_ready(call(ensemble, program, *arguments))
        spans.append((started, time.perf_counter(), program is ensemble._programs.train))
        return results

    Ensemble._call = timed  # type: ignore[method-assign]
    started = time.perf_counter()
    jaxfourier.sweep("gpt2-small-seeds", out, overrides=changes, arms="scratch", report=False)
    first, *_, last = (end for _, end, trains in spans if trains)
    busy = sum(end - start for start, end, _ in spans if first < end <= last)
    return {
        "busy_share": busy / (last - first),
        "seconds": last - first,
        "seconds_before": first - started,
        "seconds_after": time.perf_counter() - last,
    }
