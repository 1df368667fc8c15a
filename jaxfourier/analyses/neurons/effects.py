"""Measures the effect of MLP neurons on the answer at the last token.

It provides the gradients that estimate each effect, and passes in which neurons are replaced.
"""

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
from jaxfourier.inference.model import Model
from jaxfourier.inference.scoring.gradients import logit_gradients
from jaxfourier.models.context import Site
from jaxfourier.tasks.dataset import Examples

NeuronValues = Float[np.ndarray, "layers prompts neurons"]
NeuronMask = Bool[np.ndarray, "layers neurons"]


class LastTokenPasses:
    """Prefills the prompts once, so that their last token can be run many times."""

    def __init__(self, model: Model, eval_set: EvalSet, examples: Examples) -> None:
        self._model = model
        self._head = eval_set.head
        self._answers = examples.answers
        self._sites = [Site("neurons", layer) for layer in range(model.config.layers)]
        preamble = decoding.read_preamble(model, eval_set.preamble)
        self._batches = [
            (batch, decoding.prefill(model, batch, preamble=preamble))
            for batch in batches(model, examples.prompts, "prefill")
        ]
        self._replacements: list[list[Array]] = []

    def values_and_gradients(self) -> tuple[NeuronValues, NeuronValues]:
        """Return the activations, and the gradient of the correct logit with respect to them."""
        model, width = self._model, self._model.config.mlp_width
        values, gradients = np.empty((2, len(self._sites), len(self._answers), width), np.float32)
        for batch, (last_tokens, cache, preamble) in self._batches:
            classes = model.number_classes[self._answers[batch.filled_indices]]
            by_site, captured = logit_gradients(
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
                gradients[layer, batch.indices] = to_host(by_site[site])[: len(batch.indices)]
        return values, gradients

    def replace_by(self, values: NeuronValues) -> None:
        """Set the values that `scores` gives to the neurons that it replaces."""
        self._replacements = [
            [self._model.shard_batch(layer[batch.filled_indices]) for layer in values]
            for batch, _ in self._batches
        ]

    def scores(self, replaced: NeuronMask) -> tuple[float, Float[np.ndarray, " prompts"]]:
        """Return the accuracy and each correct answer's logit, with these neurons replaced."""
        correct = 0
        logits = np.empty(len(self._answers))
        for batch, completion in self._completions(replaced):
            answers = self._answers[batch.indices]
            rows = np.arange(len(batch.indices))
            correct += int((to_host(completion.answers)[rows] == answers).sum())
            logits[batch.indices] = to_host(completion.number_logits)[rows, answers]
        return correct / len(self._answers), logits

    def _completions(self, replaced: NeuronMask) -> Iterator[tuple[Batch, Completion]]:
        for (batch, prefilled), values in zip(self._batches, self._replacements, strict=True):
            hooks = {
                site: partial(jnp.where, replaced[layer], values[layer])
                for layer, site in enumerate(self._sites)
            }
            completion = decoding.complete(self._model, prefilled, self._head, hooks=hooks)
            require_finite(self._model, completion)
            yield batch, completion
