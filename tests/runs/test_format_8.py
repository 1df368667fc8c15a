"""An unfinished run on files that no longer exist. Never rewrite it or its values."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxfourier

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "format-8-expected.json").read_text())


def test_it_loads_with_its_problems_and_resumes(tmp_path):
    folder = shutil.copytree(HERE / "format-8", tmp_path / "format-8")
    subject = jaxfourier.load(folder)
    prompts, answers = jaxfourier.examples(subject)
    assert [prompts, answers.tolist()] == EXPECTED["test_problems"]
    logits = subject.logits([subject.encode("1+2=")])
    np.testing.assert_allclose(logits[0, -1, :6], EXPECTED["logits"], atol=1e-5)
    [run] = jaxfourier.sweep(folder / "study.toml", folder, report=False)["runs"]
    assert run["test_loss"] == pytest.approx(EXPECTED["test_loss"], rel=1e-3)
    assert run["leaked_test_prompts"] == 1
