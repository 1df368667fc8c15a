"""A loaded model, as the analyses see it. Users hold it inside a `Subject`."""

import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, get_args

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec
from jaxtyping import Float, Int

from jaxfourier.config.settings import Head, TaskSettings
from jaxfourier.devices import placed, shard_map, to_host
from jaxfourier.errors import Unanalysable, require_choice, require_count
from jaxfourier.memory import require_room_for_model
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.embedding.initial import fourier_head
from jaxfourier.models.weights import EMBEDDING, HEAD, Weights, count_parameters
from jaxfourier.runs.lineage.leaks import Ancestor
from jaxfourier.tasks.encodings.table import FourierTokenizer
from jaxfourier.tasks.tokenizer import Tokenizer

Unembedding = Literal["raw", "folded"]

PROMPT_AXIS = "prompts"
STATIC, SPLIT, WHOLE = None, PartitionSpec(PROMPT_AXIS), PartitionSpec()
# CPU devices share one memory. A model too large to copy for each uses the cores as threads.
_CPU_COPIES_BYTES = 256 * 2**20
_STEERING_KEYS = {"repetition_penalty": 1, "num_beams": 1} | dict.fromkeys(
    (
        *("no_repeat_ngram_size", "min_length", "min_new_tokens", "stop_strings"),
        *("bad_words_ids", "begin_suppress_tokens", "sequence_bias"),
        *("forced_bos_token_id", "forced_eos_token_id"),
    ),
    0,
)
"""With the value at which each does nothing."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Training:
    """The run and the step that a model's weights come from."""

    arm: str
    seed: int
    step: int
    status: str
    task: TaskSettings
    head: Head
    data_hash: str
    is_final: bool
    """Whether the run finished at this step."""
    stopped_early: bool
    """Whether that was ahead of its last."""
    dropout: float = 0.0
    weights_digest: str | None = None


def per_device(*kinds: PartitionSpec | None, donate: Sequence[int] = ()) -> Callable[..., Any]:
    """Compiles a function of one device's prompts, whose arguments are of these kinds.

    The STATIC ones come first. Callers put the model's mesh before all.
    """
    static = kinds.count(STATIC)

    def compiled(function: Callable[..., Any]) -> Any:
        def over_mesh(mesh: Mesh, *arguments: Any) -> Any:
            on_device = partial(function, *arguments[:static])
            return shard_map(on_device, mesh, kinds[static:], SPLIT)(*arguments[static:])

        over_mesh.__name__ = function.__name__
        return jax.jit(over_mesh, static_argnums=range(static + 1), donate_argnums=donate)

    return compiled


class Model:
    def __init__(
        self,
        name: str,
        config: TransformerConfig,
        weights: Weights | Iterable[tuple[str, np.ndarray]],
        read_tokenizer: Callable[[], Tokenizer],
        training: Training | None = None,
        hosts: Sequence[Sequence[Any]] | None = None,
        modulus: int | None = None,
        start: str = "prompted",
        hub_commit: str | None = None,
        ancestors: Sequence[Ancestor] = (),
        dtype: str = "float32",
    ) -> None:
        """Each device of the `hosts`, by default of this one, takes a share of the prompts.

        Weights that come as a stream reach the devices one by one, so the host never holds all.
        `start` is a run's `Arm.start`, and "other" for a run that was exported. `dtype` is that of
        the weights, which must fit a device.
        """
        self.name = name
        self.modulus = modulus
        self.start = start
        self.hub_commit = hub_commit
        self.ancestors = ancestors
        self.config = config
        hosts = hosts or [jax.local_devices()]
        devices = [device for host in hosts for device in host]
        require_room_for_model(name, count_parameters(config), dtype, jax.local_devices()[0])
        copies = len(devices) * 4 * count_parameters(config)
        if devices[0].platform == "cpu" and copies > _CPU_COPIES_BYTES:
            devices = [host[0] for host in hosts]
        self.mesh = Mesh(np.array(devices), (PROMPT_AXIS,), axis_types=(AxisType.Auto,))
        self.weights: dict[str, jax.Array] = {
            key: self.replicate(weight).block_until_ready()
            for key, weight in (weights.items() if isinstance(weights, dict) else weights)
        }
        self.training = training
        self._place = 0
        self._has_warned = False
        self._read_tokenizer = read_tokenizer

    def require_number_line(self) -> "Model":
        """For the analyses whose periods and bands assume whole numbers that do not wrap round."""
        if self.modulus:
            raise Unanalysable(
                f"{self.name} computes modulo {self.modulus}, so this analysis does not apply. "
                "Use `jaxfourier circuit`."
            )
        return self

    def warn_unless_finished(self) -> None:
        if (run := self.training) and run.status != "finished" and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The status of %s is %r. This is its step %d.", self.name, run.status, run.step
            )

    def note_unapplied_settings(self) -> None:
        """Those of generation_config.json that would change greedy decoding in transformers."""
        settings = self.tokenizer.source.generation if self.tokenizer.source else {}
        keys = [key for key, idle in _STEERING_KEYS.items() if (settings.get(key) or idle) != idle]
        if keys and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Replies are the likeliest tokens, without the %s that %s sets for generation.",
                " and ".join(keys),
                self.name,
            )

    def replicate(self, tree: Any) -> Any:
        return placed(tree, self.mesh, WHOLE)

    def shard_batch(self, tree: Any) -> Any:
        """Each array's first axis is divided among the devices."""
        return placed(tree, self.mesh, SPLIT)

    @cached_property
    def weights_on_one_device(self) -> dict[str, jax.Array]:
        """For work that is not shared out, which every device would otherwise repeat."""
        return {name: weight.addressable_data(0) for name, weight in self.weights.items()}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self._read_tokenizer()

    def at_place(self, place: int) -> "Model":
        """FoNE gives all places of an answer at once, so there a place chooses the head's rows."""
        if not self.config.fourier_places:
            return self
        require_count("place", place, 0, self.config.fourier_places - 1)
        _, view = self.tokenizer, copy.copy(self)
        view._place = place
        return view

    def for_length(self, length: int) -> "Model":
        """For rows of that many tokens."""
        view = copy.copy(self)
        view.config = self.config.for_length(length)
        return view

    @property
    def number_classes(self) -> Int[np.ndarray, " numbers"]:
        """The head's row for each number of the number space."""
        if self.config.fourier_places:
            return np.arange(10 * self._place, 10 * self._place + 10, dtype=np.int32)
        return self.tokenizer.number_ids

    def looked_up(self, rows: Any) -> Any:
        """Rows as the embedding takes them: for FoNE, each number with its features."""
        if not self.config.fourier_places:
            return rows
        tokens, features = self.tokenizer.looked_up(to_host(rows.tokens))
        return rows._replace(tokens=tokens, features=features)

    def number_embedding(self, *, spaced: bool = False) -> Float[np.ndarray, "numbers width"]:
        if isinstance(tokenizer := self.tokenizer, FourierTokenizer) and not spaced:
            numbers = list(map(str, range(10 ** min(3, tokenizer.digits))))
            ids, features = tokenizer.looked_up(np.ravel([*map(tokenizer.encode_piece, numbers)]))
            assert features is not None
            more = (0, 0), (0, self.config.width - features.shape[1])
            return self._rows(EMBEDDING, ids) + np.pad(features, more)
        ids = self.tokenizer.spaced_number_ids if spaced else self.tokenizer.number_ids
        return self._rows(EMBEDDING, ids)

    def unembedding(self, form: str) -> Float[np.ndarray, "numbers width"]:
        """W_U in float64. "folded" takes in the final norm's centring and gain, not its scale."""
        require_choice("unembedding", form, get_args(Unembedding))
        head = EMBEDDING if self.config.tied_head else HEAD
        if places := self.config.fourier_places:
            matrix = fourier_head(places, self.config.width)[self.number_classes].astype(np.float64)
        else:
            matrix = self._rows(head, self.number_classes).astype(np.float64)
        if form == "folded":
            gain = np.asarray(self.weights["final_norm.gain"]).astype(np.float64)
            matrix *= gain + self.config.gain_offset
            if self.config.norm == "layer":
                matrix -= matrix.mean(axis=1, keepdims=True)
        return matrix

    def _rows(self, name: str, ids: Int[np.ndarray, " rows"]) -> Float[np.ndarray, "rows width"]:
        rows = np.asarray(self.weights[name].addressable_data(0))[ids]
        return rows if rows.itemsize >= 4 else rows.astype(np.float32)
