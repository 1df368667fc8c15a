"""The results of edge attribution: the scores, their circuits, and how faithful those are."""

import logging
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxfourier.analyses.circuits.edge_patching import circuit_metrics
from jaxfourier.analyses.circuits.edge_scores import Scores
from jaxfourier.analyses.circuits.graph import Edges
from jaxfourier.analyses.circuits.passes import ScoredPrompts
from jaxfourier.analyses.core.result import Result
from jaxfourier.devices import outside_users_mesh
from jaxfourier.errors import InputError, listed, require_count
from jaxfourier.memory import explaining_lack_of_memory

DEFAULT_SIZES = 16
MAX_SIZES = 1_000
MAX_CONTROLS = 100
_GAP_ERRORS = 3

logger = logging.getLogger(__name__)


class EdgeCircuit(Result[None]):
    """A set of edges, and how the model does when every other edge is corrupted.

    Attributes:
        edges: A list of (sender, receiver), with the largest absolute score first.
        scores: (edges,): the score of each.
        metric: The mean metric with only these edges intact.
        faithfulness: (metric - corrupt) / (clean - corrupt).
        top: The number of edges before those that lead nowhere were dropped.
        metric_name: What the metric is.
    """

    edges: list[tuple[str, str]]
    scores: Float[np.ndarray, " edges"]
    metric: float
    faithfulness: float
    top: int
    metric_name: str

    def to_frame(self) -> pd.DataFrame:
        """Return a table of the edges, with the columns sender, receiver and score."""
        return pd.DataFrame(self.edges, columns=["sender", "receiver"]).assign(score=self.scores)


class FaithfulnessCurve(Result[None]):
    """The faithfulness of circuits of several sizes, beside that of as many random edges.

    Attributes:
        top: (sizes,): the number of edges that were chosen for each circuit.
        edges: (sizes,): how many were left after those that lead nowhere were dropped.
        faithfulness: (sizes,): that of the edges with the largest absolute scores.
        random: (sizes,): the mean faithfulness of `top` random edges.
        metric_name: What the metric is.
    """

    top: Int[np.ndarray, " sizes"]
    edges: Int[np.ndarray, " sizes"]
    faithfulness: Float[np.ndarray, " sizes"]
    random: Float[np.ndarray, " sizes"]
    metric_name: str

    def to_frame(self) -> pd.DataFrame:
        """Return a table with a row for each size."""
        return pd.DataFrame(vars(self)).drop(columns="metric_name")


@dataclass(frozen=True, eq=False, repr=False)
class EdgeAttribution:
    """The score of every edge, as `edge_attribution` returns it.

    It keeps the model and the prompts, so that it can run circuits.

    Attributes:
        scores: (senders, receivers). An entry is 0 if the receiver comes before the sender.
        senders, receivers: The names along those axes.
        clean, corrupt: The mean metric of the whole model on each set of prompts.
        gap_error: The standard error of `clean - corrupt`, over the pairs.
        has_gap: Whether that difference is over three standard errors. If it is not, the model may
            not compute what the metric measures, and a faithfulness is a ratio to noise.
        pairs: The number of pairs of a clean and a corrupt prompt.
        metric_name: What the metric is.
    """

    scores: Scores
    clean: float
    corrupt: float
    gap_error: float
    _prompts: ScoredPrompts

    def __repr__(self) -> str:
        return (
            f"<EdgeAttribution of {len(self._ranking):,} edges on {self.pairs:,} pairs: "
            f"{self.metric_name} is {self.clean:.4g} clean and {self.corrupt:.4g} corrupt>"
        )

    @property
    def has_gap(self) -> bool:
        return abs(self.clean - self.corrupt) > _GAP_ERRORS * self.gap_error

    @property
    def senders(self) -> list[str]:
        return list(self._prompts.graph.senders)

    @property
    def receivers(self) -> list[str]:
        return list(self._prompts.graph.receivers)

    @property
    def pairs(self) -> int:
        return len(self._prompts)

    @property
    def metric_name(self) -> str:
        return self._prompts.metric.name

    def to_frame(self) -> pd.DataFrame:
        """Return a table of all edges, with the largest absolute score first.

        Returns:
            A pandas table with the columns sender, receiver and score.

        >>> len(edge_attribution(subject, limit=8).to_frame())
        46
        """
        senders, receivers = np.unravel_index(self._ranking, self.scores.shape)
        return pd.DataFrame(
            {
                "sender": np.array(self.senders, object)[senders],
                "receiver": np.array(self.receivers, object)[receivers],
                "score": self.scores[senders, receivers],
            }
        )

    def circuit(self, top: int | None = None, *, faithfulness: Any = None) -> EdgeCircuit:
        """Run the model with only the edges of the largest absolute scores.

        Every other edge carries its sender's output from the corrupt prompt. Edges of nodes that
        then receive nothing or send nothing are dropped too.

        Args:
            top: The number of edges to choose.
            faithfulness: In place of `top`, a share such as 0.9. The number of edges is doubled
                until a circuit reaches that share, and then narrowed down to within 5%.

        Returns:
            The circuit's `edges`, `metric` and `faithfulness`. `plot` draws it as a graph.

        Raises:
            InputError: If not exactly one of the arguments is given, or it is out of range. Also
                for `faithfulness` without `has_gap`, since any circuit might reach it by chance.

        >>> len(edge_attribution(subject, limit=8).circuit(top=20).edges) <= 20
        True
        """
        if (top is None) == (faithfulness is None):
            raise InputError("Give one of top and faithfulness, as in circuit(top=200).")
        if top is None:
            return self._smallest_circuit(faithfulness)
        require_count("top", top, 0)
        if not self.has_gap:
            logger.warning("%s", self._no_gap())
        edges = self._first_edges(self._ranking, top)
        [metric] = self._metrics([edges])
        kept = np.unravel_index(self._ranking[edges.ravel()[self._ranking]], edges.shape)
        senders, receivers = self.senders, self.receivers
        return EdgeCircuit(
            edges=[(senders[row], receivers[column]) for row, column in zip(*kept, strict=True)],
            scores=self.scores[kept],
            metric=float(metric),
            faithfulness=float(self._faithfulness(metric)),
            top=min(int(top), len(self._ranking)),
            metric_name=self.metric_name,
        )

    def faithfulness_curve(self, sizes: Any = None, controls: int = 1) -> FaithfulnessCurve:
        """Measure the faithfulness of circuits of growing size, and of as many random edges.

        Args:
            sizes: The values of `top`. By default, up to 16 from one edge to all, in equal ratios.
            controls: The number of random draws for each size.

        Returns:
            The arrays `top`, `edges`, `faithfulness` and `random`, each (sizes,).

        Raises:
            InputError: If a size or `controls` is out of range.

        >>> edge_attribution(subject, limit=8).faithfulness_curve([5, 20]).top.tolist()
        [5, 20]
        """
        total = len(self._ranking)
        if sizes is None:
            sizes = np.geomspace(1, total, DEFAULT_SIZES).round().astype(int)
        require_count("The number of sizes", len(sizes := listed(sizes)), 1, MAX_SIZES)
        require_count("controls", controls, 1, MAX_CONTROLS)
        for size in sizes:
            require_count("A size", size, 1)
        if not self.has_gap:
            logger.warning("%s", self._no_gap())
        tops = np.unique([min(size, total) for size in sizes])
        random = np.random.RandomState(0)
        orders = [self._ranking, *(random.permutation(self._ranking) for _ in range(controls))]
        faithfulness, edge_counts = [], []
        for order in orders:
            circuits = [self._first_edges(order, top) for top in tops]
            faithfulness.append(self._faithfulness(self._metrics(circuits)))
            edge_counts.append([edges.sum() for edges in circuits])
        return FaithfulnessCurve(
            top=tops,
            edges=np.array(edge_counts[0]),
            faithfulness=faithfulness[0],
            random=np.mean(faithfulness[1:], axis=0),
            metric_name=self.metric_name,
        )

    @cached_property
    def _ranking(self) -> Int[np.ndarray, " edges"]:
        """The flat index of each edge in `scores`, with the largest absolute score first."""
        indices = np.flatnonzero(self._prompts.graph.edges)
        return indices[np.argsort(-np.abs(self.scores.ravel()[indices]), kind="stable")]

    def _first_edges(self, order: Int[np.ndarray, " edges"], count: int) -> Edges:
        edges = np.zeros(self.scores.shape, bool)
        edges.flat[order[:count]] = True
        return self._prompts.graph.pruned(edges)

    @explaining_lack_of_memory()
    @outside_users_mesh()
    def _metrics(self, circuits: list[Edges]) -> Float[np.ndarray, " circuits"]:
        # With no edge, the logits read the corrupt run's outputs alone, so that needs no pass.
        metrics = np.full(len(circuits), self.corrupt)
        if to_run := [index for index, edges in enumerate(circuits) if edges.any()]:
            metrics[to_run] = circuit_metrics(self._prompts, [circuits[i] for i in to_run])
        return metrics

    def _no_gap(self) -> str:
        return (
            f"The metric ({self.metric_name}) differs by {self.clean - self.corrupt:.3g} between "
            f"the clean and the corrupt prompts, with a standard error of {self.gap_error:.3g}. "
            "That may be chance, and a faithfulness is a share of it."
        )

    def _faithfulness(self, metrics: Any) -> Any:
        return (metrics - self.corrupt) / ((self.clean - self.corrupt) or np.nan)

    def _smallest_circuit(self, goal: Any) -> EdgeCircuit:
        if not isinstance(goal, Real) or not 0 < float(goal) < 1:
            raise InputError(
                f"faithfulness must be between 0 and 1, such as 0.9; got {goal!r:.80}."
            )
        if not self.has_gap:
            raise InputError(f"{self._no_gap()} Use more pairs or another metric, or give top.")
        too_few, best = 0, self.circuit(1)
        while not best.faithfulness >= goal and best.top < len(self._ranking):
            too_few, best = best.top, self.circuit(2 * best.top)
        while best.top - too_few > max(1, 0.05 * best.top):
            middle = self.circuit((too_few + best.top) // 2)
            if middle.faithfulness >= goal:
                best = middle
            else:
                too_few = middle.top
        return best
