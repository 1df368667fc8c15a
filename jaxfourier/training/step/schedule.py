"""The learning rate of each step. It is an argument of the step, so all schedules share one."""

from collections.abc import Callable
from functools import lru_cache, partial

import jax
import numpy as np
import optax
from jaxtyping import Float

from jaxfourier.config.settings import TrainSettings

# Each from the number of steps after the warm-up.
_SCHEDULES: dict[str, Callable[[int], optax.Schedule]] = {
    "linear": partial(optax.linear_schedule, 1.0, 0.0),
    "cosine": partial(optax.cosine_decay_schedule, 1.0),
    "constant": lambda _: optax.constant_schedule(1.0),
}
# Optax computes on a device, behind the steps that are queued there. So that is done seldom.
_BLOCK = 2**16


def learning_rates(
    settings: TrainSettings, total_steps: int, first: int, count: int
) -> Float[np.ndarray, " count"]:
    """Steps count from 0. The rate rises from 0 in the warm-up, then falls towards 0."""
    block = partial(_block, settings.schedule, settings.warmup_steps, total_steps)
    parts = [
        block(number)[max(0, first - number * _BLOCK) : first + count - number * _BLOCK]
        for number in range(first // _BLOCK, (first + count) // _BLOCK + 1)
    ]
    return settings.lr * np.concatenate(parts, dtype=float)


def optax_schedule(settings: TrainSettings, total_steps: int) -> optax.Schedule:
    """The same rates, for an optimiser that counts the steps itself."""
    factor = _factor(settings.schedule, settings.warmup_steps, total_steps)
    return lambda step: settings.lr * factor(step)


def decay_factor(settings: TrainSettings, total_steps: int, steps_done: int) -> float:
    """What decay has multiplied a weight by, if its gradient was always zero."""
    factor = 1.0
    for first in range(0, steps_done, _BLOCK):
        rates = learning_rates(settings, total_steps, first, min(_BLOCK, steps_done - first))
        factor *= np.prod(1 - (settings.weight_decay or 0) * rates)
    return float(factor)


@lru_cache(maxsize=256)
def _block(name: str, warmup: int, total_steps: int, number: int) -> Float[np.ndarray, " block"]:
    with jax.enable_x64(jax.default_backend() != "tpu"):  # TPUs have no float64.
        steps = number * _BLOCK + np.arange(_BLOCK, dtype=float)
        return np.asarray(_factor(name, warmup, total_steps)(steps))


def _factor(name: str, warmup: int, total_steps: int) -> optax.Schedule:
    parts = [optax.linear_schedule(0.0, 1.0, warmup or 1), _SCHEDULES[name](total_steps - warmup)]
    return optax.join_schedules(parts, [warmup])
