"""Checkpoints in shards. Two processes wrote this folder: never rewrite it or its values."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxfourier
from jaxfourier.runs.checkpoints import Checkpoints
from tests.support import read_json

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "format-2-expected.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(HERE / "format-2", tmp_path / "format-2")


def test_it_loads_and_resumes(folder):
    logits = jaxfourier.load(folder).number_logits(["3+5="])[0, ::50]
    np.testing.assert_allclose(logits, EXPECTED["logits"], atol=1e-5)
    [run] = jaxfourier.sweep(folder / "study.toml", folder, report=False)["runs"]
    assert run["test_loss"] == pytest.approx(EXPECTED["resumed_test_loss"], rel=1e-3)
    assert read_json(folder / "manifest.json")["format"] == 8


def test_a_missing_file_or_a_changed_bit_in_any_is_noticed(folder):
    checkpoints = Checkpoints(folder / "main/seed-0/checkpoints")
    paths = sorted((checkpoints.path / "6").iterdir())
    assert len(paths) == 7
    for path in paths:
        content = path.read_bytes()
        changed = bytearray(content)
        changed[len(content) // 2] ^= 1
        path.unlink()
        for _ in range(2):
            with pytest.raises(jaxfourier.InputError, match="missing or damaged"):
                checkpoints.restore_weights(6), checkpoints.restore(6).optimizer
            path.write_bytes(changed)
        path.write_bytes(content)
