"""The optimisers. To add one, give OPTIMIZERS a line that builds its Optax transformation."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxfourier.config.settings import CUSTOM, TrainSettings
from jaxfourier.errors import InputError, calling_user_code, require_choice
from jaxfourier.training.step.schedule import optax_schedule

ADAMW = "adamw"
# Muon's steps are scaled to this root mean square, which is AdamW's, so one rate serves both.
_MUON_RMS = 0.2
_PROBE_STEPS = 20

Arrays = dict[str, Any]
Tables = dict[str, Arrays]
Factory = Callable[[optax.Schedule], optax.GradientTransformation]


class Hyperparameters(NamedTuple):
    """Of one step. The last four are arrays, so runs that differ in them share a program."""

    betas: tuple[float, ...]
    eps: float | None
    momentum: float | None = None
    learning_rate: Any = 0.0
    weight_decay: Any = 0.0
    step: Any = 0
    is_active: Any = True
    """False for a surplus step, which a run takes only to keep in step with others."""


def fused_adamw(hyper: Hyperparameters) -> optax.GradientTransformation:
    """`optax.adamw` with one division for each weight, and no mask for a surplus step."""

    def init(weights: Arrays) -> Tables:
        return {moment: jax.tree.map(zeros_like, weights) for moment in ("first", "second")}

    def averaged(beta: float, moments: Arrays, gradients: Arrays, order: int) -> Arrays:
        old, new = jnp.where(hyper.is_active, beta, 1.0), jnp.where(hyper.is_active, 1 - beta, 0.0)
        return {name: new * gradients[name] ** order + old * moments[name] for name in moments}

    def update(gradients: Arrays, state: Tables, weights: Arrays) -> tuple[Arrays, Tables]:
        (first_beta, second_beta), count = hyper.betas, hyper.step + 1
        first = averaged(first_beta, state["first"], gradients, 1)
        second = averaged(second_beta, state["second"], gradients, 2)
        rate = jnp.where(hyper.is_active, hyper.learning_rate, 0)
        first_scale, second_scale = 1 / (1 - first_beta**count), (1 - second_beta**count) ** -0.5

        def change(weight: Any, mean: Any, square: Any) -> Any:
            direction = first_scale * mean / (second_scale * jnp.sqrt(square) + hyper.eps)
            return -(rate * (direction + hyper.weight_decay * weight))

        return jax.tree.map(change, weights, first, second), {"first": first, "second": second}

    return optax.GradientTransformation(init, update)


def _sgd(hyper: Hyperparameters) -> optax.GradientTransformation:
    """As in PyTorch, the decay goes through the momentum."""
    decay = optax.add_decayed_weights(hyper.weight_decay)
    return optax.chain(decay, optax.sgd(hyper.learning_rate, hyper.momentum or None))


def _muon(hyper: Hyperparameters) -> optax.GradientTransformation:
    """For the blocks' matrices. Optax gives the other weights to AdamW."""

    def matrices(weights: Arrays) -> Arrays:
        axes = optax.contrib.MuonDimensionNumbers()
        return {name: axes if name.endswith(".weight") else None for name in weights}

    return optax.contrib.muon(
        hyper.learning_rate,
        beta=hyper.momentum,
        eps=hyper.eps,
        weight_decay=hyper.weight_decay,
        adam_b1=hyper.betas[0],
        adam_b2=hyper.betas[1],
        adam_weight_decay=hyper.weight_decay,
        muon_weight_dimension_numbers=matrices,
        consistent_rms=_MUON_RMS,
    )


OPTIMIZERS: dict[str, Callable[[Hyperparameters], optax.GradientTransformation]] = {
    ADAMW: fused_adamw,
    "sgd": _sgd,
    "muon": _muon,
    "lion": lambda hyper: optax.lion(
        hyper.learning_rate, *hyper.betas, weight_decay=hyper.weight_decay
    ),
    "adafactor": lambda hyper: optax.adafactor(
        hyper.learning_rate, weight_decay_rate=hyper.learning_rate * hyper.weight_decay
    ),
}
# These treat each entry alone, so they take arrays as a device holds them. Others get each weight
# whole, whatever the layout.
ELEMENTWISE = (ADAMW, "sgd", "lion")


@dataclass(frozen=True)
class Optimizer:
    """All that stands between a gradient and its update, but for what `hyper` holds as arrays."""

    name: str
    hyper: Hyperparameters
    clip_norm: float = 0.0
    grokfast: tuple[float, float] | None = None
    """Its alpha and its gain."""
    is_orthogonal: bool = False
    custom: optax.GradientTransformation | None = None

    @property
    def needs_whole_weights(self) -> bool:
        return self.is_orthogonal or self.name not in ELEMENTWISE

    @property
    def only_decays_idle_rows(self) -> bool:
        """Whether an embedding row with no gradient is just multiplied by 1 - rate * decay."""
        is_plain_sgd = self.name == "sgd" and not self.hyper.momentum
        return not self.is_orthogonal and (self.name in (ADAMW, "lion", "muon") or is_plain_sgd)

    def transformation(self, hyper: Hyperparameters) -> optax.GradientTransformation:
        return self.custom or OPTIMIZERS[self.name](hyper)


def optimizer_of(train: TrainSettings) -> Optimizer:
    require_choice("train.optimizer", train.optimizer, [*OPTIMIZERS, CUSTOM])
    hyper = Hyperparameters(tuple(train.betas or ()), train.eps, train.momentum)
    grokfast = (train.grokfast.alpha, train.grokfast.gain) if train.grokfast else None
    before = train.clip_norm, grokfast, train.orthogonal_gradients
    return Optimizer(train.optimizer, hyper, *before)


def custom_transformation(
    factory: Factory | None, train: TrainSettings, total_steps: int
) -> optax.GradientTransformation:
    if factory is None:
        raise InputError(
            f'train.optimizer = "{CUSTOM}" stands for your own, and a run folder holds '
            "no code. Give it in Python, also to resume: jaxfourier.sweep(..., optimizer=factory)."
        )
    with calling_user_code("your optimiser's function"):
        made = factory(optax_schedule(train, total_steps)) if callable(factory) else None
    if not isinstance(made, optax.GradientTransformation):
        raise InputError(
            "optimizer must be a function from a learning-rate schedule to an Optax "
            "transformation, such as optax.adam or `lambda rate: optax.sgd(rate, momentum=0.9)`."
        )
    return made


def check_custom(
    optimizer: optax.GradientTransformation, shapes: dict[str, tuple[int, ...]]
) -> None:
    """Trace a step of the user's optimiser, so that it fails here and not in the training loop."""
    weights = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    with calling_user_code("your optimiser's init(weights)"):
        state = jax.eval_shape(optimizer.init, weights)
    with calling_user_code("your optimiser's update(gradients, state, weights)"):
        updates, next_state = jax.eval_shape(optimizer.update, weights, state, weights)
    for what, given, wanted in (("weights", updates, weights), ("state", next_state, state)):
        if _shapes_in(given) != _shapes_in(wanted):
            raise InputError(
                "your optimiser's update(gradients, state, weights) must return updates like the "
                f"weights, and a state like the one from init. Its result differs from the {what} "
                "in structure or shape."
            )


def _shapes_in(tree: Any) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [leaf.shape for leaf in leaves]


def fingerprint(factory: Factory, shapes: dict[str, tuple[int, ...]]) -> float | None:
    """How far some made-up gradients move small weights. It tells one optimiser from another.

    None for one that works only at the real shapes.
    """
    with calling_user_code("your optimiser's function"):
        optimizer = factory(optax.constant_schedule(0.01))

    def wave(shape: tuple[int, ...], step: Any) -> Any:
        small = np.minimum(shape, 4)
        return jnp.cos(np.arange(1, small.prod() + 1) * (step + 1.0)).reshape(small) / (step + 1)

    def take_step(step: Any, before: Any) -> Any:
        weights, state = before
        gradients = {name: wave(shape, step + 1) for name, shape in shapes.items()}
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state

    def distance() -> Any:
        start = {name: wave(shape, 0) for name, shape in shapes.items()}
        end, _ = jax.lax.fori_loop(0, _PROBE_STEPS, take_step, (start, optimizer.init(start)))
        return optax.tree.norm(optax.tree.sub(end, start))

    with jax.default_matmul_precision("highest"), suppress(Exception):
        return float(jnp.nan_to_num(jax.jit(distance)()))
    return None


def zeros_like(weight: Any) -> Any:
    """On the host, views of one zero: the moments take no memory before they reach a device."""
    module = np if isinstance(weight, np.ndarray) else jnp
    return module.broadcast_to(module.zeros((), weight.dtype), weight.shape)
