"""Draws results by attention head: patterns, direct contributions, patching and ablation."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxfourier.analyses.circuits.head_patching import HeadPatching
from jaxfourier.analyses.circuits.logit_attribution import LogitAttribution
from jaxfourier.analyses.circuits.patterns import AttentionPatterns
from jaxfourier.report.figures import style

_MOST_PATTERNS = 12
_MOST_TOKENS = 40
_MOST_ROWS = 24
_METHODS = {
    "denoise": "Clean values in the corrupt prompts",
    "noise": "Corrupt values in the clean prompts",
    "zero": "Ablation to zero",
    "mean": "Ablation to the mean",
    "resample": "Ablation to another problem's value",
}


def draw_patterns(result: AttentionPatterns) -> Figure:
    # Many heads rest on the first token or on the query's own, and those show the least.
    elsewhere = np.tril(result.pattern, -1)[..., 1:].sum(axis=(1, 2))
    shown = np.sort(np.argsort(-elsewhere, kind="stable")[:_MOST_PATTERNS])
    tokens = result.tokens[-_MOST_TOKENS:]
    columns = 4 if len(tokens) <= 14 else 2
    figure, panels = style.panel_list(len(shown), columns, min(5, 8.4 / min(columns, len(shown))))
    for index, axes in zip(shown, panels, strict=True):
        pattern = result.pattern[index, -len(tokens) :, -len(tokens) :]
        image = axes.imshow(pattern, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
        axes.grid(False)
        _label_tokens(axes, tokens)
        axes.set_yticks(range(len(tokens)), _token_labels(tokens), fontsize=7, parse_math=False)
        style.title(axes, result.heads[index])
    own_panels = [axes for axes in panels if axes.figure is panels[0].figure]
    panels[0].figure.colorbar(image, ax=own_panels, label="Attention", shrink=0.8, aspect=30)
    caption = "Each row is a query, and shows how much it attends to the key in each column."
    if len(shown) < len(result.heads):
        caption += (
            f" Of {len(result.heads)} attention heads, these {len(shown)} attend most to tokens "
            "other than the first and the query's own."
        )
    if len(tokens) < len(result.tokens):
        caption += f" Only the last {len(tokens)} of {len(result.tokens)} tokens are shown."
    return style.captioned(figure, caption)


def draw_logit_attribution(result: LogitAttribution) -> Figure:
    figure, [[by_head, by_layer]] = style.panels(1, 2, 3.2)
    _head_map(by_head, result.heads, "Contribution")
    style.title(by_head, "Attention heads")
    layers = np.arange(len(result.mlps))
    attention = result.heads.sum(axis=1) + result.attention_biases
    for index, values in enumerate((attention, result.mlps)):
        colour, label = style.other_colour(index), style.MODULES[index]
        by_layer.bar(layers + 0.4 * index - 0.2, values, 0.4, color=colour, label=label)
    by_layer.axhline(0, color="0.3", linewidth=0.8)
    by_layer.set(xlabel="Layer", ylabel="Contribution")
    by_layer.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    by_layer.legend(frameon=False)
    style.title(by_layer, "Whole modules")
    return style.captioned(
        figure,
        f"Direct contributions to the metric ({result.metric_name}), which is {result.logit:.3g} "
        f"on average over {result.prompts:,} prompts. The embedding adds {result.embedding:.3g}, "
        f"and the biases of the output add {result.output_bias:.3g}.",
    )


def draw_head_patching(result: HeadPatching) -> Figure:
    effect, label = result.effect, f"Change of {result.metric_name}"
    figure, [[axes]] = style.panels(1, 1, 4.2 if effect.ndim == 3 else 3.4)
    if effect.ndim == 1:
        axes.bar(range(len(effect)), effect, color=style.other_colour(1))
        axes.set(xlabel="Layer", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    elif not result.tokens:
        _head_map(axes, effect, label)
    else:
        _position_map(axes, effect[..., -_MOST_TOKENS:], result.tokens[-_MOST_TOKENS:], label)
    style.title(axes, f"{_METHODS[result.method]}, at the site {result.site}")
    corrupt = "" if np.isnan(result.corrupt) else f", and {result.corrupt:.3g} on the corrupt ones"
    return style.captioned(
        figure,
        f"Means over {result.prompts:,} prompts. Without a change, the metric is "
        f"{result.clean:.3g} on the clean prompts{corrupt}.",
    )


def _head_map(axes: Axes, values: np.ndarray, label: str) -> None:
    style.signed_heatmap(axes, values, 0, label, np.abs(values).max())
    axes.set_xlabel("Attention head")
    axes.xaxis.set_major_locator(MaxNLocator(nbins=16, integer=True, min_n_ticks=1))


def _position_map(axes: Axes, effect: np.ndarray, tokens: Sequence[str], label: str) -> None:
    """Draw a row for each layer, or for each of the attention heads with the largest effects."""
    rows = effect.reshape(-1, effect.shape[-1])
    shown = np.arange(len(rows))
    if effect.ndim == 3:
        shown = np.sort(np.argsort(-np.abs(rows).max(axis=1), kind="stable")[:_MOST_ROWS])
    style.signed_heatmap(axes, rows[shown], 0, label, np.abs(rows).max())
    if effect.ndim == 3:
        names = ["a{}.h{}".format(*divmod(row, effect.shape[1])) for row in shown]
        axes.set_yticks(range(len(shown)), names, fontsize=8)
        is_all = len(shown) == len(rows)
        axes.set_ylabel("Attention head" if is_all else "Attention heads with the largest effects")
    _label_tokens(axes, tokens)
    axes.set_xlabel("Position from the end, with the tokens of one prompt")


def _label_tokens(axes: Axes, tokens: Sequence[str]) -> None:
    labels = _token_labels(tokens)
    axes.set_xticks(range(len(tokens)), labels, rotation=90, fontsize=7, parse_math=False)


def _token_labels(tokens: Sequence[str]) -> list[str]:
    return [style.short(repr(token), 14) for token in tokens]
