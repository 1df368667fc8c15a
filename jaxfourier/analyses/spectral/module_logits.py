"""Computes what each module adds to the number logits of one prompt."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfourier.analyses.core.observers import require_finite
from jaxfourier.analyses.core.result import Result
from jaxfourier.devices import to_host
from jaxfourier.fourier.transform import magnitudes_in
from jaxfourier.inference import decoding
from jaxfourier.inference.batching import batches
from jaxfourier.inference.decoding import Completion
from jaxfourier.inference.model import Model
from jaxfourier.models.context import MODULE_SITES
from jaxfourier.tasks.tokenizer import Prompts, padded


class ModuleLogits(Result[None]):
    """What each module adds to the number logits of one prompt, and the spectra of that.

    On the first axis of the arrays, entry 0 is attention and entry 1 is the MLP.
    """

    AXES = {"site": list(MODULE_SITES), "layer": 0, "number": 0}
    COLUMNS, AVERAGED = ("logits",), ("logits", "magnitude")

    prompt: str
    """The text of the prompt."""
    answer: int
    """The number that the model ranks first, or with `classes` the index of that class."""
    logits: Float[np.ndarray, "sites layers numbers"]
    """Each module's output at the last token, multiplied by the unembedding W_U."""
    periods: Float[np.ndarray, " components"]
    """The period of each Fourier component."""
    magnitude: Float[np.ndarray, "sites layers components"]
    """The magnitude of each Fourier component of `logits`."""
    classes: list[str] | None = None
    """The ordered classes that take the place of the numbers, or None."""


def module_logits(
    model: Model, prompt: str, completion: Completion, unembedding: str, basis: str
) -> ModuleLogits:
    """Return the logits of each module and their spectra, from one prompt's completion."""
    matrix = model.unembedding(unembedding)
    transform = model.basis(basis)
    logits = np.array(completion.module_states(model.config.layers))[:, :, 0] @ matrix.T
    magnitude = np.asarray(magnitudes_in(jnp.asarray(logits), transform, logits.ndim - 1))
    classes = list(model.classes) if model.classes else None
    answer = int(completion.answers[0])
    return ModuleLogits(prompt, answer, logits, transform.periods, magnitude, classes)


def complete_tokens(model: Model, tokens: Prompts, preamble: Sequence[int] = ()) -> Completion:
    """Run one prompt, and return its completion on the host with the modules' outputs."""
    [batch] = batches(model, padded([[*preamble, *tokens[0].tolist()]]), "prefill")
    prefilled = decoding.prefill(model, batch)
    completion = decoding.complete(model, prefilled, capture=tuple(MODULE_SITES.values()))
    require_finite(model, completion)
    return jax.tree.map(to_host, completion)
