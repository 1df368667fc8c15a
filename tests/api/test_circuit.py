"""`circuit` and the report, on trained runs."""

import csv
import json
import re
import shutil

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxfourier
from jaxfourier.analyses.modular.history import read_curve
from jaxfourier.cli.commands import app
from jaxfourier.runs.run import Metrics
from tests.circuits import TINY_GROKKING, planted, save

WITHOUT_CIRCUIT = ["loss", "spectra", "neurons", "attention", "logits", "progress"]
FIGURES = [*WITHOUT_CIRCUIT, "maps", "terms", "cancellation"]


@pytest.fixture(scope="module")
def runs(grokked):
    return json.loads((grokked / "results/circuit.json").read_text())["runs"]


def test_grokked_seeds_have_a_circuit_and_a_memoriser_has_none(runs):
    *groks, memorises = runs
    assert [run["answers"][0]["verdict"] == "none" for run in runs] == [False, False, True]
    assert all(run["mechanism"]["logit_fit"]["explained"] > 0.8 for run in groks)
    assert (memorises["train_accuracy"], memorises["key_frequencies"]) == (1, [])
    assert "has only memorised" in memorises["answers"][0]["text"]
    assert memorises["progress"][-1]["restricted_loss"] is None


def test_progress_ends_at_the_runs_own_scores(grokked, runs):
    run, summary = runs[0], jaxfourier.status(grokked)["runs"][0]
    first, *_, last = run["progress"]
    saved = [int(path.name) for path in grokked.glob("groks/seed-0/checkpoints/*") if path.is_dir()]
    assert [at["step"] for at in run["progress"]] == sorted(saved)
    assert last["test_loss"] == pytest.approx(summary["test_loss"], rel=0.05)  # Less the = logit.
    assert last["restricted_loss"] == pytest.approx(
        run["mechanism"]["ablations"]["keep_key"]["loss"], rel=1e-3
    )
    assert last["restricted_loss"] < 0.1 < 1 < first["restricted_loss"]
    assert last["embedding_gini"] > 2 * first["embedding_gini"]
    assert last["readout_spectrum"][1:] == pytest.approx(
        [at["readout_norm"] for at in run["frequencies"]]
    )
    assert run["curve"]["grokked_at"] <= run["step"] - 200


def test_the_excluded_loss_and_the_norm_against_plain_numpy(grokked, runs):
    run, train = runs[0], jaxfourier.dataset("grokking", overrides=TINY_GROKKING)
    subject = jaxfourier.load(grokked, "groks", 0, step=200)
    logits = subject.number_logits([f"{a} {b} =" for a, b in np.ndindex(29, 29)])
    spectrum = np.fft.fft2(logits.reshape(29, 29, 29), axes=(0, 1))
    for k in run["key_frequencies"]:
        spectrum[k, k] = spectrum[-k, -k] = 0
    rest = np.fft.ifft2(spectrum, axes=(0, 1)).real[*train.operands.T]
    losses = np.log(np.exp(rest).sum(axis=1)) - rest[np.arange(len(train)), train.answers]
    assert run["progress"][1]["excluded_loss"] == pytest.approx(losses.mean(), rel=1e-3)
    weights = jax.device_get(dict(subject.weights))
    norm = np.linalg.norm(np.concatenate([weight.ravel() for weight in weights.values()]))
    assert run["progress"][1]["weight_norm"] == pytest.approx(norm, rel=1e-5)


def test_the_report_draws_each_arm_and_saves_its_numbers(grokked, runs):
    names = [f"circuit-{at}" for at in FIGURES] + [f"circuit-{at}-2" for at in WITHOUT_CIRCUIT]
    assert {path.stem for path in grokked.glob("figures/*.png")} == {
        "accuracy",
        "contrasts",
        *names,
    }
    html = (grokked / "report.html").read_text()
    assert html.count("<img") == 2 + len(names)
    assert runs[0]["answers"][0]["text"].replace("'", "&#39;") in html.partition("<details")[0]
    assert runs[0]["answers"][1]["text"].replace("'", "&#39;") in html
    with (grokked / "results/circuit-neurons.csv").open() as file:
        fits = [float(line["fit"]) for line in csv.DictReader(file)]
    assert fits == [fit for run in runs for fit in run["neurons"]["fit"]]
    with np.load(grokked / "results/circuit-arrays.npz") as arrays:
        assert arrays["readout_maps"].shape == (len(runs[0]["key_frequencies"]), 2, 29, 29)
    curve = json.loads((grokked / "results/accuracy.json").read_text())["arms"][0]["curve"]
    assert curve["epochs"][-1] == max(run["step"] for run in runs[:2])


def test_the_command(grokked, runs, tmp_path):
    printed = CliRunner().invoke(app, ["circuit", str(grokked), "--seed", "1", "--json"])
    document = json.loads(printed.stdout)
    assert document["runs"] == [runs[1]]
    assert (document["accuracy"], document["key_frequencies"]) == (
        runs[1]["accuracy"],
        runs[1]["key_frequencies"],
    )

    file = save(tmp_path / "<b>.safetensors", planted(23, {3: 5, 7: 5}))
    text = CliRunner().invoke(app, ["circuit", str(file), "--out", str(tmp_path / "out")]).stdout
    assert "The key frequencies are 3, 7." in text
    assert text.isascii()
    assert "<b>" not in (tmp_path / "out/circuit.html").read_text()


def test_an_earlier_step_and_a_damaged_checkpoint(grokked, tmp_path, caplog):
    out = shutil.copytree(grokked, tmp_path / "out")
    shutil.rmtree(out / "groks/seed-0/checkpoints/0/weights")
    [run] = jaxfourier.circuit(out / "groks/seed-0", step=200)["runs"]
    assert [at["step"] for at in run["progress"]] == [200] == run["curve"]["steps"][-1:]
    assert "Left out of the progress measures" in caplog.text


def test_a_memoriser_of_a_small_modulus_has_no_circuit(tmp_path):
    changes = TINY_GROKKING | {"task.modulus": 12, "task.name": "subtraction", "seeds": [0, 1]}
    changes |= {"task.split.train": 0.6, "train.epochs": 200, "train.weight_decay": 0.1}
    jaxfourier.sweep("grokking", tmp_path, overrides=changes, report=False)
    for run in jaxfourier.circuit(tmp_path, progress=False)["runs"]:
        assert "has only memorised" in run["answers"][0]["text"]


def test_an_unfinished_seed_is_marked_and_does_not_stand_for_the_rest(grokked, tmp_path):
    out = shutil.copytree(grokked, tmp_path / "out")
    (out / "groks/seed-0/outcome.json").unlink()
    document = jaxfourier.circuit(out, arm="groks", progress=False)
    assert document["name"] == "groks/seed-1"
    assert all(run["curve"]["steps"] and not run["progress"] for run in document["runs"])
    printed = CliRunner().invoke(app, ["circuit", str(out / "groks/seed-0")])
    assert "(unfinished)" in printed.stdout.splitlines()[0]


def test_a_spike_shows_as_a_rise():
    losses = enumerate([None, 8.0, 2.0, 3.0, 10.0, 1.0])
    curve = read_curve([Metrics(step, step, loss, 1.0, step / 4) for step, loss in losses])
    assert (curve.largest_rise, curve.grokked_at) == (5, 4)


def test_runs_that_cannot_be_analysed_are_named_in_the_report(tmp_path):
    arms = {
        "deep": {"model": {"layers": 2}},
        "composite": {"task": {"name": "multiplication", "modulus": 6}},
    }
    changes = TINY_GROKKING | {"train.epochs": 12, "model.width": 8, "arms": arms}
    jaxfourier.sweep("grokking", tmp_path, overrides=changes)
    left_out = re.findall("Left out: (.*)</p>", (tmp_path / "report.html").read_text())
    assert "deep/seed-0 has 2 layers" in left_out[0]
    assert "6 is not prime" in left_out[1]


def test_each_kind_of_model_is_pointed_to_its_own_analyses(grokked, finished):
    subject = jaxfourier.load(grokked, "memorises")
    for call in (
        lambda: jaxfourier.analyze(grokked),
        lambda: jaxfourier.ablate(subject),
        lambda: jaxfourier.embeddings(grokked),
        lambda: jaxfourier.logit_lens(subject),
        lambda: jaxfourier.filtered_logits(subject, ["1 2 ="], "low"),
    ):
        with pytest.raises(jaxfourier.InputError, match="Use `jaxfourier circuit`"):
            call()
    with pytest.raises(jaxfourier.InputError, match="jaxfourier analyze"):
        jaxfourier.circuit(finished[1])
    with pytest.raises(jaxfourier.InputError, match="neither a run folder nor a weights file"):
        jaxfourier.circuit("openai-community/gpt2")
