"""Add the training curves of run folders to a preset's table in the docs, and redraw its figure.

    python -m scripts.record_curves wide runs/wide

The larger presets take days on a CPU, so their seeds are trained at different times. Rows of other
seeds stay in docs/curves/PRESET.csv, and a seed that is in a given folder replaces its old rows.
"""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import jaxfourier
from jaxfourier.report.figures import style

DOCS = Path(__file__).parents[1] / "docs"
COLUMNS = ["arm", "seed", "epoch", "train_loss", "val_loss", "val_accuracy"]


def merge(recorded: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """Return both tables' curves. For a run that is in both, the new curve is taken."""
    old_runs, new_runs = (table.set_index(["arm", "seed"]).index for table in (recorded, new))
    curves = pd.concat([recorded[~old_runs.isin(new_runs)], new])
    return curves.sort_values(["arm", "seed", "epoch"], ignore_index=True)


def draw(curves: pd.DataFrame) -> Figure:
    figure, [[axes]] = style.panels(1, 1, 3.4)
    for index, (arm, seeds) in enumerate(curves.groupby("arm")):
        for _, run in seeds.groupby("seed"):
            [line] = axes.plot(run.epoch, run.val_accuracy, "o-", color=style.colour(index), ms=3)
        count = seeds.seed.nunique()
        line.set_label(f"{arm}, {count} seed{'s' * (count > 1)}")
    style.percent_axis(axes, "Validation accuracy")
    axes.set_xlabel("Epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("preset")
    parser.add_argument("folders", nargs="+")
    options = parser.parse_args()
    table = DOCS / "curves" / f"{options.preset}.csv"
    new = pd.concat(map(jaxfourier.metrics, options.folders))[COLUMNS]
    curves = merge(pd.read_csv(table) if table.exists() else new, new)
    table.parent.mkdir(exist_ok=True)
    curves.to_csv(table, index=False, float_format="%.6g")
    draw(curves).savefig(DOCS / "figures" / f"{options.preset}-accuracy.png")


if __name__ == "__main__":
    main()
