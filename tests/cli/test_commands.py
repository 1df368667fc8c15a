import http.server
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import tomllib

import pytest

import jaxfourier
from jaxfourier.config.study import parse_study
from jaxfourier.config.study_file import read_study
from jaxfourier.devices import usable_cores
from tests.processes import Command
from tests.support import hub_settings, invoke

COMMAND = [sys.executable, "-m", "jaxfourier"]
RUN_KEYS = {"arm", "seed", "status", "step", "val_accuracy", "test_accuracy", "test_loss"}
ROW_KEYS = {"arm", "seed", "step", "site", "band", "rank", "degenerate", "loss", "accuracy"}


def test_smoke_runs_offline_without_torch_and_survives_signals(tmp_path):
    for name in ("torch", "transformers"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the product imported me')")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    del environment["JAX_DISABLE_MOST_OPTIMIZATIONS"]  # It trains for long enough to need them.
    options = {"cwd": tmp_path, "env": environment, "text": True}
    # scripts/test makes its report, from the wheel.
    command, out = [*COMMAND, "sweep", "smoke", "--json", "--no-report"], tmp_path / "runs/smoke"

    for number, arm, status in ((signal.SIGTERM, "frozen", 75), (signal.SIGKILL, "scratch", -9)):
        log = tmp_path / "log"  # A pipe that is not read would fill up, and hold the command.
        with log.open("w") as file, subprocess.Popen(command, stderr=file, **options) as process:
            while process.poll() is None and not (out / arm / "seed-1/checkpoints/0").exists():
                time.sleep(0.02)
            process.send_signal(number)
        assert process.wait(120) == status, log.read_text()

    done = subprocess.run(command, capture_output=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    assert "WARNING" not in done.stderr
    summary = json.loads(done.stdout)
    assert summary == json.loads((out / "summary.json").read_text())
    assert [run["status"] for run in summary["runs"]] == ["finished"] * 4
    assert summary["runs"][-1]["test_accuracy"] > 0.2
    assert summary["runs"][0].keys() >= RUN_KEYS
    sweeps = json.loads((out / "manifest.json").read_text())["sweeps"]
    assert len(sweeps[0]["devices"]) == usable_cores()


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "jaxfourier.cli" in modules
    return modules


def test_presets_and_status_do_not_import_jax(finished):
    for arguments in (["presets"], ["status", finished[1]]):
        assert "jax" not in imported_by(*COMMAND[1:], *arguments)


def test_no_help_imports_anything_heavy():
    every_help = """
import typer
from jaxfourier.cli.commands import app
for command in [[], *([name] for name in typer.main.get_command(app).commands)]:
    assert app([*command, "--help"], standalone_mode=False) == 0
"""
    heavy = {"jax", "numpy", "scipy", "matplotlib", "pydantic", "rich", "huggingface_hub", "etils"}
    assert not heavy & imported_by("-c", every_help)


def test_a_failed_seed_exits_1_and_the_others_finish(finished, tmp_path):
    arguments = ["sweep", finished[0], "--out", tmp_path, "--set", "arms.scratch.train.lr=1e30"]
    result = invoke(*arguments, "--json")
    statuses = [run["status"] for run in json.loads(result.stdout)["runs"]]
    assert statuses == ["finished", "finished", "failed", "failed"]
    assert result.exit_code == 1
    assert "2 of 4 runs failed" in result.stderr
    assert "Seed 0 failed: the loss turned non-finite" in (tmp_path / "report.html").read_text()
    assert invoke(*arguments).exit_code == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "train.epoch=1"], "Did you mean 'train.epochs'"),
        (["--set", "train.batch_size=0"], "train.batch_size"),
        (["--set", "task.max_operand=41"], "beyond the number space"),
        (["--set", "model.base=./no/such/folder"], "Unknown model"),
        (["--set", "model.base=truncated"], "truncated"),
        (["--arm", "tunde"], "Did you mean 'tuned'"),
        (["--out", "truncated/config.json/out"], "Cannot write to the folder"),
        (["--out", "truncated/config.json"], "Cannot write to the folder"),
        (["--out", "s3://bucket/out"], "remote path"),
    ],
)
def test_bad_input_exits_2_before_anything_is_written(
    finished, tiny_gpt2, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    os.truncate(shutil.copytree(tiny_gpt2, tmp_path / "truncated") / "model.safetensors", 9_000)
    result = invoke("sweep", finished[0], "--json", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["truncated"]


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "RepoNotFound", "Unknown model 'someone/gpt3'"),
        (403, "GatedRepo", "is gated"),
        (403, "", "Unknown or unavailable model"),
        (None, "", "Check the network"),
    ],
)
def test_hub_failures_are_explained(tmp_path, status, code, message):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            if status:  # Otherwise hang up, as a dead network does.
                self.send_response(status)
                self.send_header("X-Error-Code", code)
                self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = hub_settings(server.server_port, tmp_path)
        before = f"from huggingface_hub import constants; vars(constants).update({hub!r})"
        result = Command(tmp_path, "sweep", "desk", "--set=model.base=someone/gpt3", before=before)
        result.expect(2)
        server.shutdown()
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "runs").exists()


def test_presets():
    listing = json.loads(invoke("presets", "--json").stdout)["presets"]
    assert {"desk", "smoke", "gpt2-small-seeds"} <= {preset["name"] for preset in listing}
    assert parse_study(tomllib.loads(invoke("presets", "desk").stdout)) == read_study("desk")
    assert invoke("presets", "dsk").exit_code == 2


@pytest.mark.parametrize("command", ["status", "report"])
def test_status_and_report(finished, tmp_path, command):
    out = shutil.copytree(finished[1], tmp_path / "out")
    for run in ("tuned/seed-1", "scratch/seed-0", "scratch/seed-1"):  # One run is enough to show.
        (out / run / "outcome.json").unlink()
    assert json.loads(invoke(command, out, "--json").stdout) == jaxfourier.status(out)
    said = invoke(command, out)
    assert said.stdout.splitlines()[1].split()[:4] == ["tuned", "0", "finished", "10/10"]
    assert ("tuned cannot do the task" in said.stderr) == (command == "report")
    result = invoke(command, tmp_path)
    assert result.exit_code == 2
    assert "not a run folder" in result.stderr


def test_embeddings(tiny_gpt2, tmp_path):
    document = json.loads(invoke("embeddings", tiny_gpt2, "--json", "--out", tmp_path).stdout)
    assert document == json.loads((tmp_path / "embeddings.json").read_text())
    assert (tmp_path / "embeddings.png").read_bytes().startswith(b"\x89PNG")
    largest = document["models"][0]["outliers"][0]
    assert f"{largest['magnitude']:.4f}" in invoke("embeddings", tiny_gpt2).stdout


def test_analyze(finished, tmp_path):
    source = finished[1] / "tuned/seed-1"
    text = invoke("analyze", source, "--step", 0, "--split", "validation").stdout
    assert text.startswith(
        "tuned, step 0, 9 validation prompts of addition, raw W_U, default basis\n"
    )
    options = ["--only", "lens,errors", "--only", "spectra", "--unembedding", "folded"]
    documents = json.loads(invoke("analyze", source, "--out", tmp_path, "--json", *options).stdout)
    assert documents.keys() == {"lens", "errors", "spectra"}
    assert documents["spectra"] == json.loads((tmp_path / "results/spectra.json").read_text())
    assert documents["spectra"]["arms"][0]["unembedding"] == "folded"
    html = (tmp_path / "report.html").read_text("utf-8")
    assert html.count("<img") == 4 and html.count('<details class="fold" open>') == 3
    assert "jaxfourier explore SOURCE" in html and 'href="explorer.html"' not in html


def test_ablate(tiny_gpt2, tmp_path):
    rows = json.loads(invoke("ablate", tiny_gpt2, "--json").stdout)["rows"]
    filters = [(at, band) for band in ("low", "high", "modular") for at in ("attn", "mlp", "both")]
    assert [(row["site"], row["band"]) for row in rows] == [("none", "none"), *filters]
    assert rows[0].keys() >= ROW_KEYS
    assert (rows[0]["arm"], rows[0]["seed"], rows[0]["step"]) == (None, None, None)

    options = ["--band", "10,5", "--band", "high", "--site", "attn,mlp", "--by-layer"]
    lines = invoke("ablate", tiny_gpt2, "--out", tmp_path, *options).stdout.splitlines()
    assert "cannot do the task" in lines[1] and "swapped" in lines[2]
    assert lines[5].split()[:4] == ["10,5", "attn", "0", "4"]
    assert lines[-1].split()[:6] == ["high", "mlp", "1", "16", "-", "degenerate"]
    assert (tmp_path / "ablation.html").read_text().count("<img") == 1
    result = invoke("ablate", tiny_gpt2, "--band", "7", "--json")
    assert (result.exit_code, result.stdout) == (2, "")
