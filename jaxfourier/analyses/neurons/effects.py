"""What each neuron does to the answer at the last token: estimated, patched, and kept alone."""

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.observers import require_finite
from jaxfourier.devices import to_host
from jaxfourier.inference import decoding
from jaxfourier.inference.batching import Batch, batches
from jaxfourier.inference.decoding import Completion
from jaxfourier.inference.gradients import logit_gradients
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
            for batch in batches(model, examples.prompts, "prefill")
        ]
        self._replacements: list[list[Array]] = []

    def values_and_gradients(self) -> tuple[Neurons, Neurons]:
        """Return the activations, and the gradients of each prompt's right answer's logit."""
        model, width = self._model, self._model.config.mlp_width
        values, gradients = np.empty((2, len(self._sites), len(self._answers), width), np.float32)
        for batch, (last_tokens, cache, preamble) in self._batches:
            classes = model.number_classes[self._answers[batch.filled_indices]]
            found, captured = logit_gradients(
                model,
                last_tokens,
                classes,
                self._sites,
                capture=self._sites,
                cache=cache,
                preamble=preamble,
            )
            for layer, site in enumerate(self._sites):
                values[layer, batch.indices] = to_host(captured[site])[: len(batch.indices)]
                gradients[layer, batch.indices] = to_host(found[site])[: len(batch.indices)]
        return values, gradients

    def replace_by(self, values: Neurons) -> None:
        """Set the values that the neurons chosen in `scores` take in place of their own."""
        self._replacements = [
            [self._model.shard_batch(layer[batch.filled_indices]) for layer in values]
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
        for (batch, prefilled), values in zip(self._batches, self._replacements, strict=True):
            hooks = {
                site: partial(jnp.where, replaced[layer], values[layer])
                for layer, site in enumerate(self._sites)
            }
            found = decoding.complete(self._model, prefilled, self._head, hooks=hooks)
            require_finite(self._model, found)
            yield batch, found
