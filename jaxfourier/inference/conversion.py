"""The conversion between a user's `Transformer` and the `Model` that the analyses take."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxfourier.config.settings import Head, TaskSettings
from jaxfourier.config.study import parse_study
from jaxfourier.devices import prepare_jax
from jaxfourier.errors import InputError, require_choice
from jaxfourier.inference.model import Model, Training
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.hf.pretrained import Pretrained
from jaxfourier.models.hf.resolving import TOKEN_IDS
from jaxfourier.models.transformer import Transformer
from jaxfourier.models.weights import Weights, bind, weight_shapes
from jaxfourier.tasks.encodings.base import NumberEncoding
from jaxfourier.tasks.encodings.table import encoding_for
from jaxfourier.tasks.tokenizer import Tokenizer

_PROBE_TOKENS = 4


def to_transformer(model: Model) -> Transformer:
    """Return a module in evaluation mode, with a copy of the model's weights."""
    # Copy through the host, so that the arrays are tied to no device and the user can shard them.
    weights = {name: jnp.asarray(np.array(w)) for name, w in model.weights_on_one_device.items()}
    transformer = bind(model.config, weights)
    transformer.set_dropout(model.dropout, rngs=nnx.Rngs(0))
    transformer.eval()
    return transformer


def from_transformer(transformer: Any, tokenizer: Any, task: Any, head: Any, name: Any) -> Model:
    """Check the arguments of `Subject.from_model`, and copy the weights."""
    if not isinstance(transformer, Transformer):
        raise InputError(f"model must be a jaxfourier.Transformer; got {transformer!r:.80}.")
    require_choice("head", head, get_args(Head))
    prepare_jax()
    config = transformer.config
    settings = _task_settings(task)
    weights = _checked_weights(transformer)
    _require_same_computation(transformer, weights)
    encoding = _checked_encoding(config, tokenizer, settings)
    if source := encoding.source:  # Its dropout and its rules for generation were another model's.
        encoding.source = replace(
            source,
            config={key: source.config.get(key) for key in ("model_type", *TOKEN_IDS)},
            generation={
                key: source.generation[key] for key in TOKEN_IDS if key in source.generation
            },
        )
    return Model(
        str(name),
        config,
        weights,
        lambda: encoding,
        training=Training(task=settings, head=head) if settings else None,
        modulus=settings.modulus if settings else encoding.modulus,
        start="other",
        dropout=transformer.dropout,
    )


def _task_settings(task: Any) -> TaskSettings | None:
    if task is None or isinstance(task, TaskSettings):
        return task
    if not isinstance(task, Mapping):
        raise InputError(
            f"task must be a dataset's task, or a table of task keys; got {task!r:.80}."
        )
    base = {"model": {"base": "grokking"}} if task.get("modulus") else {}
    [arm] = parse_study({"task": task} | base).arms.values()
    return arm.task


def _checked_weights(transformer: Transformer) -> Weights:
    weights = transformer.weights
    shapes = weight_shapes(transformer.config)
    if not transformer.config.layers:
        raise InputError("model has no layers, so there is nothing to analyse.")
    if different := sorted(weights.keys() ^ shapes.keys()):
        raise InputError(
            f"model has other parameters than its config describes: {', '.join(different)[:400]}. "
            "The analyses run the architecture of the config."
        )
    for name, shape in shapes.items():
        if isinstance(weights[name], jax.core.Tracer):
            raise InputError("from_model needs the values of the weights. Call it outside jit.")
        if (actual_shape := weights[name].shape) != shape:
            advice = ""
            if actual_shape[1:] == shape:
                advice = " For one of several seeds, give jax.tree.map(lambda x: x[seed], models)."
            raise InputError(f"{name} of model has shape {actual_shape}, not {shape}.{advice}")
    return {name: np.array(weight) for name, weight in weights.items()}


def _require_same_computation(transformer: Transformer, weights: Weights) -> None:
    """Refuse a subclass that computes other logits than a plain `Transformer`.

    The analyses run the library's own classes, so they would silently ignore an overridden method.
    """
    config = transformer.config
    plain = bind(config, weights)
    classes = [
        [type(module) for _, module in nnx.iter_modules(root)] for root in (transformer, plain)
    ]
    if classes[0] == classes[1]:
        return
    changed = nnx.clone(transformer)
    changed.eval()
    ids = np.arange(min(_PROBE_TOKENS, config.context))[None] % config.vocabulary
    options = {"features": np.ones((*ids.shape, 1))} if config.takes_features else {}
    if not np.allclose(changed(ids, **options), plain(ids, **options), rtol=1e-4, atol=1e-4):
        raise InputError(
            "model computes other logits than a plain Transformer with its config and weights. The "
            "analyses run the plain one, so they would not describe your model."
        )


def _checked_encoding(
    config: TransformerConfig, tokenizer: Any, task: TaskSettings | None
) -> NumberEncoding:
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = Pretrained(os.fspath(tokenizer)).tokenizer
    if not isinstance(tokenizer, Tokenizer):
        raise InputError(
            "tokenizer must be that of a dataset or a Subject, or the name or folder of a Hugging "
            f"Face model; got {tokenizer!r:.80}."
        )
    if task is None and isinstance(tokenizer, NumberEncoding) and not tokenizer.is_standard:
        raise InputError("This tokenizer writes numbers in a task's own way, so give task= too.")
    encoding = encoding_for(task, tokenizer) if task else NumberEncoding(tokenizer.plain)
    if encoding.size > config.vocabulary:
        raise InputError(
            f"tokenizer has {encoding.size:,} tokens, and the model's vocabulary has only "
            f"{config.vocabulary:,}."
        )
    if task and task.modulus != encoding.modulus:
        raise InputError("task and tokenizer do not have the same modulus.")
    needed = encoding.config_changes(config.width)
    if config.takes_features and not needed:
        raise InputError("The model's embedding takes features, so give the task that makes them.")
    for field, value in needed.items():
        if getattr(config, field) != value:
            raise InputError(f"The task needs a model with {field} = {value} in its config.")
    return encoding
