"""The training cases. All sides start from the same weights, and see the same batches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxfourier.config.settings import Arm
from jaxfourier.config.study import parse_study
from jaxfourier.config.study_file import read_study
from jaxfourier.devices import usable_cores
from jaxfourier.models.hf.families import gpt2
from jaxfourier.models.weights import EMBEDDING, weight_shapes
from jaxfourier.tasks.packing import count_nodes
from jaxfourier.tasks.tokenizer import PADDING
from jaxfourier.training.parallel.sharding import ShardingSpec
from jaxfourier.training.planning import costs
from jaxfourier.training.setup.arm_spec import ArmSpec, arm_specs
from jaxfourier.training.step.schedule import learning_rates
from scripts.benchmarks import gpt2_peer, own_training, torch_training
from scripts.benchmarks.grokking_peer import OneLayer
from scripts.benchmarks.hosts import note
from scripts.benchmarks.machine import Cost, lacks_bfloat16
from scripts.benchmarks.plain_gpt2 import PlainGpt2, Shape
from scripts.benchmarks.race import OURS, Race

CORES = usable_cores()
BFLOAT16_TOLERANCE = 0.05
# A weight and its two moments are each read and written.
_ADAMW_BYTES = 6 * 4

NetworkMaker = Callable[[ArmSpec, int, int], torch_training.Network]
"""From the arm, the seed and the number of steps."""


class _Training(Race):
    def __init__(self, arms: dict[str, Arm], steps: int, rounds: int, runs: int = 1) -> None:
        self._arms = arm_specs(arms)
        self._steps, self._total = steps, steps * (rounds + 1)
        cost = Cost(*np.mean(list(map(_step_cost, self._arms)), axis=0).tolist())
        super().__init__(cost, "step", compared=slice(4))  # Rounding grows from step to step.
        self.enter(OURS, [partial(own_training.trainer, arms, runs, steps)])

    def enter_peer(
        self,
        network: NetworkMaker,
        compiled: bool,
        *,
        label: str = "PyTorch",
        processes: int = 1,
        autocast: bool = False,
    ) -> str:
        words = [label, "compiled" if compiled else "eager"]
        words += ["a run on each core"] * (processes > 1) + ["bfloat16"] * autocast
        mode = self._steps, CORES // processes, compiled, autocast
        jobs = (
            [job(arm, network(arm, seed, self._total), self._total) for arm in self._arms]
            for seed in range(processes)
        )
        makers = [partial(torch_training.trainer, each, *mode) for each in jobs]
        self.enter(name := ", ".join(words), makers, *[BFLOAT16_TOLERANCE] * autocast)
        return name


def paper_step(rounds: int) -> dict[str, Any]:
    """A step of one scratch run of `gpt2-small-seeds`, against autocast."""
    if lacks_bfloat16():  # The race would be between two emulations.
        note("paper-step is left out, since this CPU has no bfloat16 instructions.")
        return {}
    with _Training(read_study("gpt2-small-seeds").select("scratch"), 6, rounds) as race:
        peers = [
            race.enter_peer(plain_network, compiled, autocast=True) for compiled in (False, True)
        ]
        race.run(rounds)
        return {"paper-step": race.result([OURS], peers)}


def gpt2_step(rounds: int) -> dict[str, Any]:
    """A fine-tuning step of the real GPT-2-small at batch 16."""

    def arms(precision: str) -> dict[str, Arm]:
        train = {"lr": 1e-5, "head": "numbers", "precision": precision}
        return parse_study({"model": {"weights": "pretrained"}, "train": train}).arms

    steps, network, narrow = 6, partial(gpt2_network, compact=False), f"{OURS}, bfloat16"
    with _Training(arms("float32"), steps, rounds) as race:
        own = partial(own_training.trainer, arms("bfloat16"), 1, steps)
        race.enter(narrow, [own], BFLOAT16_TOLERANCE)
        wide = [race.enter_peer(network, compiled) for compiled in (False, True)]
        cast = [race.enter_peer(network, False, autocast=True)]
        # Without bfloat16 instructions its products are emulated, and compiling cannot mend that.
        if race.sides[cast[0]].first_seconds < 1.5 * race.sides[wide[0]].first_seconds:
            cast.append(race.enter_peer(network, True, autocast=True))
        race.run(rounds)
        return {
            "gpt2-step": race.result([OURS], wide),
            "gpt2-step-fastest": race.result([OURS, narrow], wide + cast),
        }


def adamw(rounds: int) -> dict[str, Any]:
    """The fused AdamW against `optax.adamw`, in the same step of GPT-2-small and of `desk`."""
    tuning = parse_study({"model": {"weights": "pretrained"}, "train": {"head": "numbers"}})
    shared = read_study("desk", {"layout.runs_per_device": 2})
    cases = {
        "gpt2": (tuning.arms, 1, 6),
        "desk": (read_study("desk").arms, CORES, 100),
        "desk-lockstep": (shared.arms, 2 * CORES, 100),
    }
    results = {}
    for name, (arms, runs, steps) in cases.items():
        with _Training(arms, steps, rounds, runs) as race:
            race.enter("Optax", [partial(own_training.trainer_with_optax, arms, runs, steps)])
            race.run(rounds)
            results[f"adamw-{name}"] = race.result([OURS], ["Optax"])
    return results


def desk_step(rounds: int) -> dict[str, Any]:
    """A step of one desk run, averaged over both arms, with every core at work."""
    network = partial(gpt2_network, compact=True)
    return {"desk-step": _on_every_core(read_study("desk").arms, network, 100, rounds)}


def long_step(rounds: int) -> dict[str, Any]:
    """A step of one run of `long-addition` in groups of three, with every core at work."""
    arms = read_study("long-addition").select("learned")
    return {"long-step": _on_every_core(arms, plain_network, 50, rounds)}


def _on_every_core(
    arms: dict[str, Arm], network: NetworkMaker, steps: int, rounds: int
) -> dict[str, Any]:
    with _Training(arms, steps, rounds, runs=CORES) as race:
        peers = [
            race.enter_peer(network, compiled, processes=processes)
            for processes in sorted({1, CORES})
            for compiled in (False, True)
        ]
        race.run(rounds)
        return race.result([OURS], peers)


def grokking_step(rounds: int) -> dict[str, Any]:
    """A full-batch step of one grokking seed, with every core at work."""
    with _Training(read_study("grokking").arms, 20, rounds) as race:
        plain, trimmed = (
            [
                race.enter_peer(
                    partial(grokking_network, trimmed=is_trimmed), compiled, label=label
                )
                for compiled in (False, True)
            ]
            for label, is_trimmed in (("PyTorch", False), ("PyTorch, trimmed", True))
        )
        race.run(rounds)
        return {
            "grokking-step": race.result([OURS], plain),
            "grokking-step-trimmed": race.result([OURS], trimmed),
        }


def job(arm: ArmSpec, network: torch_training.Network, steps: int) -> torch_training.Job:
    train = arm.settings.train
    adamw = {"betas": tuple(train.betas), "eps": train.eps, "weight_decay": train.weight_decay}
    rates = learning_rates(train, arm.total_steps, 0, steps)
    return torch_training.Job(network, adamw, rates)


def _step_cost(arm: ArmSpec) -> Sequence[float]:
    """For the rows that an average batch needs, which are fewer than the program's."""
    step_config, loader, rows = arm.step_config, arm.loader, None
    if not step_config.form:
        rows = count_nodes(loader.sequences.inputs[loader.order(0, 0, 100)]).mean()
    shapes = weight_shapes(step_config.config)
    trained = sum(np.prod(shapes[name]) for name in shapes.keys() - set(step_config.frozen))
    return costs.step_flops(step_config, loader, ShardingSpec(), rows), _ADAMW_BYTES * trained


def gpt2_network(arm: ArmSpec, seed: int, steps: int, compact: bool) -> gpt2_peer.Gpt2:
    """With `compact`, the peer too holds only the embedding rows that the task uses."""
    config, loader, examples = arm.record.decoder, arm.loader, arm.loader.dataset.train
    weights, renumbered = arm.initial.of_seed(seed), np.arange(config.vocabulary)
    if compact:
        renumbered[:] = 0
        renumbered[loader.trained_tokens] = np.arange(len(loader.trained_tokens))
    else:
        weights[EMBEDDING] = arm.initial.embedding

    def batch(chosen: np.ndarray) -> gpt2_peer.Batch:
        prompts = examples.prompts[chosen]
        last = (prompts != PADDING).sum(axis=1) - 1
        return renumbered[np.maximum(prompts, 0)], last, examples.answers[chosen].astype(np.int64)

    return gpt2_peer.Gpt2(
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
        number_ids=renumbered[arm.base.tokenizer.number_ids],
        batches=[batch(row[row >= 0]) for row in loader.order(seed, 0, steps)],
    )


def plain_network(arm: ArmSpec, seed: int, steps: int) -> PlainGpt2:
    """With the embedding rows that jaxfourier trains. No batch may be short."""
    config, order = arm.record.decoder, arm.loader.order(seed, 0, steps)
    assert (order >= 0).all() and not arm.step_config.frozen
    inputs, classes = arm.loader.sequences.inputs[order], arm.loader.sequences.classes[order]
    renumbered = np.zeros(config.vocabulary, int)
    renumbered[arm.loader.trained_tokens] = np.arange(len(arm.loader.trained_tokens))
    lengths, counts = ((it != PADDING).sum(axis=-1, keepdims=True) for it in (inputs, classes))
    return PlainGpt2(
        Shape(config.layers, config.heads, arm.settings.train.dropout),
        arm.initial.of_seed(seed),
        arm.step_config.classes,
        ids=renumbered[np.maximum(inputs, 0)],
        last=np.minimum(lengths - counts + np.arange(classes.shape[-1]), lengths - 1),
        answers=np.where(classes == PADDING, -100, classes).reshape(steps, -1),
    )


def grokking_network(arm: ArmSpec, seed: int, _steps: int, trimmed: bool) -> OneLayer:
    examples, heads = arm.loader.dataset.train, arm.record.decoder.heads
    return OneLayer(arm.initial.of_seed(seed), heads, examples.prompts, examples.answers, trimmed)
