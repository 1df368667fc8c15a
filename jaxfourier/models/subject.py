"""A model to study, whether it came from a run folder or from Hugging Face."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxfourier.errors import InputError, listed, require_count, suggestion
from jaxfourier.models import answering
from jaxfourier.models.config import DecoderConfig
from jaxfourier.models.model import Model
from jaxfourier.models.patching import Patcher, state_shape
from jaxfourier.models.sites import SITES, Site
from jaxfourier.models.weights import bind
from jaxfourier.tasks import packing
from jaxfourier.tasks.packing import Rows
from jaxfourier.tasks.tokenizer import PADDING, Prompts

MAX_RESULT_VALUES = 2**31

Position = int | np.integer | Sequence[int] | np.ndarray


class Subject:
    """Made by `jaxfourier.load`. Results are float32 NumPy arrays."""

    def __init__(self, model: Model) -> None:
        self.name = model.name
        self.layers = model.config.layers
        self._model = model
        self._config = model.config

    def __repr__(self) -> str:
        return f"<Subject {self.name}: {self._config.layers} layers, width {self._config.width}>"

    def encode(self, prompt: str) -> list[int]:
        """The tokenizer's ids for one prompt."""
        return encode_prompts(self._model, [prompt])[0].tolist()

    def logits(self, token_ids: object) -> Float[np.ndarray, "batch length vocabulary"]:
        """Logits at every position of `token_ids`, which is (batch, length)."""
        ids = self._checked(token_ids)
        _require_room(ids.size * self._config.vocabulary)
        logits = _all_logits(self._config, self._model.weights_on_one_device, _padded(ids))
        return np.array(logits).reshape(*ids.shape, -1)

    def number_logits(self, prompts: Sequence[str]) -> Float[np.ndarray, "prompts numbers"]:
        """Logits of the number tokens after each prompt, taken verbatim. Column n is n."""
        return answering.number_logits(self._model, encode_prompts(self._model, prompts))

    def activations(self, token_ids: object, sites: Sequence[str]) -> dict[str, np.ndarray]:
        """The values at the named sites, each (layers, batch, length, ...).

        `embed` has no layer axis, and `attn_pattern` is (layers, batch, heads, query, key).
        """
        names = tuple(listed(sites))
        for name in names:
            _require_site(name)
        ids = self._checked(token_ids)
        config = self._config
        sizes = (math.prod(state_shape(config, name, ids.shape[1])) for name in names)
        _require_room(ids.size * config.layers * sum(sizes))
        captured = _capture(self._config, names, self._model.weights_on_one_device, _padded(ids))
        values = {}
        for name in names:
            layers = np.stack([value for site, value in captured.items() if site.name == name])
            if name != "attn_pattern":
                layers = layers.reshape(len(layers), *ids.shape, -1)
            values[name] = layers[0] if name == "embed" else layers
        return values

    def states(
        self, prompts: Sequence[str], site: str, layer: int = 0, position: Position = -1
    ) -> Float[np.ndarray, "prompts ..."]:
        """The value at one site of each prompt. A negative position counts from its own end."""
        tokens, place, positions = self._located(prompts, site, layer, position)
        return Patcher(self._model, len(tokens)).states(tokens, [place], positions)[place]

    def patched_logits(
        self,
        prompts: Sequence[str],
        states: object,
        site: str,
        layer: int = 0,
        position: Position = -1,
    ) -> Float[np.ndarray, "prompts numbers"]:
        """As `number_logits`, with `states` in place of what the method `states` would give."""
        tokens, place, positions = self._located(prompts, site, layer, position)
        shape = len(tokens), *state_shape(self._config, site, tokens.shape[1])
        try:
            values = np.broadcast_to(np.asarray(states, np.float32), shape)
        except (TypeError, ValueError) as error:
            raise InputError(f"states must be numbers that broadcast to {shape}.") from error
        if not np.isfinite(values).all():
            raise InputError("states holds NaN or infinity.")
        patcher = Patcher(self._model, len(tokens))
        return patcher.logits(tokens, place, positions, values, only_once=True)

    def number_embedding(self, *, spaced: bool = False) -> Float[np.ndarray, "numbers width"]:
        """Row n is the embedding of the token "n", or with `spaced`, of " n"."""
        return self._model.number_embedding(spaced=spaced)

    def _located(
        self, prompts: Sequence[str], site: str, layer: int, position: Position
    ) -> tuple[Prompts, Site, np.ndarray]:
        _require_site(site)
        require_count("layer", layer, 0, 0 if site == "embed" else self._config.layers - 1)
        tokens = encode_prompts(self._model, prompts)
        require_count("The number of prompts", len(tokens), 1)
        lengths, places = (tokens != PADDING).sum(axis=1), np.asarray(position)
        if places.dtype.kind not in "iu" or places.shape not in ((), lengths.shape):
            raise InputError("position is an integer, or a list with one for each prompt.")
        if (is_outside := (places >= lengths) | (places < -lengths)).any():
            at = int(is_outside.argmax())
            raise InputError(f"{prompts[at]!r:.80} has {lengths[at]} tokens, so no such position.")
        return tokens, Site(site, int(layer)), places % lengths

    def _checked(self, token_ids: object) -> Prompts:
        # JAX clamps an index that is out of range, which would give wrong logits silently.
        wanted = "token_ids must be a (batch, length) array of integers"
        try:
            ids = np.asarray(token_ids)
        except ValueError as error:
            raise InputError(f"{wanted}, with rows of equal length.") from error
        if ids.ndim != 2 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
            raise InputError(f"{wanted}; got shape {ids.shape} of {ids.dtype}.")
        if ids.shape[1] > self._config.context:
            raise InputError(
                f"The input has {ids.shape[1]} tokens, and the model's context takes 1 to "
                f"{self._config.context}."
            )
        if ids.min() < 0 or ids.max() >= self._config.vocabulary:
            raise InputError(
                f"Token ids lie in 0..{self._config.vocabulary - 1}; got {ids.min()}..{ids.max()}."
            )
        return ids.astype(np.int32)


def encode_prompts(model: Model, prompts: Sequence[str], preamble: int = 0) -> Prompts:
    if isinstance(prompts, str):
        raise InputError("prompts is a list of strings: put a single prompt in a list.")
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise InputError("Every prompt must be a string. For token ids, use `logits`.")
    return model.tokenizer.encode(prompts, model.config.context, preamble)


def model_of(subject: object) -> Model:
    if not isinstance(subject, Subject):
        raise InputError(f"Expected a Subject from jaxfourier.load; got {subject!r:.80}.")
    return subject._model


def _require_site(name: str) -> None:
    if name not in SITES:
        raise InputError(f"There is no site {name!r}. {suggestion(str(name), SITES)}")


def _require_room(values: int) -> None:
    if values > MAX_RESULT_VALUES:
        raise InputError(
            f"The result would hold {values:,} values; the limit is {MAX_RESULT_VALUES:,}. "
            "Pass fewer prompts at a time."
        )


def _padded(ids: Prompts) -> Rows:
    return packing.joined(packing.pad(ids[None]))


@partial(jax.jit, static_argnums=0)
def _all_logits(
    config: DecoderConfig, weights: dict[str, Array], rows: Rows
) -> Float[Array, "rows vocabulary"]:
    decoder = bind(config, weights)
    return decoder.logits(decoder(rows, answers_only=False)[0])


@partial(jax.jit, static_argnums=(0, 1))
def _capture(
    config: DecoderConfig, sites: tuple[str, ...], weights: dict[str, Array], rows: Rows
) -> dict[Site, Array]:
    return bind(config, weights)(rows, answers_only=False, capture=sites)[1]
