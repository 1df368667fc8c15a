"""Along which sites and positions does the first operand reach the answer?"""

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
    AXES = {"site": list(PROBED_SITES), "layer": 0, "position": 0}
    COLUMNS = AVERAGED = "rise", "whole_rise"

    pairs: int
    tokens: list[str]
    """Of the first clean prompt, from its first operand on. Earlier states are alike in both."""
    rise: Float[np.ndarray, "sites layers tokens"]
    """For attention's output, the MLP's, and the residual stream."""
    whole_rise: float
    """From the corrupt prompt to the clean one."""


def patching_map(pairs: Counterfactuals) -> PatchingMap:
    if (pairs.clean == PADDING).any():
        raise Unanalysable("the second operand is not always one token, so positions differ.")
    model, positions = pairs.model, range(pairs.position, pairs.clean.shape[1])
    rise = np.zeros((len(PROBED_SITES), model.config.layers, len(positions)))
    sites = [Site(name, layer) for name in PROBED_SITES.values() for layer in range(rise.shape[1])]
    progress = Progress(f"Patching {model.name}", rise.size + 1)
    operand = pairs.operand_states[Site("embed")][pairs.operand_rows]
    whole = pairs.rise(Site("embed"), pairs.position, operand, progress)
    for column, position in enumerate(positions):
        states = pairs.patcher.states(pairs.clean, sites, position)
        rises = [pairs.rise(site, position, states[site], progress) for site in sites]
        rise[..., column] = np.reshape(rises, rise.shape[:2])
    tokens = [model.tokenizer.decode([int(pairs.clean[0, position])]) for position in positions]
    return PatchingMap(len(pairs), tokens, rise, whole)
