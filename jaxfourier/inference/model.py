"""A loaded model, as the analyses see it. Users hold it inside a `Subject`."""

import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding
from jaxtyping import Float, Int

from jaxfourier.config.settings import Head, TaskSettings
from jaxfourier.devices import placed, shard_map, to_host
from jaxfourier.errors import Unanalysable, require_choice
from jaxfourier.fourier.basis import Basis, basis_over
from jaxfourier.memory import require_room_for_model
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.weights import (
    EMBEDDING,
    Weights,
    bind,
    count_parameters,
    outer_weights,
)
from jaxfourier.tasks.answer_formats import AnswerFormat, format_of_task
from jaxfourier.tasks.encodings.base import NumberEncoding, TokenTable
from jaxfourier.tasks.tokenizer import Prompts, Tokenizer

Unembedding = Literal["raw", "folded"]

PROMPT_AXIS = "prompts"
STATIC, SPLIT, WHOLE = None, PartitionSpec(PROMPT_AXIS), PartitionSpec()
# CPU devices share one memory. A model too large to copy for each uses the cores as threads.
_CPU_COPIES_BYTES = 256 * 2**20
_UNAPPLIED_SETTINGS = {"repetition_penalty": 1, "num_beams": 1} | dict.fromkeys(
    (
        *("no_repeat_ngram_size", "min_length", "min_new_tokens", "stop_strings"),
        *("bad_words_ids", "begin_suppress_tokens", "sequence_bias"),
        *("forced_bos_token_id", "forced_eos_token_id"),
    ),
    0,
)
"""The generation settings that change greedy decoding, each with the value that turns it off."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Training:
    """What a model was trained on. The fields about a run are None for a user's own model."""

    task: TaskSettings
    head: Head
    arm: str | None = None
    seed: int | None = None
    step: int | None = None
    status: str | None = None
    data_hash: str | None = None
    weights_digest: str | None = None
    is_final: bool = True
    """Whether training finished at this step."""
    stopped_early: bool = False
    """Whether that was before its planned last step."""


def per_device(*kinds: PartitionSpec | None, donate: Sequence[int] = ()) -> Callable[..., Any]:
    """Return a decorator that compiles a function to run on each device's share of the prompts.

    There is one kind for each argument: STATIC, SPLIT among the devices, or WHOLE on every device.
    The STATIC arguments come first. The compiled function takes the model's mesh as an additional
    first argument.
    """
    static_count = kinds.count(STATIC)

    def compiled(function: Callable[..., Any]) -> Any:
        def over_mesh(mesh: Mesh, *arguments: Any) -> Any:
            on_device = partial(function, *arguments[:static_count])
            return shard_map(on_device, mesh, kinds[static_count:], SPLIT)(
                *arguments[static_count:]
            )

        over_mesh.__name__ = function.__name__
        return jax.jit(over_mesh, static_argnums=range(static_count + 1), donate_argnums=donate)

    return compiled


class Model:
    """A model's config, tokenizer and weights, with a copy of the weights on each device."""

    def __init__(
        self,
        name: str,
        config: TransformerConfig,
        weights: Weights | Iterable[tuple[str, np.ndarray]],
        read_tokenizer: Callable[[], Tokenizer],
        *,
        training: Training | None = None,
        hosts: Sequence[Sequence[Any]] | None = None,
        modulus: int | None = None,
        start: str = "prompted",
        hub_commit: str | None = None,
        ancestors: Sequence[Any] = (),
        dropout: float = 0.0,
        dtype: str = "float32",
    ) -> None:
        """Put the weights on the devices.

        Each device of the `hosts`, by default those of this host, takes a share of the prompts.
        Weights that come from an iterator reach the devices one by one, so the host never holds
        them all. `start` is a run's `Arm.start`, and "other" for a run that was exported. `dtype`
        is the type of the weights, which must fit on one device.
        """
        self.name = name
        self.modulus = modulus
        self.start = start
        self.hub_commit = hub_commit
        self.ancestors = ancestors
        self.config = config
        self.dropout = dropout
        hosts = hosts or [jax.local_devices()]
        devices = [device for host in hosts for device in host]
        require_room_for_model(name, count_parameters(config), dtype, jax.local_devices()[0])
        bytes_of_copies = len(devices) * 4 * count_parameters(config)
        if devices[0].platform == "cpu" and bytes_of_copies > _CPU_COPIES_BYTES:
            devices = [host[0] for host in hosts]
        self.mesh = Mesh(np.array(devices), (PROMPT_AXIS,), axis_types=(AxisType.Auto,))
        self.weights: dict[str, jax.Array] = {
            key: self.replicate(weight).block_until_ready()
            for key, weight in (weights.items() if isinstance(weights, dict) else weights)
        }
        self.training = training
        self.place = 0
        self.classes: tuple[str, ...] | None = None
        """The user's ordered classes, if they take the place of the numbers."""
        self._class_tokens: np.ndarray | None = None
        self._has_warned = False
        self._read_tokenizer = read_tokenizer

    def require_number_line(self) -> "Model":
        """Return this model, or raise `Unanalysable` if it computes modulo a number.

        The periods and bands of most analyses assume whole numbers that do not wrap round.
        """
        if self.modulus:
            raise Unanalysable(
                f"{self.name} computes modulo {self.modulus}, so this analysis does not apply. "
                "Use `jaxfourier circuit`."
            )
        return self

    def warn_unless_finished(self) -> None:
        if (run := self.training) and run.status not in (None, "finished") and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The status of %s is %r. This is its step %d.", self.name, run.status, run.step
            )

    def note_unapplied_settings(self) -> None:
        """Warn of settings in generation_config.json that are ignored here.

        These are the settings that would change greedy decoding in transformers.
        """
        settings = self.tokenizer.source.generation if self.tokenizer.source else {}
        keys = [
            key for key, off in _UNAPPLIED_SETTINGS.items() if (settings.get(key) or off) != off
        ]
        if keys and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Replies are the likeliest tokens, without the %s that %s sets for generation.",
                " and ".join(keys),
                self.name,
            )

    def replicate(self, tree: Any) -> Any:
        """Put a copy of each array on every device."""
        return placed(tree, self.mesh, WHOLE)

    def shard_batch(self, tree: Any) -> Any:
        """Divide the first axis of each array among the devices."""
        return placed(tree, self.mesh, SPLIT)

    def batch_of_zeros(self, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        """Return zeros that are divided like a batch. They are made on the devices."""
        return jnp.zeros(shape, dtype, device=NamedSharding(self.mesh, SPLIT))

    def gather(self, array: Any) -> Any:
        """Bring an array that is divided among the devices to the first. This is differentiable."""
        if not array.ndim or self.mesh.size == 1:
            return array
        if self.mesh.is_multi_process:
            return jax.device_put(to_host(array), self._first_device)
        return jax.device_put(array, self._first_device, src=NamedSharding(self.mesh, SPLIT))

    def scatter(self, array: Any) -> Any:
        """Divide an array among the devices. This is the inverse of `gather`."""
        if self.mesh.size == 1:
            return array
        if self.mesh.is_multi_process:
            return self.shard_batch(np.asarray(array))
        return jax.device_put(array, NamedSharding(self.mesh, SPLIT), src=self._first_device)

    @property
    def _first_device(self) -> SingleDeviceSharding:
        return SingleDeviceSharding(self.mesh.local_devices[0])

    @cached_property
    def weights_on_one_device(self) -> dict[str, jax.Array]:
        """Return one device's weights, for work that all devices would otherwise repeat."""
        return {name: weight.addressable_data(0) for name, weight in self.weights.items()}

    @cached_property
    def tokenizer(self) -> NumberEncoding:
        tokenizer = self._read_tokenizer()
        return tokenizer if isinstance(tokenizer, NumberEncoding) else NumberEncoding(tokenizer)

    def index_prompts(self, prompts: Prompts) -> tuple[Prompts, TokenTable | None]:
        """Call the number encoding's `index_prompts` if the model takes features.

        Other models run on the token ids as they are, so their tokenizer need not be read.
        """
        if not self.config.takes_features:
            return prompts, None
        return self.tokenizer.index_prompts(prompts)

    @property
    def last_token_id(self) -> int:
        vocabulary = self.config.vocabulary
        return self.tokenizer.last_id(vocabulary) if self.config.takes_features else vocabulary - 1

    def at_place(self, place: int) -> "Model":
        """Return the model as it is read at one place of an answer of several digits."""
        if not place:
            return self
        self.tokenizer.number_classes(place)  # Refuses a place that the output layer lacks.
        view = copy.copy(self)
        view.place = place
        return view

    def answering(self, answer_format: AnswerFormat) -> "Model":
        """Return the model with this format's tokens in the place of the numbers."""
        if answer_format.is_plain_number:
            return self
        view = copy.copy(self)
        view.classes = answer_format.labels
        view._class_tokens = answer_format.tokens
        return view

    @cached_property
    def answer_format(self) -> AnswerFormat | None:
        """How the model was trained to write its answers, if it was trained on a task here."""
        return format_of_task(self.training.task, self.tokenizer) if self.training else None

    def basis(self, name: str = "default") -> Basis:
        """Return the Fourier basis over `number_classes`."""
        return basis_over(len(self.number_classes), self.classes, name)

    def with_weights(self, name: str, weights: Iterable[tuple[str, np.ndarray]]) -> "Model":
        """Return a model that has other weights, and is otherwise read like this one."""
        other = copy.copy(self)
        vars(other).pop("weights_on_one_device", None)
        other.name = name
        other.weights = {key: self.replicate(weight) for key, weight in weights}
        return other

    def for_length(self, length: int) -> "Model":
        """Return the model as it runs on sequences of this many tokens."""
        view = copy.copy(self)
        view.config = self.config.for_length(length)
        return view

    @property
    def number_classes(self) -> Int[np.ndarray, " numbers"]:
        """Return the row in the output layer of each number, or of what takes their place."""
        if self._class_tokens is not None:
            return self._class_tokens
        return self.tokenizer.number_classes(self.place)

    def number_embedding(self, *, spaced: bool = False) -> Float[np.ndarray, "numbers width"]:
        ids = self.tokenizer.spaced_number_ids if spaced else self.tokenizer.embedded_number_ids
        return self.token_embedding(ids)

    def token_embedding(self, ids: Int[np.ndarray, " tokens"]) -> Float[np.ndarray, "tokens width"]:
        [indices], table = self.index_prompts(ids[None])
        if table is None:
            return _rows(self.weights_on_one_device[EMBEDDING], ids)
        features = table.features[indices]
        rows = _rows(self.weights_on_one_device[EMBEDDING], table.rows[indices])
        return rows + np.pad(features, ((0, 0), (0, rows.shape[1] - features.shape[1])))

    def unembedding(self, form: str) -> Float[np.ndarray, "numbers width"]:
        """Return W_U in float64. "folded" includes the final norm's centring and gain."""
        require_choice("unembedding", form, get_args(Unembedding))
        transformer = bind(self.config.without_depth, outer_weights(self.weights_on_one_device))
        matrix = _rows(transformer.head_rows, self.number_classes).astype(np.float64)
        if form == "folded" and self.config.norm != "none":
            gain = np.asarray(self.weights["final_norm.gain"]).astype(np.float64)
            matrix *= gain + self.config.gain_offset
            if self.config.norm == "layer":
                matrix -= matrix.mean(axis=1, keepdims=True)
        return matrix


def _rows(matrix: Any, ids: Int[np.ndarray, " rows"]) -> Float[np.ndarray, "rows width"]:
    rows = np.asarray(matrix)[ids]
    return rows if rows.itemsize >= 4 else rows.astype(np.float32)
