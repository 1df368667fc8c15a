"""Named places in the forward pass, where a value can be read or edited."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from jaxtyping import Array, Float, Int

LAYER_SITES = (
    *("key", "value", "attn_pattern", "heads", "attn_out"),
    *("neuron_inputs", "neurons", "mlp_out", "resid"),
)
SITES = ("embed", *LAYER_SITES)
# The two modules that write to the residual stream, by the names that analyses give them.
MODULE_SITES = {"attn": "attn_out", "mlp": "mlp_out"}

Layer = int | Int[Array, ""]
"""An array where the layers run in a loop. Each turn of it then has a tap of its own."""


class Site(NamedTuple):
    name: str
    layer: int = 0


Edits = Mapping[Site, Callable[[Array], Array]]
"""Give each edit as a `jax.tree_util.Partial`: its arrays are then arguments of a jitted pass,
and new values compile nothing."""


class Tap:
    """Applies the edits and collects the captures of one forward pass."""

    def __init__(self, capture: Collection[str], edits: Edits) -> None:
        self._capture = capture
        self._edits = edits
        self.captured: dict[Site, Array] = {}

    def __call__(
        self, name: str, layer: Layer, value: Float[Array, "*shape"]
    ) -> Float[Array, "*shape"]:
        if not self._capture and not self._edits:
            return value
        site = Site(name, layer if isinstance(layer, int) else 0)
        if site in self._edits:
            value = self._edits[site](value)
        if site.name in self._capture:
            self.captured[site] = value
        return value
