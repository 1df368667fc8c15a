import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import jaxfourier
from jaxfourier.cli.commands import app
from tests.analyses.planting import save_embedding
from tests.support import NUMBER_IDS, save_tiny_gpt2

# Period 2 comes and goes before it stays.
PLANTED = {"step0": [], "step8": [2], "step64": [5], "step1000": [5, 2]}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    for name, periods in PLANTED.items():
        model = save_tiny_gpt2(root / name)
        with torch.no_grad():
            for column, period in enumerate(periods):
                wave = torch.cos(2 * np.pi * torch.arange(len(NUMBER_IDS)) / period)
                model.transformer.wte.weight[NUMBER_IDS, column] += wave
        model.save_pretrained(root / name)
    return root


def test_the_onset_is_the_revision_from_which_a_period_stays(checkpoints):
    found = jaxfourier.embeddings(checkpoints, revision=sorted(PLANTED))
    assert found["revisions"]["steps"] == [0, 8, 64, 1000]
    onsets = {it["period"]: it["onset"] for it in found["revisions"]["features"] if it["onset"]}
    assert onsets == {5: "step64", 2: "step1000"}
    alone = jaxfourier.embeddings(checkpoints, revision="step64")["models"][0]
    assert found["models"][2] == alone | {"name": f"{checkpoints}@step64"}
    assert jaxfourier.plot(found).axes[0].get_xlabel() == "Step"


def test_analyze_adds_the_modules_and_the_accuracy(checkpoints, tmp_path):
    flags = ["--revision", "step1000,step0", "--only", "embeddings,errors,spectra", "--limit", "9"]
    said = CliRunner().invoke(app, ["analyze", str(checkpoints), *flags, "--out", str(tmp_path)])
    assert "stands out from" in said.stdout
    opening = (tmp_path / "report.html").read_text("utf-8").partition("<details")[0]
    assert "In the embedding, these stand out: periods 2 and 5 from step1000 on." in opening
    found, errors = (
        json.loads((tmp_path / f"results/{name}.json").read_text())
        for name in ("revisions", "errors")
    )
    assert found["accuracy"] == [arm["seeds"][0]["accuracy"] for arm in errors["arms"]]
    assert [it["site"] for it in found["features"][::5]] == ["embedding", "attn", "mlp"]


def test_a_mistyped_revision_is_refused_first(checkpoints):
    for function in (jaxfourier.embeddings, jaxfourier.analyze):
        with pytest.raises(jaxfourier.InputError, match="Did you mean 'step64'"):
            function(checkpoints, revision=["step0", "step65"])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("checkpoint-100,checkpoint-20", ["checkpoint-20", "checkpoint-100"]),
        (["stage1-step90-tokens3B", "stage1-step7-tokens1B"], None),
        (["stage1-step90", "stage2-step7"], ["stage1-step90", "stage2-step7"]),
        (["9f3ab12", "3c77d01"], ["9f3ab12", "3c77d01"]),
        (["900", "30"], None),
        (["step9", "step1", "main"], ["step9", "step1", "main"]),
    ],
)
def test_revisions_are_ordered_only_by_steps_that_compare(tmp_path, given, expected):
    expected = expected or given[::-1]
    for name in expected:
        save_embedding(tmp_path / name, np.eye(10))
    assert jaxfourier.embeddings(tmp_path, revision=given)["revisions"]["revisions"] == expected
