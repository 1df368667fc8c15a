"""Computes the learning rate of each step.

The rate is an argument of the compiled step, so all schedules share one compiled program.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import jax
import numpy as np
import optax
from jaxtyping import Float

from jaxfourier.config.settings import TrainSettings

# Each function builds a schedule from the number of steps after the warm-up.
_SCHEDULES: dict[str, Callable[[int], optax.Schedule]] = {
    "linear": partial(optax.linear_schedule, 1.0, 0.0),
    "cosine": partial(optax.cosine_decay_schedule, 1.0),
    "constant": lambda _: optax.constant_schedule(1.0),
}
# Optax computes on a device, where it waits for the queued steps. So many rates are made at once.
_BLOCK_STEPS = 2**16


def learning_rates(
    settings: TrainSettings, total_steps: int, first: int, count: int
) -> Float[np.ndarray, " count"]:
    """Return the learning rates of `count` steps, starting at step `first`.

    Steps count from 0. The rate rises from 0 during the warm-up. It then falls towards 0, unless
    the schedule is constant.
    """
    block = partial(_factors_in_block, settings.schedule, settings.warmup_steps, total_steps)
    factors = [
        block(number)[max(0, first - number * _BLOCK_STEPS) : first + count - number * _BLOCK_STEPS]
        for number in range(first // _BLOCK_STEPS, (first + count) // _BLOCK_STEPS + 1)
    ]
    return settings.lr * np.concatenate(factors, dtype=float)


def optax_schedule(settings: TrainSettings, total_steps: int) -> optax.Schedule:
    """Return the same rates as an Optax schedule, for an optimiser that counts the steps itself."""
    factor = _factor_schedule(settings.schedule, settings.warmup_steps, total_steps)
    return lambda step: settings.lr * factor(step)


def decay_factor(settings: TrainSettings, total_steps: int, steps_done: int) -> float:
    """Return the factor by which weight decay has shrunk a weight whose gradient was always 0."""
    factor = 1.0
    for first in range(0, steps_done, _BLOCK_STEPS):
        rates = learning_rates(settings, total_steps, first, min(_BLOCK_STEPS, steps_done - first))
        factor *= np.prod(1 - (settings.weight_decay or 0) * rates)
    return float(factor)


@lru_cache(maxsize=256)
def _factors_in_block(
    name: str, warmup: int, total_steps: int, number: int
) -> Float[np.ndarray, " block"]:
    with jax.enable_x64(jax.default_backend() != "tpu"):  # TPUs have no float64.
        steps = number * _BLOCK_STEPS + np.arange(_BLOCK_STEPS, dtype=float)
        return np.asarray(_factor_schedule(name, warmup, total_steps)(steps))


def _factor_schedule(name: str, warmup: int, total_steps: int) -> optax.Schedule:
    phases = [optax.linear_schedule(0.0, 1.0, warmup or 1), _SCHEDULES[name](total_steps - warmup)]
    return optax.join_schedules(phases, [warmup])
