"""The tutorial and the Python in the docs, on a small run folder in place of the desk study."""

import json
import re
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]


def test_the_notebook_runs_to_its_circuit(smoke, tmp_path):
    cells = json.loads((ROOT / "docs/tutorial.ipynb").read_text("utf-8"))["cells"]
    first, *others = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    names = {}
    exec(first, names)
    assert names.keys() == {"__builtins__", "FOLDER", "ARM"}

    names |= {"FOLDER": shutil.copytree(smoke, tmp_path / "desk"), "ARM": "scratch"}
    plt.switch_backend("agg")
    try:
        for source in others:
            exec(source, names)
    finally:
        plt.close("all")
    assert names["documents"]["knockout"]["failures"] == {}
    assert names["seeds"]["removed"].tolist() == ["period 2", "period 5", "control"]

    written = pd.read_csv(tmp_path / "wordings.csv")
    by_wording = names["by_wording"].set_index("value")
    assert by_wording["count"].to_dict() == written.wording.value_counts().to_dict()
    trained = written[written.wording == "as in training"]
    given = names["subject"].number_logits(trained.prompt.tolist()).argmax(axis=1)
    assert by_wording.accuracy["as in training"] == pytest.approx((given == trained.answer).mean())

    top_edges = names["edges"].to_frame().head(names["circuit"].top)
    assert {*names["circuit"].edges} <= {*zip(top_edges.sender, top_edges.receiver, strict=True)}
    assert names["curve"].faithfulness[-1] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_on_a_page_runs(page, smoke, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/desk").symlink_to(smoke)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    names = {}
    exec("\n".join(blocks).replace('"frozen"', '"scratch"'), names)
    assert list(tmp_path.glob("*.pdf"))
    assert not any(entry.get("failures") for entry in names.get("found", {}).values())
