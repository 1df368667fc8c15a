import numpy as np
import pytest

import jaxfourier
from tests.analyses.planting import save_embedding
from tests.support import GPT2


@pytest.mark.download
def test_the_exact_spectra_of_gpt2():
    [bare] = jaxfourier.embeddings(GPT2)["models"]
    assert (bare["name"], bare["count"], len(bare["outliers"])) == (GPT2, 521, 10)
    for spectrum, size, magnitudes, median in (
        (bare, 520, [9.9929, 9.0184, 7.4568, 7.2362, 5.3209], 2.1893),
        (bare["spaced"], 260, [7.1825, 5.8759, 5.5356, 5.1789, 3.2614], 1.5203),
    ):
        top = spectrum["outliers"][:5]
        assert spectrum["size"] == size
        assert [each["period"] for each in top] == pytest.approx([5, 10, 2.5, 2, 10 / 3])
        assert [each["magnitude"] for each in top] == pytest.approx(magnitudes, abs=6e-5)
        assert spectrum["high_band_median"] == pytest.approx(median, abs=6e-5)


def test_outliers_come_from_the_high_band_alone(tmp_path):
    angles = 2 * np.pi * np.arange(521)[:, None] / np.array([13, 4, 10.4])
    rows = np.cos(angles) * [9, 2, 1]
    [found] = jaxfourier.embeddings(save_embedding(tmp_path, rows, rows[:5]))["models"]
    assert [each["period"] for each in found["outliers"][:2]] == [4, 10.4]
    assert found["outliers"][0]["magnitude"] == pytest.approx(2 * np.sqrt(260))
    assert found["spaced"] is None


def test_a_run_folder_gives_each_run(finished):
    models = jaxfourier.embeddings(finished[1] / "scratch", finished[1] / "tuned/seed-1")["models"]
    assert [each["name"] for each in models] == ["scratch/seed-0", "scratch/seed-1", "tuned/seed-1"]
    assert (models[0]["count"], models[0]["spaced"]["size"]) == (81, 10)
