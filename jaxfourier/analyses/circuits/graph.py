"""The graph of a transformer: the nodes that write to the residual stream, and those that read it.

Senders are the embedding, each attention head and each MLP. Receivers are each attention head's
query, key and value inputs, each MLP's input, and the logits.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from jaxfourier.errors import InputError, listed
from jaxfourier.models.config import TransformerConfig
from jaxfourier.models.context import HEAD_INPUT_SITES, Site

EMBED, LOGITS = "embed", "logits"
_INPUT_LETTERS = dict(zip(HEAD_INPUT_SITES, "qkv", strict=True))

Edges = Bool[np.ndarray, "senders receivers"]


@dataclass(frozen=True)
class Graph:
    """The senders and the receivers of a model, each in the order in which they are computed."""

    config: TransformerConfig

    @cached_property
    def sender_sites(self) -> dict[Site, slice]:
        """The sites at which senders write, each with the indices of its senders."""
        sites = [Site(name, layer) for layer in self._layers for name in ("head_out", "mlp_out")]
        return self._numbered([Site(EMBED), *sites])

    @cached_property
    def receiver_sites(self) -> dict[Site, slice]:
        """The sites at which receivers read, each with the indices of its receivers."""
        names = *HEAD_INPUT_SITES, "mlp_in"
        sites = [Site(name, layer) for layer in self._layers for name in names]
        return self._numbered([*sites, Site("resid", self.config.layers - 1)])

    @cached_property
    def senders(self) -> list[str]:
        return [name for site in self.sender_sites for name in self._names(site)]

    @cached_property
    def receivers(self) -> list[str]:
        return [name for site in self.receiver_sites for name in self._names(site)]

    @cached_property
    def edges(self) -> Edges:
        """Whether each receiver reads what each sender writes."""
        edges = np.zeros((len(self.senders), len(self.receivers)), bool)
        for site, columns in self.receiver_sites.items():
            heads = self.sender_sites[Site("head_out", site.layer)]
            if site.name == "resid":
                edges[:, columns] = True
            elif site.name == "mlp_in" and not self.config.is_parallel:
                edges[: heads.stop, columns] = True
            else:
                edges[: heads.start, columns] = True
        return edges

    def pruned(self, edges: Edges) -> Edges:
        """Return the edges that lie on a path from the embedding to the logits."""
        logits = len(self.senders)
        while True:
            receives = np.isin(np.arange(logits), [0, *self._owners[edges.any(axis=0)]])
            sends = np.append(edges.any(axis=1), True)
            kept = edges & receives[:, None] & sends[self._owners]
            if kept.sum() == edges.sum():
                return kept
            edges = kept

    def choose_senders(self, patterns: object) -> Bool[np.ndarray, " senders"]:
        examples = "embed, a0.h1, a0 (its attention heads), m0, heads or mlps"
        return self._choose("sender", self.senders, patterns, examples)

    def choose_receivers(self, patterns: object) -> Bool[np.ndarray, " receivers"]:
        examples = "a0.h1.q, a0.h1 (its q, k and v), a0, m0, heads, mlps or logits"
        return self._choose("receiver", self.receivers, patterns, examples)

    @property
    def _layers(self) -> range:
        return range(self.config.layers)

    @cached_property
    def _owners(self) -> Int[np.ndarray, " receivers"]:
        """For each receiver, the sender whose input it is. The logits come after all senders."""
        indices = {name: index for index, name in enumerate([*self.senders, LOGITS])}
        return np.array([indices[node_of(name)] for name in self.receivers])

    def _names(self, site: Site) -> list[str]:
        if site.name in (EMBED, "resid"):
            return [EMBED if site.name == EMBED else LOGITS]
        if site.name in ("mlp_in", "mlp_out"):
            return [f"m{site.layer}"]
        ending = "" if site.name == "head_out" else f".{_INPUT_LETTERS[site.name]}"
        return [f"a{site.layer}.h{head}{ending}" for head in range(self.config.heads)]

    def _numbered(self, sites: Iterable[Site]) -> dict[Site, slice]:
        numbered, start = {}, 0
        for site in sites:
            numbered[site] = slice(start, start := start + len(self._names(site)))
        return numbered

    def _choose(self, kind: str, names: list[str], patterns: object, examples: str) -> np.ndarray:
        is_chosen = np.zeros(len(names), bool)
        is_one_head = isinstance(patterns, tuple) and not any(
            isinstance(part, str | tuple) for part in patterns
        )
        for pattern in [patterns] if is_one_head else listed(patterns):
            text = str(pattern).strip().lower()
            if isinstance(pattern, tuple | list) and len(pattern) == 2:
                text = "a{}.h{}".format(*pattern)
            start = {"heads": "a", "mlps": "m"}.get(text, f"{text}.")
            matches = np.array([f"{name}.".startswith(start) for name in names])
            if not matches.any():
                raise InputError(
                    f"There is no {kind} {pattern!r:.80}. Give names such as {examples}. This "
                    f"model has layers 0..{self._layers[-1]} and attention heads "
                    f"0..{self.config.heads - 1}."
                )
            is_chosen |= matches
        if not is_chosen.any():
            raise InputError(f"Give at least one {kind}, such as {examples}.")
        return is_chosen


def node_of(receiver: str) -> str:
    """Return the attention head that a query, key or value input belongs to, or else the name."""
    return ".".join(receiver.split(".")[:2])
