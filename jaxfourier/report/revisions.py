"""Makes the figure and the table of the last digit's periods over the revisions of a model."""

from dataclasses import asdict
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from jaxfourier.report.data.document import Document
from jaxfourier.report.figures import style
from jaxfourier.studies.revisions import EMBEDDING_SITE, Revisions

REVISIONS = "revisions"
CAPTION = (
    "The periods that carry the last digit, over the revisions. A filled marker stands out: in the "
    "embedding it is an outlier, and in a module it is above its baseline and follows the answer."
)
_TITLES = {EMBEDDING_SITE: "Number embedding", "attn": "Attention", "mlp": "MLPs"}


def revisions_document(found: Revisions) -> Document:
    return Document(asdict(found), partial(_table, found), partial(draw_revisions, found))


def draw_revisions(found: Revisions) -> Figure | None:
    """Draw each period's strength and the accuracy by revision. Return None if there is neither."""
    sites = list(dict.fromkeys(feature.site for feature in found.features))
    has_accuracy = None not in found.accuracy
    if not sites and not has_accuracy:
        return None
    figure, panels = style.panel_list(len(sites) + has_accuracy, 2, 3.0)
    x = np.array(found.steps or range(len(found.revisions)))
    for site, axes in zip(sites, panels, strict=False):
        site_features = [feature for feature in found.features if feature.site == site]
        for index, feature in enumerate(site_features):
            y = np.array(feature.strength)
            colour = style.other_colour(index)
            marker = style.MARKERS[index]
            label = f"period {feature.period:.3g}"
            axes.plot(x, y, marker=marker, mfc="w", lw=1, label=label, color=colour, ms=5)
            axes.plot(x[feature.stands_out], y[feature.stands_out], marker, color=colour, ms=5)
        denominator = "high-band median" if site == EMBEDDING_SITE else "baseline"
        axes.set(ylabel=f"Magnitude ÷ {denominator}", ylim=(0, None))
        style.title(axes, _TITLES[site])
    if has_accuracy:
        panels[-1].plot(x, np.array(found.accuracy, float), "o-", color="0.25", ms=4, lw=1)
        style.percent_axis(panels[-1], "Accuracy")
        style.title(panels[-1], "The task")
    for axes in panels:
        if found.steps:
            linear_limit = 10 ** int(np.log10(x[x > 0].min()))
            axes.set_xscale("symlog", linthresh=linear_limit)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.set(xlabel="Step", xlim=(0.8 * x[0] or -linear_limit / 5, 1.3 * x[-1]))
        else:
            names = list(map(style.short, found.revisions))
            axes.set_xticks(x, names, rotation=30, ha="right", parse_math=False)
            axes.set_xlabel("Revision")
    if sites:
        figure.legend(*panels[0].get_legend_handles_labels(), **style.ABOVE, ncols=5)
    return figure


def _table(revisions: Revisions) -> pd.DataFrame:
    columns = {
        "revision": revisions.revisions,
        "step": revisions.steps,
        "accuracy": revisions.accuracy,
    }
    frames = [pd.DataFrame(columns | asdict(feature)) for feature in revisions.features]
    return pd.concat(frames or [pd.DataFrame(columns)], ignore_index=True)
