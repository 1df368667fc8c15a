"""What does each module add to the number logits of one prompt?"""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float

from jaxfourier.analyses.core.observers import require_finite
from jaxfourier.analyses.core.result import Result
from jaxfourier.devices import to_host
from jaxfourier.fourier import spectrum
from jaxfourier.fourier.basis import basis_for
from jaxfourier.inference import decoding
from jaxfourier.inference.batching import batches
from jaxfourier.inference.decoding import Completion
from jaxfourier.inference.model import Model
from jaxfourier.models.context import MODULE_SITES
from jaxfourier.tasks.tokenizer import Prompts, padded


class ModuleLogits(Result[None]):
    """The first axis is attention, then the MLP."""

    AXES = {"site": list(MODULE_SITES), "layer": 0, "number": 0}
    COLUMNS, AVERAGED = ("logits",), ("logits", "magnitude")

    prompt: str
    answer: int
    """The number that the model ranks first."""
    logits: Float[np.ndarray, "sites layers numbers"]
    periods: Float[np.ndarray, " components"]
    magnitude: Float[np.ndarray, "sites layers components"]


def module_logits(
    model: Model, prompt: str, completion: Completion, unembedding: str, basis: str
) -> ModuleLogits:
    matrix = model.unembedding(unembedding)
    periods = basis_for(len(matrix), basis).periods
    logits = np.array(completion.module_states(model.config.layers))[:, :, 0] @ matrix.T
    magnitude = np.asarray(spectrum(logits, basis=basis))
    return ModuleLogits(prompt, int(completion.answers[0]), logits, periods, magnitude)


def complete_tokens(model: Model, tokens: Prompts, preamble: Sequence[int] = ()) -> Completion:
    """Of one prompt."""
    [batch] = batches(model, padded([[*preamble, *tokens[0].tolist()]]), "prefill")
    context = decoding.prefill(model, batch)
    completion = decoding.complete(model, context, capture=tuple(MODULE_SITES.values()))
    require_finite(model, completion)
    return jax.tree.map(to_host, completion)
