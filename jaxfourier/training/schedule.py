"""The learning rate of each step, on the host and in float64."""

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.settings import TrainSettings

_STEPS_AT_ONCE = 1_000_000


def learning_rates(
    settings: TrainSettings, total_steps: int, steps: Int[np.ndarray, " steps"]
) -> Float[np.ndarray, " steps"]:
    """Steps count from 0. The rate rises from 0 in the warm-up, then falls towards 0."""
    warmup = settings.warmup_steps
    elapsed = (steps - warmup) / max(total_steps - warmup, 1)
    falling = {
        "linear": 1 - elapsed,
        "cosine": (1 + np.cos(np.pi * elapsed)) / 2,
        "constant": np.ones_like(elapsed),
    }[settings.schedule]
    return settings.lr * np.where(steps < warmup, steps / max(warmup, 1), falling)


def decay_factor(settings: TrainSettings, total_steps: int, steps_done: int) -> float:
    """What AdamW has multiplied a weight by, if its gradient was always zero."""
    factor = 1.0
    for start in range(0, steps_done, _STEPS_AT_ONCE):
        steps = np.arange(start, min(start + _STEPS_AT_ONCE, steps_done))
        factor *= np.prod(1 - settings.weight_decay * learning_rates(settings, total_steps, steps))
    return float(factor)
