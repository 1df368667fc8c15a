"""Activation patching, which traces the sites and positions that carry the first operand."""

import numpy as np
from jaxtyping import Float

from jaxfourier.analyses.causal.counterfactuals import Counterfactuals
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.probing.probes import PROBED_SITES
from jaxfourier.errors import Unanalysable
from jaxfourier.models.context import Site
from jaxfourier.tasks.tokenizer import PADDING


class PatchingMap(Result[None]):
    """The effect of patching each state of the clean prompt into the corrupt prompt.

    A rise is how much a patch lifts the clean answer's logit, relative to the mean of the number
    logits.
    """

    AXES = {"site": list(PROBED_SITES), "layer": 0, "position": 0}
    COLUMNS = AVERAGED = "rise", "whole_rise"

    pairs: int
    """The number of pairs of a clean and a corrupt prompt."""
    tokens: list[str]
    """The tokens of the first clean prompt, starting at its first operand. Earlier positions are
    left out, because their states are the same in both prompts."""
    rise: Float[np.ndarray, "sites layers tokens"]
    """The rise for each patch. The sites are the attention output, the MLP output and the residual
    stream."""
    whole_rise: float
    """The rise from the corrupt prompt to the clean one, for comparison."""


def patching_map(pairs: Counterfactuals) -> PatchingMap:
    """Patch each site of each layer, at each position from the first operand on."""
    if (pairs.clean == PADDING).any():
        raise Unanalysable("the second operand is not always one token, so positions differ.")
    model = pairs.model
    positions = range(pairs.position, pairs.clean.shape[1])
    rise = np.zeros((len(PROBED_SITES), model.config.layers, len(positions)))
    sites = [Site(name, layer) for name in PROBED_SITES.values() for layer in range(rise.shape[1])]
    progress = Progress(f"Patching {model.name}", rise.size + 1)
    operand = pairs.operand_states[Site("embed")][pairs.operand_rows]
    whole_rise = pairs.rise(Site("embed"), pairs.position, operand, progress)
    for column, position in enumerate(positions):
        states = pairs.patcher.states(pairs.clean, sites, position)
        rises = [pairs.rise(site, position, states[site], progress) for site in sites]
        rise[..., column] = np.reshape(rises, rise.shape[:2])
    tokens = [model.tokenizer.decode([int(pairs.clean[0, position])]) for position in positions]
    return PatchingMap(len(pairs), tokens, rise, whole_rise)
