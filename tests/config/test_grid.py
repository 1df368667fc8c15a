import csv
import json
import tomllib

import pytest
import tomli_w

import jaxfourier
from jaxfourier import InputError
from jaxfourier.analyses.core.seed_statistics import Spread
from jaxfourier.config.study import parse_study
from jaxfourier.config.study_file import read_study
from jaxfourier.report.figures.grid_figure import draw_grid
from jaxfourier.report.html.page import write_report
from jaxfourier.runs.folder import RunFolder
from jaxfourier.studies.analysing import Analyses
from jaxfourier.studies.contrasts import GridRow
from jaxfourier.studies.study_results import study_results
from tests.support import snapshot, task_data, write_study

STUDY = """
train.epochs = 3
[grid]
"train.lr" = [1e-3, 2.5e-5]
model.width = [64]
[arms.frozen]
train.lr = 0.5
[arms.scratch]
grid.train.lr = [1]
grid.task.split.train_fraction = [0.25, 1.0]
"""


def test_each_arm_is_crossed_with_the_grid():
    study = parse_study(tomllib.loads(STUDY))
    assert {name: arm.train.lr for name, arm in study.arms.items()} == {
        "frozen_width-64_lr-0.001": 1e-3,
        "frozen_width-64_lr-2.5e-05": 2.5e-5,
        "scratch_width-64_train_fraction-0.25_lr-1": 1,
        "scratch_width-64_train_fraction-1_lr-1": 1,
    }
    assert {(arm.train.epochs, arm.model.width) for arm in study.arms.values()} == {(3, 64)}
    assert list(study.select(["frozen"])) == list(study.arms)[:2]
    assert parse_study(study.to_table()) == study


def test_an_override_finds_a_quoted_key(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    study = read_study(tmp_path / "study.toml", {"grid.train.lr": [0.1]})
    assert [arm.train.lr for arm in study.select("frozen").values()] == [0.1]


def test_any_value_gives_a_folders_name():
    grid = {"task.templates": [["{a}/{b}"], ["{a}?{b}"]], "model.base": ["../a/gpt2", "é"]}
    assert len(parse_study({"grid": grid}).arms) == 4


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"lr": [1]}, "Did you mean 'train.lr'"),
        ({"train": [{"lr": 1}]}, "such as 'train.epochs'"),
        ({"train.lr": 0.1}, "must be a list"),
        ({"train.lr": []}, "must be a list"),
        ({"train.lr": [1, 1.0]}, "repeated"),
        ({"train.lr": [0.1, -1]}, r"grid\.train\.lr: should be greater than 0"),
        ({"seeds": [0, 1]}, "needs no grid"),
        ([1], "must be a table"),
        ({f"train.{key}": [*range(1, 999)] for key in ("lr", "eps", "epochs")}, "limit is 1,000"),
    ],
)
def test_a_bad_grid_is_explained(tmp_path, grid, message):
    (tmp_path / "study.toml").write_text(tomli_w.dumps({"grid": grid}))
    with pytest.raises(InputError, match=message):
        jaxfourier.plan(tmp_path / "study.toml")


def test_a_grid_hides_no_misplaced_value():
    with pytest.raises(InputError, match="train: should be a table"):
        jaxfourier.plan("smoke", overrides={"train": 3, "grid.train.lr": [1e30]})


def test_a_fraction_of_the_data_is_a_subset_and_keeps_the_other_splits():
    def pairs(split, share):
        task = {"max_operand": 12, "split": {"train_fraction": share}}
        return task_data(task, split).operands.tolist()

    assert pairs("train", 0.5) == pairs("train", 1)[:36]
    assert pairs("validation", 0.5) == pairs("validation", 1)
    assert pairs("test", 0.5) == pairs("test", 1)


def test_a_wider_grid_trains_only_its_new_points_and_is_compared(tiny_gpt2, tmp_path):
    grid = {"train.lr": [1e-2, 1e30], "train.weight_decay": [0, 1]}
    study, out = write_study(tmp_path / "study.toml", tiny_gpt2, grid=grid), tmp_path / "out"
    jaxfourier.sweep(study, out, report=False)
    before = snapshot(out / "main_lr-0.01_weight_decay-1")
    runs = jaxfourier.sweep(
        study, out, overrides={"grid.train.lr": [1e-4, 1e-2, 1e30]}, report=False
    )
    assert len(runs["runs"]) == 6
    assert (out / "main_lr-1e30_weight_decay-0").exists()
    assert snapshot(out / "main_lr-0.01_weight_decay-1") == before
    assert jaxfourier.sweep(out / "study.toml", out, report=False) == runs
    assert len(jaxfourier.embeddings(out / "main_lr-0.01_weight_decay-1")["models"]) == 1

    write_report(out / "report.html", "grid", Analyses(), study_results(RunFolder(out)))
    rows = json.loads((out / "results/grid.json").read_text())["rows"]
    assert [row["values"]["train.lr"] for row in rows[4:]] == [1e30, 1e30]
    scores = [(-row["val_accuracy"]["mean"], row["val_loss"]["mean"]) for row in rows[:4]]
    assert scores == sorted(set(scores))
    lines = list(csv.DictReader((out / "results/grid.csv").read_text().splitlines()))
    assert [float(line["train.lr"]) for line in lines] == [at["values"]["train.lr"] for at in rows]
    opening = (out / "report.html").read_text("utf-8").partition("<details")[0]
    assert "Validation accuracy at each point of the grid" in opening
    assert f"train.lr = {rows[0]['values']['train.lr']}<" in opening
    assert "Only 4 of the 6 runs have finished" in opening


def test_a_grid_of_numbers_and_a_word_is_drawn():
    score = Spread(0.5, None)
    rows = [
        GridRow(str(size), "main", {"train.batch_size": size}, 1, 1, *[score] * 4)
        for size in ("full", 64, 8)
    ]
    [axes] = draw_grid(rows).axes
    assert [label.get_text().strip('"') for label in axes.get_xticklabels()] == ["8", "64", "full"]
