import pandas as pd

from scripts import record_curves


def test_a_new_curve_replaces_only_that_of_its_own_run():
    def curves(*rows):
        return pd.DataFrame(rows, columns=["arm", "seed", "epoch", "val_accuracy"])

    recorded = curves(("frozen", 0, 1, 0.1), ("scratch", 0, 1, 0.2), ("scratch", 0, 2, 0.3))
    merged = record_curves.merge(recorded, curves(("scratch", 0, 1, 0.4), ("frozen", 1, 1, 0.5)))
    assert merged.val_accuracy.tolist() == [0.1, 0.5, 0.4]
    [axes] = record_curves.draw(merged).axes
    assert axes.get_legend_handles_labels()[1] == ["frozen, 2 seeds", "scratch, 1 seed"]
