"""What does each module add to the number logits of one prompt?"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Float

from jaxfourier.analyses.observing import require_finite
from jaxfourier.cluster import to_host
from jaxfourier.fourier import spectrum
from jaxfourier.fourier.basis import basis_for
from jaxfourier.models import answering
from jaxfourier.models.answering import Reply
from jaxfourier.models.model import Model
from jaxfourier.models.sites import MODULE_SITES
from jaxfourier.models.subject import encode_prompts


@dataclass(frozen=True)
class ModuleLogits:
    """The first axis is attention, then the MLP."""

    prompt: str
    answer: int
    """The number that the model ranks first."""
    logits: Float[np.ndarray, "sites layers numbers"]
    periods: Float[np.ndarray, " components"]
    magnitude: Float[np.ndarray, "sites layers components"]


def module_logits(
    model: Model, prompt: str, reply: Reply, unembedding: str, basis: str
) -> ModuleLogits:
    matrix = model.unembedding(unembedding)
    periods = basis_for(len(matrix), basis).periods
    logits = np.array(reply.module_states(model.config.layers))[:, :, 0] @ matrix.T
    magnitude = np.asarray(spectrum(logits, basis=basis))
    return ModuleLogits(prompt, int(reply.answers[0]), logits, periods, magnitude)


def reply_to(model: Model, prompt: str, preamble: Sequence[int] = ()) -> Reply:
    tokens = encode_prompts(model, [prompt], len(preamble))
    [batch] = answering.batches(model, np.insert(tokens, [0] * len(preamble), preamble, axis=1))
    context = answering.read_context(model, batch)
    reply = answering.reply(model, context, capture=tuple(MODULE_SITES.values()))
    require_finite(model, reply)
    return jax.tree.map(to_host, reply)
