"""The library's cases: a step of train/own_loop.py, and the Fourier transform."""

import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scripts.benchmarks.machine import Cost
from scripts.benchmarks.race import OURS, Race, Turn

_OWN_LOOP = Path(__file__).parents[2] / "train" / "own_loop.py"
_STEPS = 20
_SIGNALS = 10_000
# All signals of length 100,000 at once would take over 8 GB on each side.
_MOST_VALUES_AT_ONCE = 10**8
_VALUES_IN_A_TURN = 10**8


def own_step(rounds: int) -> dict[str, Any]:
    script, data = _script_and_data()
    config, rows = data.config, script["SEEDS"] * script["BATCH_SIZE"] * data.tokens.shape[1]
    weights = config.width * (config.vocabulary + config.layers * 12 * config.width)
    peers = {"PyTorch, eager": False, "PyTorch, eager, vmap": True}
    with Race(Cost(6.0 * rows * weights), "step") as race:
        race.enter(OURS, [_our_loop])
        for name, is_stacked in peers.items():
            race.enter(name, [partial(_torch_loop, is_stacked)])
        race.run(rounds)
        return {"own-step": race.result([OURS], list(peers))}


def dft(rounds: int) -> dict[str, Any]:
    results = {}
    for length in (520, 100_000):
        # The least work is to read each value, and to write as many.
        with Race(Cost(0.0, 8.0 * _SIGNALS * length), "transform") as race:
            race.enter(OURS, [partial(_our_dft, length)])
            race.enter("torch.fft.rfft", [partial(_torch_dft, length)])
            race.run(rounds)
            results[f"dft-{length}"] = race.result([OURS], ["torch.fft.rfft"])
    return results


def _script_and_data() -> tuple[dict[str, Any], Any]:
    import jaxfourier

    return runpy.run_path(str(_OWN_LOOP)), jaxfourier.dataset("smoke")


def _start() -> tuple[dict[str, Any], Any, Any, list[tuple[np.ndarray, ...]]]:
    """Return the script, its models, their optimisers, and the batches of a turn."""
    import jax

    script, data = _script_and_data()
    keys = jax.vmap(jax.random.key)(np.arange(script["SEEDS"]))
    chosen = np.random.default_rng(0).integers(len(data), size=(_STEPS, script["BATCH_SIZE"]))
    batches = [(data.tokens[rows], data.lengths[rows], data.targets[rows]) for rows in chosen]
    return script, *script["initialise"](keys, data.config), batches


def _our_loop() -> Callable[[], Turn]:
    import jax

    script, models, optimizers, batches = _start()
    step, sharding = script["train_step"], script["batch_sharding"]()

    def turn() -> Turn:
        losses = [step(models, optimizers, jax.device_put(batch, sharding)) for batch in batches]
        return Turn(_STEPS, np.array(losses))

    return turn


def _torch_loop(is_stacked: bool) -> Callable[[], Turn]:
    """The same steps from the same weights, with the seeds in turn or under `torch.vmap`."""
    import torch

    from scripts.benchmarks import plain_gpt2

    script, models, _, batches = _start()
    config, stacked = models.config, {name: np.array(w) for name, w in models.weights.items()}
    shape, seeds = plain_gpt2.Shape(config.layers, config.heads), range(script["SEEDS"])
    tables = [plain_gpt2.on_device({k: w[n] for k, w in stacked.items()}, "cpu") for n in seeds]
    if is_stacked:
        tables = [{name: torch.stack([table[name] for table in tables]) for name in tables[0]}]
    parameters = [weight.requires_grad_() for table in tables for weight in table.values()]
    optimizer = torch.optim.AdamW(parameters, 1e-3, weight_decay=0.01, fused=True)
    tensors = [[torch.tensor(array).long() for array in batch] for batch in batches]

    def loss_of(weights: Any, tokens: Any, lengths: Any, targets: Any) -> Any:
        states = plain_gpt2.normed(weights, "final_norm", plain_gpt2.states(shape, weights, tokens))
        logits = states @ weights["embedding"][: config.vocabulary].T
        last = logits[torch.arange(len(tokens)), lengths - 1]
        return torch.nn.functional.cross_entropy(last, targets)

    losses_of = torch.vmap(loss_of, (0, None, None, None)) if is_stacked else loss_of

    def turn() -> Turn:
        history = []
        for batch in tensors:
            losses = torch.stack([losses_of(table, *batch) for table in tables]).ravel()
            optimizer.zero_grad()
            losses.sum().backward()
            optimizer.step()
            history.append(losses.detach())
        return Turn(_STEPS, torch.stack(history).numpy())

    return turn


def _signals(length: int) -> np.ndarray:
    count = min(_SIGNALS, _MOST_VALUES_AT_ONCE // length)
    return np.random.default_rng(0).standard_normal((count, length), np.float32)


def _timed(transform: Callable[[], Any], evidence: Callable[[Any], Any], length: int) -> Turn:
    units = max(1, _VALUES_IN_A_TURN // (_SIGNALS * length))
    for _ in range(units * max(1, _SIGNALS * length // _MOST_VALUES_AT_ONCE)):
        result = transform()
    return Turn(units, evidence(result))


def _our_dft(length: int) -> Callable[[], Turn]:
    import jax

    from jaxfourier import fourier

    signals = jax.device_put(_signals(length))

    def magnitudes(result: Any) -> np.ndarray:
        return np.hypot(*(np.asarray(part)[0, 1:9] for part in result)) / np.sqrt(2)

    return partial(_timed, lambda: jax.block_until_ready(fourier.dft(signals)), magnitudes, length)


def _torch_dft(length: int) -> Callable[[], Turn]:
    import torch

    signals = torch.from_numpy(_signals(length))

    def magnitudes(result: Any) -> np.ndarray:
        return result[0, 1:9].abs().numpy() / np.sqrt(length)

    return partial(_timed, lambda: torch.fft.rfft(signals), magnitudes, length)
