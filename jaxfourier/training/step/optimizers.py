"""Defines the optimisers. To add one, give OPTIMIZERS an entry that builds its transformation."""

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
    """The hyperparameters of one step.

    The last four are arrays, so runs that differ only in them share a compiled program.
    """

    betas: tuple[float, ...]
    eps: float | None
    momentum: float | None = None
    learning_rate: Any = 0.0
    weight_decay: Any = 0.0
    step: Any = 0
    is_active: Any = True
    """False for an extra step, which a run takes only to stay in lockstep with other runs."""


def fused_adamw(hyper: Hyperparameters) -> optax.GradientTransformation:
    """Return the equivalent of `optax.adamw`, with only one division for each weight.

    An inactive step changes nothing, so its results need no mask.
    """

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
    """Return SGD in which weight decay passes through the momentum, as in PyTorch."""
    decay = optax.add_decayed_weights(hyper.weight_decay)
    return optax.chain(decay, optax.sgd(hyper.learning_rate, hyper.momentum or None))


def _muon(hyper: Hyperparameters) -> optax.GradientTransformation:
    """Return Muon for the matrices of the blocks. Optax trains the other weights with AdamW."""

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
# These update each entry independently, so they can take arrays as a device holds them. The other
# optimisers get each weight whole, whatever the layout.
ELEMENTWISE = (ADAMW, "sgd", "lion")


@dataclass(frozen=True)
class Optimizer:
    """The settings that turn gradients into updates, apart from the per-step arrays in `hyper`."""

    name: str
    hyper: Hyperparameters
    clip_norm: float = 0.0
    grokfast: tuple[float, float] | None = None
    """The alpha and the gain of Grokfast, or None if it is off."""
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
    return Optimizer(
        name=train.optimizer,
        hyper=hyper,
        clip_norm=train.clip_norm,
        grokfast=grokfast,
        is_orthogonal=train.orthogonal_gradients,
    )


def custom_transformation(
    factory: Factory | None, train: TrainSettings, total_steps: int
) -> optax.GradientTransformation:
    if factory is None:
        raise InputError(
            f'train.optimizer = "{CUSTOM}" stands for your own, and a run folder holds '
            "no code. Give it in Python, also to resume: jaxfourier.sweep(..., optimizer=factory)."
        )
    with calling_user_code("your optimiser's function"):
        transformation = factory(optax_schedule(train, total_steps)) if callable(factory) else None
    if not isinstance(transformation, optax.GradientTransformation):
        raise InputError(
            "optimizer must be a function from a learning-rate schedule to an Optax "
            "transformation, such as optax.adam or `lambda rate: optax.sgd(rate, momentum=0.9)`."
        )
    return transformation


def check_custom(
    optimizer: optax.GradientTransformation, shapes: dict[str, tuple[int, ...]]
) -> None:
    """Trace a step of the user's optimiser, so that it fails here and not in the training loop."""
    weights = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    with calling_user_code("your optimiser's init(weights)"):
        state = jax.eval_shape(optimizer.init, weights)
    with calling_user_code("your optimiser's update(gradients, state, weights)"):
        updates, next_state = jax.eval_shape(optimizer.update, weights, state, weights)
    for kind, actual, expected in (("weights", updates, weights), ("state", next_state, state)):
        if _shapes_in(actual) != _shapes_in(expected):
            raise InputError(
                "your optimiser's update(gradients, state, weights) must return updates like the "
                f"weights, and a state like the one from init. Its result differs from the {kind} "
                "in structure or shape."
            )


def _shapes_in(tree: Any) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [leaf.shape for leaf in leaves]


def fingerprint(factory: Factory, shapes: dict[str, tuple[int, ...]]) -> float | None:
    """Return a number that distinguishes one of the user's optimisers from another.

    It is the distance by which some made-up gradients move small weights. The result is None for an
    optimiser that works only with weights of the real shapes.
    """
    with calling_user_code("your optimiser's function"):
        optimizer = factory(optax.constant_schedule(0.01))

    def cosine_pattern(shape: tuple[int, ...], step: Any) -> Any:
        small_shape = np.minimum(shape, 4)
        return jnp.cos(np.arange(1, small_shape.prod() + 1) * (step + 1.0)).reshape(small_shape) / (
            step + 1
        )

    def take_step(step: Any, carry: Any) -> Any:
        weights, state = carry
        gradients = {name: cosine_pattern(shape, step + 1) for name, shape in shapes.items()}
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state

    def distance() -> Any:
        start = {name: cosine_pattern(shape, 0) for name, shape in shapes.items()}
        end, _ = jax.lax.fori_loop(0, _PROBE_STEPS, take_step, (start, optimizer.init(start)))
        return optax.tree.norm(optax.tree.sub(end, start))

    with jax.default_matmul_precision("highest"), suppress(Exception):
        return float(jnp.nan_to_num(jax.jit(distance)()))
    return None


def zeros_like(weight: Any) -> Any:
    """Return zeros with the shape and dtype of a weight.

    On the host they are a view of a single zero, so the optimiser's moments take no memory until
    they reach a device.
    """
    module = np if isinstance(weight, np.ndarray) else jnp
    return module.broadcast_to(module.zeros((), weight.dtype), weight.shape)
