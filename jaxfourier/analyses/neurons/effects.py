"""What each neuron does to the answer at the last token: estimated, patched, and kept alone."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.observers import require_finite
from jaxfourier.devices import to_host
from jaxfourier.inference import decoding
from jaxfourier.inference.decoding import Batch, Completion, Prefill
from jaxfourier.inference.forward import forward, unembed
from jaxfourier.inference.model import Model
from jaxfourier.models.context import Site
from jaxfourier.tasks.dataset import Examples

Neurons = Float[np.ndarray, "layers prompts neurons"]
Chosen = Bool[np.ndarray, "layers neurons"]


class LastTokenPasses:
    """Prompts that are read once up to their last token, which is then run many times."""

    def __init__(self, model: Model, eval_set: EvalSet, examples: Examples) -> None:
        self._model, self._head, self._answers = model, eval_set.head, examples.answers
        self._sites = [Site("neurons", layer) for layer in range(model.config.layers)]
        preamble = decoding.read_preamble(model, eval_set.preamble)
        self._batches = [
            (batch, decoding.prefill(model, batch, preamble=preamble))
            for batch in decoding.batches(model, examples.prompts)
        ]
        self._replacements: list[list[Array]] = []

    def values_and_gradients(self) -> tuple[Neurons, Neurons]:
        """The gradients are those of each prompt's right answer's logit."""
        model, width = self._model, self._model.config.mlp_width
        values, gradients = np.empty((2, len(self._sites), len(self._answers), width), np.float32)
        for batch, prefilled in self._batches:

            def logits(nudges: list[Array], prefilled: Prefill = prefilled) -> tuple[Array, Any]:
                patches = [Partial(jnp.add, nudge) for nudge in nudges]
                stream, kept = self._forward(prefilled, patches, ("neurons",))
                return unembed(model, stream, model.number_classes), kept

            zeros = model.shard_batch(np.zeros((len(batch.tokens), width), np.float32))
            found, backward, kept = jax.vjp(logits, [zeros] * len(self._sites), has_aux=True)
            is_right = _filled(self._answers, batch)[:, None] == np.arange(found.shape[1])
            [slopes] = backward(model.shard_batch(is_right.astype(found.dtype)))
            for layer, site in enumerate(self._sites):
                values[layer, batch.indices] = to_host(kept[site])[: len(batch.indices)]
                gradients[layer, batch.indices] = to_host(slopes[layer])[: len(batch.indices)]
        return values, gradients

    def replace_by(self, values: Neurons) -> None:
        """What the neurons that `scores` is given will take in place of their own values."""
        self._replacements = [
            [self._model.shard_batch(_filled(layer, batch)) for layer in values]
            for batch, _ in self._batches
        ]

    def scores(self, replaced: Chosen) -> tuple[float, Float[np.ndarray, " prompts"]]:
        """The accuracy, and the logit of each right answer."""
        right, logits = 0, np.empty(len(self._answers))
        for batch, found in self._completions(replaced):
            answers, counted = self._answers[batch.indices], np.arange(len(batch.indices))
            right += int((to_host(found.answers)[counted] == answers).sum())
            logits[batch.indices] = to_host(found.number_logits)[counted, answers]
        return right / len(self._answers), logits

    def _completions(self, replaced: Chosen) -> Iterator[tuple[Batch, Completion]]:
        model = self._model
        masks = [model.shard_batch(np.tile(layer, (model.mesh.size, 1))) for layer in replaced]
        for (batch, prefilled), values in zip(self._batches, self._replacements, strict=True):
            patches = [Partial(jnp.where, *pair) for pair in zip(masks, values, strict=True)]
            found = decoding.completion_of(model, self._forward(prefilled, patches)[0], self._head)
            require_finite(model, found)
            yield batch, found

    def _forward(
        self, prefilled: Prefill, patches: list[Partial], capture: tuple[str, ...] = ()
    ) -> tuple[Array, Mapping[Site, Array]]:
        last, cache, preamble = prefilled
        by_site = dict(zip(self._sites, patches, strict=True))
        return forward(self._model, last, capture, cache=cache, preamble=preamble, patches=by_site)


def _filled(per_prompt: np.ndarray, batch: Batch) -> np.ndarray:
    return per_prompt[np.pad(batch.indices, (0, len(batch.tokens) - len(batch.indices)), "edge")]
