"""Estimates the memory, arithmetic and disk space that a run needs, from its shapes alone."""

import math

from jaxfourier.inference.batching import default_batch_size
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.grokking.tabled import tabled_multiplications
from jaxfourier.models.weights import EMBEDDING, count_parameters, weight_shapes
from jaxfourier.tasks.packing import BLOCK_ROWS
from jaxfourier.training.parallel.sharding import STACKED, ShardingSpec, head_name
from jaxfourier.training.setup.data_loader import DataLoader
from jaxfourier.training.step.state import abstract_state, count_values
from jaxfourier.training.step.step_config import StepConfig

_FLOAT_BYTES = 4
_PROJECTORS = 20
# This covers a step's tokens, positions, masks and paths.
INPUT_BYTES_PER_TOKEN = 24


def layer_products(config: TransformerConfig) -> tuple[int, int]:
    """Return the multiplications for one row in one layer: for key and value, and for the rest."""
    others = 2 * config.query_width + (2 + config.gated_mlp) * config.mlp_width
    return 2 * config.width * config.key_width, config.width * others


def step_flops(
    step_config: StepConfig, loader: DataLoader, sharding: ShardingSpec, rows: float | None = None
) -> float:
    """Return the FLOPs of one step's multiplications by weight matrices, on all its devices.

    This counts the forward and the backward pass. `rows` is the number of rows of a microbatch. By
    default, it is the most that a microbatch can need.
    """
    config = step_config.config
    rows = rows or loader.rows(sharding.microbatches)
    prompts = loader.prompts(sharding.microbatches)
    if step_config.form:
        return (
            6.0 * sharding.microbatches * tabled_multiplications(config, step_config.form, prompts)
        )
    keys_and_values, others = layer_products(config)
    early_layers = (config.layers - 1) * (keys_and_values + others) * rows
    predicting_rows = rows if step_config.loss_on == "sequence" else prompts * loader.queries
    last_layer = keys_and_values * rows + others * predicting_rows
    output_layer = step_config.classes * config.width * predicting_rows
    # Each matrix multiplication is repeated for the gradient of its input, and again for the
    # gradient of its weight unless that is frozen.
    shapes = weight_shapes(config).items()
    sizes = {name: math.prod(shape) for name, shape in shapes if name.endswith(".weight")}
    passes = 3 - sum(sizes.get(name, 0) for name in step_config.frozen) / sum(sizes.values())
    output_layer_total = output_layer * (3 - (head_name(config) in step_config.frozen))
    multiplications = (
        passes * (early_layers + last_layer)
        + output_layer_total
        + sharding.recompute * early_layers
    )
    return 2.0 * sharding.microbatches * multiplications


def step_bytes(step_config: StepConfig) -> int:
    """Return the least memory traffic of one step, in bytes, if no weight stays in a cache.

    Matrix multiplications read each weight twice. The update reads and writes the weight and its
    optimiser state, and writes any bfloat16 copy.
    """
    copy_bytes = 2 * step_config.precision.is_mixed
    read_bytes = 2 * (copy_bytes or _FLOAT_BYTES)
    weights, optimizer = abstract_state(step_config)
    looked_up = () if step_config.config.tied_head else step_config.frozen & {EMBEDDING}
    multiplied = count_values([weights[name] for name in weights if name not in looked_up])
    updated = (2 * _FLOAT_BYTES + copy_bytes) * trained_parameters(step_config)
    return read_bytes * multiplied + updated + 2 * _FLOAT_BYTES * count_values(optimizer)


def trained_parameters(step_config: StepConfig) -> int:
    shapes = weight_shapes(step_config.config)
    return sum(math.prod(shapes[name]) for name in shapes.keys() - step_config.frozen)


def state_bytes(step_config: StepConfig) -> int:
    """Return the bytes of the weights and the optimiser's state: an uncompressed checkpoint."""
    return _FLOAT_BYTES * count_values(abstract_state(step_config))


def analysis_bytes(config: TransformerConfig, loader: DataLoader) -> int:
    """Return the bytes that the analyses need on each device.

    This covers the whole model, the results of one batch and the matrices of an ablation.
    """
    prompts = default_batch_size(config, loader.prompt_length)
    states = prompts * config.layers * config.width * (2 * loader.prompt_length + 4)
    matrices = (2 * config.layers + _PROJECTORS) * config.width**2
    return _FLOAT_BYTES * (
        count_parameters(config) + states + prompts * config.vocabulary + matrices
    )


def device_bytes(step_config: StepConfig, loader: DataLoader, sharding: ShardingSpec) -> int:
    """Estimate the peak memory, in bytes, that one run takes on one device."""
    config = step_config.config
    state = gradients = gathered = largest = 0
    for name, spec in step_config.arrays(sharding).items():
        size = math.prod(spec.shape)
        shard_size = size if spec.axis is None else size // sharding.data
        state += shard_size + step_config.has_copy(name) * shard_size // 2
        gradients += 0 if step_config.is_frozen(spec) else shard_size
        largest = max(largest, 0 if step_config.is_frozen(spec) else size)
        layers = spec.shape[0] if name.startswith(STACKED) else 1
        gathered += 0 if spec.axis is None else size // layers
    moments = count_values(abstract_state(step_config).optimizer) / trained_parameters(step_config)
    state += round(gradients * moments)
    # An array's weights, their gradients and their state, before and after the update.
    updating = round(2 * largest * (2 + moments)) * step_config.optimizer.needs_whole_weights

    keys = config.heads * (loader.prompt_length + max(BLOCK_ROWS, loader.prompt_length))
    layer = 12 * config.width + (3 + 2 * config.gated_mlp) * config.mlp_width + 2 * keys
    saved_per_layer = config.width if sharding.recompute else layer
    prompts = loader.prompts(sharding.microbatches)
    classes = step_config.classes * loader.queries
    at_answers = prompts * (3 * classes + 4 * loader.prompt_length * config.width)
    at_answers += prompts * (loader.queries - 1) * layer
    rows = prompts if step_config.form else loader.rows(sharding.microbatches)
    if step_config.loss_on == "sequence":
        at_answers = rows * 3 * step_config.classes
    activations = rows * ((config.layers - 1) * saved_per_layer + layer) + at_answers
    training = gradients * min(sharding.accumulate, 2) + max(2 * gathered + activations, updating)

    per_prompt = 2 * classes + loader.prompt_length * (4 * config.width + config.mlp_width)
    if step_config.dynamics_numbers:
        per_prompt += 2 * config.layers * (config.width + 3 * step_config.dynamics_numbers)
    evaluation = gathered + loader.evaluation_prompts(sharding.data) * per_prompt
    return _FLOAT_BYTES * (state + max(training, evaluation))
