"""What a run costs in memory, arithmetic and disk, from its shapes alone."""

import math

from jaxfourier.inference.batching import default_batch_size
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.grokking.tabled import tabled_products
from jaxfourier.models.weights import EMBEDDING, count_parameters, weight_shapes
from jaxfourier.tasks.packing import BLOCK_ROWS
from jaxfourier.training.parallel.sharding import STACKED, ShardingSpec, head_name
from jaxfourier.training.setup.data_loader import DataLoader
from jaxfourier.training.step.state import abstract_state, count_values
from jaxfourier.training.step.step_config import StepConfig

_FLOAT = 4
_PROJECTORS = 20
# A step's tokens, positions, masks and paths.
INPUT_BYTES_PER_TOKEN = 24


def layer_products(config: TransformerConfig) -> tuple[int, int]:
    """The multiplications of one row in one layer: for its key and value, and for the rest."""
    others = 2 * config.query_width + (2 + config.gated_mlp) * config.mlp_width
    return 2 * config.width * config.key_width, config.width * others


def step_flops(
    step_config: StepConfig, loader: DataLoader, sharding: ShardingSpec, rows: float | None = None
) -> float:
    """Of the weight products of one step, forward and backward, on all its devices.

    `rows` are those of a microbatch, and by default the most that it can need.
    """
    config = step_config.config
    rows = rows or loader.rows(sharding.microbatches)
    prompts = loader.prompts(sharding.microbatches)
    if step_config.form:
        return 6.0 * sharding.microbatches * tabled_products(config, step_config.form, prompts)
    keys_and_values, others = layer_products(config)
    early = (config.layers - 1) * (keys_and_values + others) * rows
    predicting = rows if step_config.loss_on == "sequence" else prompts * loader.queries
    last = keys_and_values * rows + others * predicting
    head = step_config.classes * config.width * predicting
    # Each product is repeated for its input's gradient, and for its weight's unless that is frozen.
    shapes = weight_shapes(config).items()
    sizes = {name: math.prod(shape) for name, shape in shapes if name.endswith(".weight")}
    passes = 3 - sum(sizes.get(name, 0) for name in step_config.frozen) / sum(sizes.values())
    of_head = head * (3 - (head_name(config) in step_config.frozen))
    products = passes * (early + last) + of_head + sharding.recompute * early
    return 2.0 * sharding.microbatches * products


def step_bytes(step_config: StepConfig) -> int:
    """The least memory traffic of one step, if no weight stays in a cache.

    Products read a weight twice. An update reads and writes it and its state, and writes any copy.
    """
    copy = 2 * step_config.precision.is_mixed
    read = 2 * (copy or _FLOAT)
    weights, optimizer = abstract_state(step_config)
    looked_up = () if step_config.config.tied_head else step_config.frozen & {EMBEDDING}
    multiplied = count_values([weights[name] for name in weights if name not in looked_up])
    updated = (2 * _FLOAT + copy) * trained_parameters(step_config)
    return read * multiplied + updated + 2 * _FLOAT * count_values(optimizer)


def trained_parameters(step_config: StepConfig) -> int:
    shapes = weight_shapes(step_config.config)
    return sum(math.prod(shapes[name]) for name in shapes.keys() - step_config.frozen)


def state_bytes(step_config: StepConfig) -> int:
    """The weights and the optimiser's state: the size of a checkpoint before compression."""
    return _FLOAT * count_values(abstract_state(step_config))


def analysis_bytes(config: TransformerConfig, loader: DataLoader) -> int:
    """Of each device, with the whole model, a batch's results and the ablation's matrices."""
    prompts = default_batch_size(config, loader.prompt_length)
    states = prompts * config.layers * config.width * (2 * loader.prompt_length + 4)
    matrices = (2 * config.layers + _PROJECTORS) * config.width**2
    return _FLOAT * (count_parameters(config) + states + prompts * config.vocabulary + matrices)


def device_bytes(step_config: StepConfig, loader: DataLoader, sharding: ShardingSpec) -> int:
    """An estimate of the most that one run takes of one device."""
    config = step_config.config
    state = gradients = gathered = largest = 0
    for name, spec in step_config.arrays(sharding).items():
        size = math.prod(spec.shape)
        own = size if spec.axis is None else size // sharding.data
        state += own + step_config.has_copy(name) * own // 2
        gradients += 0 if step_config.is_frozen(spec) else own
        largest = max(largest, 0 if step_config.is_frozen(spec) else size)
        layers = spec.shape[0] if name.startswith(STACKED) else 1
        gathered += 0 if spec.axis is None else size // layers
    moments = count_values(abstract_state(step_config).optimizer) / trained_parameters(step_config)
    state += round(gradients * moments)
    # An array's weights, their gradients and their state, before and after the update.
    updating = round(2 * largest * (2 + moments)) * step_config.optimizer.needs_whole_weights

    keys = config.heads * (loader.prompt_length + max(BLOCK_ROWS, loader.prompt_length))
    layer = 12 * config.width + (3 + 2 * config.gated_mlp) * config.mlp_width + 2 * keys
    kept = config.width if sharding.recompute else layer
    prompts = loader.prompts(sharding.microbatches)
    classes = step_config.classes * loader.queries
    at_answers = prompts * (3 * classes + 4 * loader.prompt_length * config.width)
    at_answers += prompts * (loader.queries - 1) * layer
    rows = prompts if step_config.form else loader.rows(sharding.microbatches)
    if step_config.loss_on == "sequence":
        at_answers = rows * 3 * step_config.classes
    activations = rows * ((config.layers - 1) * kept + layer) + at_answers
    training = gradients * min(sharding.accumulate, 2) + max(2 * gathered + activations, updating)

    per_prompt = 2 * classes + loader.prompt_length * (4 * config.width + config.mlp_width)
    if step_config.dynamics_numbers:
        per_prompt += 2 * config.layers * (config.width + 3 * step_config.dynamics_numbers)
    evaluation = gathered + loader.evaluation_prompts(sharding.data) * per_prompt
    return _FLOAT * (state + max(training, evaluation))
