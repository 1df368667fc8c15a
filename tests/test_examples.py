"""The scripts that users copy."""

import calendar
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxfourier
from tests.analyses.planting import subject_with
from tests.support import GPT2, write_study

ROOT = Path(__file__).parents[1]
GREATER_THAN = ROOT.parent / "shared/data/greater_than/greater_than_data.csv"
SCRIPTS = sorted([*ROOT.glob("train/*.py"), *ROOT.glob("analysis/*.py")])


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setattr(jaxfourier, "sweep", partial(jaxfourier.sweep, report=False), raising=False)

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_scripts_use_the_public_api_alone(script):
    assert "from jaxfourier" not in script.read_text()
    assert set(re.findall(r"jaxfourier\.(\w+)", script.read_text())) <= set(jaxfourier.__all__)


def test_seed_sweep(run, finished, tmp_path):
    lines = run("train/seed_sweep.py", tmp_path, "--study", finished[0])
    expected = [[arm, seed, "finished"] for arm in ("slow", "fast") for seed in "012"]
    assert [line.split()[:3] for line in lines] == expected


def test_fine_tune(run, tiny_gpt2, tmp_path):
    [line] = run("train/fine_tune.py", tmp_path, "--model", tiny_gpt2, "--max-operand", 12)
    assert re.fullmatch(r"15 \+ 23 = \d+", line)
    assert jaxfourier.status(tmp_path)["runs"][0]["status"] == "finished"


@pytest.mark.parametrize(
    ("script", "lines", "pattern"),
    [
        ("lens", 1 + 3, r"layer 1( +[\d.]+%){3}"),
        ("embedding_spectra", 1 + 10, r"[\d. ]+"),
        ("module_spectra", 1 + 2 * 2, r"mlp +1[\d. ]+%"),
        ("head_spectra", 1 + 4, r" [01]\.[01] [\d. ]+%"),
        ("one_prompt", 1 + 2 * 2 + 1, r"Periods .* a peak at \d+"),
        ("clusters", 10, r" *\d+ numbers: [\d. ]+"),
        ("errors", 2, r"Commonest errors:( [+-]\d+ \(\d+\))+"),
        ("probes", 1 + 2, r"1( +(nan|-?[\d.]+)){3}"),
        ("helix", 1 + 3, r"layer 1( +-?[\d.]+){3}( +[\d.]+%){2}"),
        ("ablation_table", 1 + 10, r"modular +both +9( +[\d.]+%){2} +off-peak"),
    ],
)
def test_analysis_scripts(run, finished, script, lines, pattern):
    printed = run(f"analysis/{script}.py", finished[1] / "tuned/seed-0")
    assert len(printed) == lines
    assert re.fullmatch(pattern, printed[-1])


def test_own_task(run, tiny_gpt2, tmp_path):
    study = write_study(tmp_path / "study.toml", tiny_gpt2)
    [line] = run("train/own_task.py", tmp_path / "out", "--study", study, "--max-operand", 12)
    assert re.fullmatch(r"main 0 [\d.]+%", line)
    subject = jaxfourier.load(tmp_path / "out")
    assert jaxfourier.answer_errors(subject, split="train").total == 72  # Of the pairs a >= b.
    assert jaxfourier.answer_errors(subject, task="addition", split="train").total == 72


def test_own_intervention(run, finished):
    *_, last = run("analysis/own_intervention.py", finished[1] / "tuned/seed-0")
    assert re.fullmatch(r"mlp_out of layer 1: +[\d.]+%", last)


def test_grokking(run, tmp_path):
    lines = run("train/grokking.py", tmp_path, "--modulus", 29, "--shares", 0.8, "--steps", 100)
    assert re.fullmatch(r"main_train-0.8 +100 steps, test +[\d.]+%", *lines)


def test_circuit(run, grokked):
    lines = run("analysis/circuit.py", grokked)
    assert re.fullmatch(r"groks/seed-0: [\d, ]+", lines[0])
    assert re.fullmatch(r"  k = \d+: amplitude [\d.]+, from \d+ neurons", lines[1])
    assert lines[-1] == "memorises/seed-0: no Fourier circuit"


def test_logit_spectrum(run, finished):
    _, *lines = run("analysis/logit_spectrum.py", finished[1] / "tuned/seed-0")
    magnitudes = [float(line.split()[-1]) for line in lines]
    assert len(magnitudes) == 10
    assert magnitudes == sorted(magnitudes, reverse=True)


def test_own_loop(run, tmp_path):
    *_, last = run("train/own_loop.py", tmp_path / "spectra.png", "--steps", 2)
    assert re.fullmatch(r"seed 4: test accuracy [\d.]+%", last)
    assert (tmp_path / "spectra.png").stat().st_size > 10_000


def test_own_filter_gives_the_accuracies_of_ablate(run, smoke):
    *_, last = run("analysis/own_filter.py", smoke)
    _, row = jaxfourier.ablate(smoke, bands="modular", sites="mlp_out", limit=256)["rows"]
    assert last.split() == ["modular", "out", "of", "mlp_out", f"{row['accuracy']:.1%}"]


@pytest.mark.download
def test_calendar_circles_finds_a_planted_week_and_no_year(run, tmp_path):
    config = jaxfourier.TransformerConfig(50_257, 32, 16, layers=1, heads=2, mlp_width=16)
    weights = jaxfourier.Transformer(config, rngs=nnx.Rngs(0)).weights
    days = subject_with(config, weights, GPT2).encode(f" {' '.join(calendar.day_name)}")
    embedding, angles = np.array(weights["embedding"]), 2 * np.pi * np.arange(7) / 7
    embedding[days, :2] += np.column_stack([np.cos(angles), np.sin(angles)])
    planted = subject_with(config, weights | {"embedding": embedding}, GPT2)
    jaxfourier.export(planted, tmp_path / "model")
    week, _, _, year, _, sums = run("analysis/calendar_circles.py", tmp_path / "model")
    # Of the 720 orders, six go round the same circle: in steps of 1, 2 or 3, and either way.
    assert re.fullmatch(rf"days: period 7 has (99|100)% of the variance, p = {6 / 720:.4f}", week)
    assert float(year.rpartition(" ")[2]) > 0.05 and sums.startswith("  sums: accuracy")


def test_digit_features(run, tiny_gpt2, tmp_path):
    study = write_study(tmp_path / "study.toml", tiny_gpt2, task={"number_tokens": 1})
    jaxfourier.sweep(study, tmp_path / "out")
    _, *lines = run("analysis/digit_features.py", tmp_path / "out/main/seed-0")
    digits = jaxfourier.load(tmp_path / "out").number_embedding()[:10]
    power = np.square(np.abs(np.fft.fft(digits, axis=0))).sum(axis=1)
    shares = np.array([2 * power[1], 2 * power[2], power[5]]) / power[1:].sum()
    assert [line.split()[2] for line in lines] == [f"{share:.0%}" for share in shares]


@pytest.mark.download
@pytest.mark.skipif(not GREATER_THAN.exists(), reason="The authors' file is not here.")
def test_greater_than_gives_the_values_of_a_plain_pytorch_version(run):
    whole = "clean 0.8519, corrupt -0.4702"
    assert run("analysis/greater_than.py", GREATER_THAN, "--rows", 32) == [
        f"EAP: {whole}, circuit 0.7500 with 157 of 32,491 edges; the largest score is 0.1702, m10 "
        "to logits",
        f"EAP-IG: {whole}, circuit 0.7906 with 150 of 32,491 edges; the largest score is 1.1054, "
        "embed to m0",
    ]


def test_period_circuits(run, smoke, tmp_path):
    options = "--out", tmp_path, "--limit", 64, "--das-layers", -1, "--das-steps", 2
    *_, agreement = run("analysis/period_circuits.py", smoke, smoke, *options)
    assert agreement.split() == ["low", "1.0", "1.0"]  # A model agrees with itself.
    low = pd.read_csv(tmp_path / "circuits.csv").iloc[2]
    assert low.faithfulness >= 0.9 and low.edges < low.of
    assert len(pd.read_csv(tmp_path / "edges-0-low.csv")) == low.edges
