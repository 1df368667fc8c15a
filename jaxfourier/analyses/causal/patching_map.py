"""Activation patching, which traces the sites and positions that carry the first operand."""

import numpy as np
from jaxtyping import Float

from jaxfourier.analyses.causal.counterfactuals import Counterfactuals, TaskPairs
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.probing.probes import PROBED_SITES
from jaxfourier.errors import Unanalysable
from jaxfourier.models.context import Site
from jaxfourier.tasks.tokenizer import PADDING


class PatchingMap(Result[None]):
    """The effect of patching each state of the clean prompt into the corrupt prompt.

    A rise is how much a patch lifts the clean answer's `score`. Pairs of different lengths are
    lined up at their prompts' last token.
    """

    AXES = {"site": list(PROBED_SITES), "layer": 0, "position": 0}
    COLUMNS = AVERAGED = "rise", "whole_rise", "difference", "whole_difference"

    pairs: int
    """The number of pairs of a clean and a corrupt prompt."""
    tokens: list[str]
    """The tokens of one clean prompt, from where the pairs begin to differ. Earlier positions are
    left out, because their states are the same in both prompts."""
    rise: Float[np.ndarray, "sites layers tokens"]
    """The rise for each patch. The sites are the attention output, the MLP output and the residual
    stream."""
    whole_rise: float
    """The rise from the corrupt prompt to the clean one, for comparison."""
    difference: Float[np.ndarray, "sites layers tokens"]
    """The rise of the difference between the clean and the corrupt answer's score, for each patch.
    It is NaN if the problems have no corrupt answers."""
    whole_difference: float
    """The same from the corrupt prompt to the clean one."""
    score: str
    """What is measured of an answer. For one token it is "logit", which is taken relative to the
    mean of the number logits. For several, it is "log-probability of the whole answer" or
    "log-probability at place N"."""


def patching_map(pairs: Counterfactuals) -> PatchingMap:
    """Patch each site of each layer, at each position from the first difference on."""
    if isinstance(pairs, TaskPairs) and (pairs.clean == PADDING).any():
        raise Unanalysable("the second operand is not always one token, so positions differ.")
    model, layers = pairs.model, pairs.model.config.layers
    lengths = (pairs.clean != PADDING).sum(axis=1)
    shown = int((lengths - pairs.positions).argmax())
    columns = int(lengths[shown] - pairs.positions[shown])
    sites = [Site(name, layer) for name in PROBED_SITES.values() for layer in range(layers)]
    progress = Progress(f"Patching {model.name}", len(sites) * columns)
    effects = []
    for column in range(columns):
        positions = lengths - columns + column
        # A prompt that is too short for this column is patched with its own states.
        sources = np.where(positions[:, None] >= 0, pairs.clean, pairs.corrupt)
        positions = positions.clip(0)
        states = pairs.patcher.states(sources, sites, positions)
        effects.append([pairs.effect(site, positions, states[site], progress) for site in sites])
    rise, difference = np.array(effects).T.reshape(2, len(PROBED_SITES), layers, columns)
    shown_ids = pairs.clean[shown, pairs.positions[shown] : lengths[shown]].tolist()
    whole = pairs.whole_effect()
    return PatchingMap(
        pairs=len(pairs),
        tokens=[model.tokenizer.decode([token]) for token in shown_ids],
        rise=rise,
        whole_rise=whole.rise,
        difference=difference,
        whole_difference=whole.difference,
        score=pairs.score,
    )
