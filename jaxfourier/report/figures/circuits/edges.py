"""Draws edges: their scores, a circuit as a graph, its faithfulness, and patched paths."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch
from matplotlib.ticker import PercentFormatter

from jaxfourier.analyses.circuits.edges import EdgeAttribution, EdgeCircuit, FaithfulnessCurve
from jaxfourier.analyses.circuits.graph import EMBED, LOGITS, node_of
from jaxfourier.analyses.circuits.path_patching import PathPatching
from jaxfourier.report.figures import style

_MOST_BARS = 25
_MOST_EDGES = 300
_POSITIVE, _NEGATIVE = "#B2182B", "#2166AC"  # The ends of the signed colour map.
_INPUTS = {"q": (":", "into a query"), "k": ("--", "into a key")}
_BENDS = {"q": -0.1, "k": 0.1}
_NODE_COLOURS = {"a": "#FEE8C8", "m": "#E0E0F0"}


def draw_scores(result: EdgeAttribution) -> Figure:
    table = result.to_frame()
    names = (table.sender[:_MOST_BARS] + " → " + table.receiver[:_MOST_BARS]).tolist()
    figure = _bars(names, table.score.to_numpy()[:_MOST_BARS], "Score")
    return style.captioned(
        figure,
        f"The {len(names)} largest of {len(table):,} scores, on {result.pairs:,} pairs. The metric "
        f"({result.metric_name}) is {result.clean:.3g} on the clean prompts, and "
        f"{result.corrupt:.3g} on the corrupt ones.",
    )


def draw_path_patching(result: PathPatching) -> Figure:
    shown = np.argsort(-np.abs(result.by_sender), kind="stable")[:_MOST_BARS]
    names = [result.senders[index] for index in shown]
    figure = _bars(names, result.by_sender[shown], f"Change of {result.metric_name}")
    more = f" and {len(result.receivers) - 4} more" if len(result.receivers) > 4 else ""
    return style.captioned(
        figure,
        f"Patching the paths from one sender at a time to {', '.join(result.receivers[:4])}{more}. "
        f"{len(shown)} of {len(result.senders)} senders are shown. All together change the metric "
        f"by {result.effect:.3g}, which is {result.share:.0%} of the gap between the clean and the "
        "corrupt prompts.",
    )


def draw_faithfulness(result: FaithfulnessCurve) -> Figure:
    figure, [[axes]] = style.panels(1, 1, 3.2)
    colour = style.other_colour(1)
    axes.plot(result.top, result.faithfulness, color=colour, label="top edges", **style.line(0))
    axes.plot(result.top, result.random, color="0.5", label="random edges", **style.line(1))
    axes.set(xscale="log", xlabel="Edges chosen", ylabel="Faithfulness")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    style.title(axes, f"Metric: {result.metric_name}")
    return figure


def draw_circuit(result: EdgeCircuit) -> Figure:
    edges, scores = result.edges[:_MOST_EDGES], result.scores[:_MOST_EDGES]
    places, levels = _layout(edges)
    figure, [[axes]] = style.panels(1, 1, max(2.5, 0.42 * levels))
    for node, (x, y) in places.items():
        box = {"boxstyle": "round", "facecolor": _NODE_COLOURS.get(node[0], "w"), "linewidth": 0.5}
        axes.text(x, y, node, ha="center", va="center", fontsize=8, bbox=box, zorder=3)
    largest = np.abs(scores).max(initial=0) or 1
    for (sender, receiver), score in reversed(list(zip(edges, scores, strict=True))):
        start, end = places[sender], places[node_of(receiver)]
        strength = np.sqrt(abs(score) / largest)
        is_hidden = abs(start[0] - end[0]) < 0.05 and end[1] - start[1] > 1
        # A straight line would run through the nodes in between. And the edges into one attention
        # head's query, key and value would cover each other.
        bend = (0.3 if is_hidden else 0) + _BENDS.get(receiver[-1], 0)
        arrow = FancyArrowPatch(
            start,
            end,
            arrowstyle="-",
            connectionstyle=f"arc3,rad={bend}",
            color=_POSITIVE if score >= 0 else _NEGATIVE,
            linestyle=_INPUTS.get(receiver[-1], "-")[0],
            linewidth=0.3 + 3.5 * strength,
            alpha=0.25 + 0.7 * strength,
        )
        axes.add_patch(arrow)
    axes.set(xlim=(0, 1), ylim=(-0.5, levels - 0.5))
    axes.set_axis_off()
    _edge_legend(axes)
    style.title(
        axes,
        f"{len(result.edges):,} edges, with a faithfulness of {result.faithfulness:.0%} "
        f"(metric: {result.metric_name})",
    )
    caption = "Edges run upwards, and a wider one has a larger score."
    if len(edges) < len(result.edges):
        caption += f" Only the {len(edges)} largest are drawn."
    return style.captioned(figure, caption)


def _layout(edges: Sequence[tuple[str, str]]) -> tuple[dict[str, tuple[float, float]], int]:
    """Return each node's place, and the number of rows. A row is one layer's heads, or its MLP."""
    nodes = {EMBED, LOGITS, *(node_of(name) for edge in edges for name in edge)}
    rows: dict[tuple[float, bool], list[str]] = {}
    for node in sorted(nodes, key=lambda name: (len(name), name)):
        layer = {EMBED: -1, LOGITS: np.inf}.get(node) or int(node[1:].partition(".")[0])
        rows.setdefault((layer, node[0] == "m"), []).append(node)
    places: dict[str, tuple[float, float]] = {}
    for level, key in enumerate(sorted(rows)):
        row = rows[key]
        # The MLPs stand on the right, the attention heads on the left, and the two ends between.
        xs = np.linspace(0, 0.72, len(row) + 2)[1:-1] + 0.04 * (level % 3 - 1)
        if row[0][0] != "a":
            xs = np.array([0.82 if row[0][0] == "m" else 0.6])
        places |= {node: (float(x), float(level)) for node, x in zip(row, xs, strict=True)}
    return places, len(rows)


def _edge_legend(axes: Axes) -> None:
    handles = [
        Line2D([], [], color=_POSITIVE, label="positive score"),
        Line2D([], [], color=_NEGATIVE, label="negative score"),
        *(
            Line2D([], [], color="0.3", ls=dashes, label=label)
            for dashes, label in _INPUTS.values()
        ),
    ]
    axes.legend(handles=handles, frameon=False, fontsize=8, loc="upper left")


def _bars(names: Sequence[str], values: np.ndarray, label: str) -> Figure:
    figure, [[axes]] = style.panels(1, 1, 0.8 + 0.17 * len(names))
    axes.barh(range(len(names)), values, color=np.where(values >= 0, _POSITIVE, _NEGATIVE).tolist())
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set(xlabel=label, ylim=(len(names) - 0.4, -0.6))
    axes.grid(False, axis="y")
    axes.axvline(0, color="0.3", linewidth=0.8)
    return figure
