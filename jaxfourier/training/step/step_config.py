"""Defines `StepConfig`, the static settings for which a training step is compiled."""

from dataclasses import dataclass

from jaxfourier.config.settings import Loss, LossOn
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.precision import Precision
from jaxfourier.models.weights import weight_shapes
from jaxfourier.tasks.modular import Form
from jaxfourier.training.parallel.sharding import ArraySpec, ShardingSpec, array_specs, head_name
from jaxfourier.training.step.custom_loss import CustomLoss
from jaxfourier.training.step.optimizers import Optimizer


@dataclass(frozen=True)
class StepConfig:
    """The static settings of a step. Runs with equal ones and the same task can train together."""

    config: TransformerConfig
    classes: int
    """The number of leading rows of the output layer that the softmax runs over."""
    read_rows: int
    """The number of leading rows of the embedding that prompts can read."""
    dynamics_numbers: int
    """The size of the number space whose dynamics are recorded, or 0."""
    frozen: frozenset[str]
    """The names of the weights that do not train."""
    optimizer: Optimizer
    loss: Loss | CustomLoss
    loss_on: LossOn
    dropout: float
    precision: Precision
    form: Form | None
    """The form of the prompts if the logits are computed by `tabled_logits`, and otherwise None."""

    @property
    def trained_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = weight_shapes(self.config)
        return {name: shape for name, shape in shapes.items() if name not in self.frozen}

    def arrays(self, sharding: ShardingSpec) -> dict[str, ArraySpec]:
        return array_specs(self.config, sharding, self.precision.is_mixed, self.frozen)

    def is_frozen(self, array: ArraySpec) -> bool:
        """Return whether an array is frozen.

        Either all the weights in it are frozen, or none is.
        """
        return array.places[0].name in self.frozen

    def has_copy(self, name: str) -> bool:
        """Return whether matrix multiplications read a bfloat16 copy of this array."""
        is_matrix = name.endswith(".weight") or name == head_name(self.config)
        return is_matrix and self.precision.is_mixed
