"""What a compiled step is specialised to."""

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
    """All that shapes a step's result. Runs with one of these and one task train together."""

    config: TransformerConfig
    classes: int
    """The softmax runs over this many leading rows of the head."""
    read_rows: int
    """Prompts hold only this many leading rows of the embedding."""
    dynamics_numbers: int
    """The size of the number space whose dynamics are recorded, or 0."""
    frozen: frozenset[str]
    """The weights that do not train."""
    optimizer: Optimizer
    loss: Loss | CustomLoss
    loss_on: LossOn
    dropout: float
    precision: Precision
    form: Form | None
    """Of the prompts, if the logits come from tables over the tokens."""

    @property
    def trained_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = weight_shapes(self.config)
        return {name: shape for name, shape in shapes.items() if name not in self.frozen}

    def arrays(self, sharding: ShardingSpec) -> dict[str, ArraySpec]:
        return array_specs(self.config, sharding, self.precision.is_mixed, self.frozen)

    def is_frozen(self, array: ArraySpec) -> bool:
        """An array's weights are all frozen, or none is."""
        return array.places[0].name in self.frozen

    def has_copy(self, name: str) -> bool:
        """Whether products read a bfloat16 copy of this array."""
        is_matrix = name.endswith(".weight") or name == head_name(self.config)
        return is_matrix and self.precision.is_mixed
