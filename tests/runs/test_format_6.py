"""An unfinished run with a loss on the sequence, made longer. Never rewrite it or its values."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxfourier
from tests.support import saved_steps

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "format-6-expected.json").read_text())


def test_it_loads_resumes_and_keeps_its_former_last_step(tmp_path):
    folder = shutil.copytree(HERE / "format-6", tmp_path / "format-6")
    logits = jaxfourier.load(folder).logits([[3, 5, 7]])[0, -1]
    np.testing.assert_allclose(logits, EXPECTED["logits"], atol=1e-5)
    [run] = jaxfourier.sweep(folder / "study.toml", folder, report=False)["runs"]
    assert run["test_loss"] == pytest.approx(EXPECTED["test_loss"], rel=1e-3)
    assert saved_steps(folder / "main/seed-0") == [0, 3, 18]
