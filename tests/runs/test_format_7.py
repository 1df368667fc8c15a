"""An unfinished run of a symmetric custom task. Never rewrite it or its values."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxfourier

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "format-7-expected.json").read_text())


def test_it_loads_with_its_split_and_resumes(tmp_path):
    folder = shutil.copytree(HERE / "format-7", tmp_path / "format-7")
    subject = jaxfourier.load(folder)
    assert jaxfourier.examples(subject)[0] == EXPECTED["test_prompts"]
    np.testing.assert_allclose(subject.number_logits(["1 2"])[0, :6], EXPECTED["logits"], atol=1e-5)
    [run] = jaxfourier.sweep(folder / "study.toml", folder, report=False)["runs"]
    assert run["test_loss"] == pytest.approx(EXPECTED["test_loss"], rel=1e-3)
