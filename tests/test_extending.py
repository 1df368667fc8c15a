"""docs/extending.md, done as it says: its code, and no other change."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import optax
import pandas as pd
import pytest

import jaxfourier
from jaxfourier.analyses.core.table import ANALYSES
from jaxfourier.models.embedding.edits import EDITS
from jaxfourier.report.views import VIEWS
from jaxfourier.tasks.table import TASKS
from jaxfourier.training.step.optimizers import OPTIMIZERS
from tests.support import invoke, prepare, read_checkpoint, rewind, write_study

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text("utf-8")


@pytest.fixture(autouse=True)
def extended():
    with (
        mock.patch.dict(ANALYSES),
        mock.patch.dict(VIEWS),
        mock.patch.dict(TASKS),
        mock.patch.dict(OPTIMIZERS),
    ):
        exec(
            "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), {"__name__": "builtins"}
        )
        yield


@pytest.mark.renders
def test_an_analysis_gets_its_option_its_files_its_means_and_its_figure(finished, tmp_path):
    printed = invoke(
        "analyze", finished[1], "--arm=tuned", "--only=norms", "--out", tmp_path
    ).stdout
    assert 'norms: "norm": [' in printed

    expected = []
    for seed in (0, 1):
        subject = jaxfourier.load(finished[1], "tuned", seed)
        prompts, _ = jaxfourier.examples(subject)
        sites = [("embed", 0), ("resid", 0), ("resid", 1)]
        states = np.array([subject.states(prompts, *site) for site in sites])
        expected.append(np.linalg.norm(states, axis=-1).mean(axis=1))
    [arm] = json.loads((tmp_path / "results/norms.json").read_text())["arms"]
    np.testing.assert_allclose([seed["norm"] for seed in arm["seeds"]], expected, rtol=1e-4)
    runs, means = (pd.read_csv(tmp_path / f"results/norms{end}.csv") for end in ("", "-arms"))
    assert runs["after_layer"].tolist() == [-1, 0, 1] * 2
    np.testing.assert_allclose(runs["norm"], np.ravel(expected), rtol=1e-4)
    np.testing.assert_allclose(means["norm_mean"], np.mean(expected, axis=0), rtol=1e-4)
    assert (tmp_path / "figures/norms.png").exists()
    assert '<img alt="norms"' in (tmp_path / "report.html").read_text("utf-8")


def test_without_a_view_it_is_a_table_on_the_page(finished, tmp_path):
    del VIEWS["norms"]
    jaxfourier.analyze(finished[1], tmp_path, only=["norms"], arm="tuned")
    assert "<th>norm_mean</th>" in (tmp_path / "report.html").read_text("utf-8")


def test_a_task_is_trained_analysed_and_asked(tiny_gpt2, tmp_path):
    study = write_study(tmp_path / "study.toml", tiny_gpt2, task={"name": "maximum"})
    [run] = jaxfourier.sweep(study, tmp_path / "out", report=False)["runs"]
    subject = jaxfourier.load(tmp_path / "out")
    prompts, answers = jaxfourier.examples(subject, split="train")
    assert [max(map(int, re.findall(r"\d+", text))) for text in prompts] == answers.tolist()
    assert jaxfourier.answer_errors(subject).loss == pytest.approx(run["test_loss"], rel=1e-4)
    asked = jaxfourier.ask(subject, tmp_path / "answers.jsonl")
    assert (asked["task"], asked["accuracy"]) == ("maximum", pytest.approx(run["test_accuracy"]))


def test_an_optimiser_is_planned_sharded_saved_and_resumed(tiny_gpt2, tmp_path):
    changes = {"train": {"optimizer": "signum", "lr": 1e-3}, "checkpoints": {"keep_every_steps": 5}}
    study = write_study(
        tmp_path / "study.toml", tiny_gpt2, layout={"data": 2, "shard": True}, **changes
    )
    [group] = jaxfourier.plan(study)["groups"]
    assert group["checkpoint_bytes"] == pytest.approx(8 * group["parameters"], abs=16)

    summary = jaxfourier.sweep(study, tmp_path / "whole", report=False)
    run = shutil.copytree(tmp_path / "whole", tmp_path / "cut") / "main/seed-0"
    before, after = (read_checkpoint(run, step)["weights"]["positions"] for step in (0, 5))
    steps = np.abs(after - before).max() / 1e-3
    assert steps == pytest.approx(1 + 0.9 + 0.8 + 0.7 + 0.6, rel=0.01)  # A sign times each rate.

    expected = read_checkpoint(run, 10)
    rewind(run, 5)
    assert jaxfourier.sweep(study, tmp_path / "cut", report=False) == summary
    np.testing.assert_equal(read_checkpoint(run, 10), expected)


def test_the_fused_adamw_is_optaxs_even_for_a_run_that_stands_still(tiny_gpt2, tmp_path):
    OPTIMIZERS["optax"] = lambda hyper: optax.adamw(
        hyper.learning_rate, *hyper.betas, hyper.eps, weight_decay=hyper.weight_decay
    )
    arms = {
        f"{name}-{epochs}": {"train": {"optimizer": name, "epochs": epochs, "eval_every_steps": 7}}
        for name in ("adamw", "optax")
        for epochs in (1, 2)
    }
    layout = {"data": 2, "runs_per_device": 2}
    study = write_study(tmp_path / "study.toml", tiny_gpt2, arms=arms, layout=layout)
    runs = jaxfourier.sweep(study, tmp_path / "out", report=False)["runs"]
    losses = [run["test_loss"] for run in runs]
    assert losses[2:] == pytest.approx(losses[:2], rel=1e-4)


def test_a_name_with_no_entry_is_refused(tiny_gpt2):
    with pytest.raises(jaxfourier.InputError, match="adafactor, signum"):
        prepare(tiny_gpt2, train={"optimizer": "adam"})
    with mock.patch.dict(EDITS), pytest.raises(jaxfourier.InputError, match="edit 'shuffle'"):
        del EDITS["shuffle"]
        prepare(tiny_gpt2, embedding={"edits": [{"shuffle": True}]})
