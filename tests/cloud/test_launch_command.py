import json
import shlex

import pytest

import jaxfourier
from jaxfourier.api import launching
from jaxfourier.runs.folder import RunFolder
from tests.support import invoke

PLACE = ["--out", "gs://bucket/my runs", "--devices", "v6e-8", "--zone", "us-east5-b"]


def launch(*flags):
    return invoke("launch", "smoke", *PLACE, *flags)


def test_a_dry_run_needs_no_gcloud_and_prints_what_a_launch_runs(cloud, tmp_path, monkeypatch):
    flags = ["--project", "lab", "--spot", "--no-report"]
    with monkeypatch.context() as patch:
        (empty := tmp_path / "empty").mkdir()
        patch.setenv("PATH", str(empty))
        patch.chdir(empty)
        dry = launch(*flags, "--dry-run")
    assert (dry.exit_code, list(empty.iterdir())) == (0, [])

    real = launch(*flags, "--json")
    assert (real.exit_code, json.loads(real.stdout)["restarts"]) == (0, 0)

    def comparable(arguments):
        return tuple(
            each for each in arguments if not each.startswith(("--labels=", "--metadata-"))
        )

    ran = {comparable(call["arguments"]) for call in cloud.world["calls"] if call["step"] != "scp"}
    printed = [shlex.split(line)[1:] for line in dry.stdout.splitlines()]
    assert {comparable(arguments) for arguments in printed if "scp" not in arguments} == ran


@pytest.mark.parametrize(
    ("devices", "accelerator", "runtime"),
    [
        ("v5e-16", "v5litepod-16", "v2-alpha-tpuv5-lite"),
        ("v5litepod-4", "v5litepod-4", "v2-alpha-tpuv5-lite"),
        ("v5p-8", "v5p-8", "v2-alpha-tpuv5"),
        ("v6e-8", "v6e-8", "v2-alpha-tpuv6e"),
        ("v4-32", "v4-32", "tpu-ubuntu2204-base"),
    ],
)
def test_each_generation_has_its_runtime(cloud, devices, accelerator, runtime):
    planned = json.loads(launch("--accelerator-type", devices, "--dry-run", "--json").stdout)
    assert (planned["accelerator_type"], planned["runtime_version"]) == (accelerator, runtime)


@pytest.mark.parametrize(
    ("devices", "warns"),
    [("v5e-8", True), ("v5litepod-1", True), ("v5e-16", False), ("v6e-8", False)],
)
def test_a_serving_shape_is_called_so(cloud, caplog, devices, warns):
    cloud.launch(devices=devices, dry_run=True)
    assert ("quota for serving" in caplog.text) == warns


@pytest.mark.parametrize(("flags", "hours"), [([], 24), (["--expiry-hours", "3"], 3)])
def test_a_request_expires(cloud, flags, hours):
    assert f" --valid-until-duration={hours}h " in launch("--dry-run", *flags).stdout


@pytest.mark.parametrize(
    ("flags", "program", "sent", "shown"),
    [
        ([], "gcloud", [], {}),
        (["--spot"], "gcloud", ["--spot"], {"spot": True}),
        (["--reserved"], "gcloud", ["--reserved"], {"reserved": True}),
        (
            ["--reservation", "projects/other/reservations/ours"],
            "gcloud alpha",
            ["--reservation=projects/other/reservations/ours"],
            {"reservation": "projects/other/reservations/ours"},
        ),
        (
            ["--reservation", "ours", "--calendar-mode"],
            "gcloud alpha",
            ["--reservation=ours", "--provisioning-model=reservation-bound"],
            {"reservation": "ours", "calendar_mode": True},
        ),
        (
            ["--flex-start"],
            "gcloud alpha",
            ["--provisioning-model=flex-start", "--max-run-duration=168h"],
            {"flex_start": True, "max_run_hours": 168},
        ),
        (
            ["--flex-start", "--max-run-hours", "6"],
            "gcloud alpha",
            ["--provisioning-model=flex-start", "--max-run-duration=6h"],
            {"flex_start": True, "max_run_hours": 6},
        ),
    ],
    ids=str,
)
def test_each_kind_of_capacity_has_its_request(cloud, flags, program, sent, shown):
    planned = json.loads(launch(*flags, "--dry-run", "--json").stdout)
    [create] = [command for command in planned["commands"] if " create " in command]
    assert create.startswith(f"{program} compute tpus queued-resources create ")
    assert create.partition("--metadata-from-file=")[2].split()[1:] == sent
    defaults = dict.fromkeys(("spot", "reserved", "calendar_mode", "flex_start"), False)
    defaults |= {"reservation": None, "max_run_hours": None}
    assert {key: planned[key] for key in defaults} == defaults | shown


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--spot", "--flex-start"], "--spot and --flex-start ask for different kinds"),
        (["--spot", "--reserved"], "--spot and --reserved ask"),
        (["--flex-start", "--reservation", "ours"], "--reservation and --flex-start ask"),
        (["--reservation", ""], "The reservation must be a name"),
        (["--reserved", "--calendar-mode"], "Give --reservation"),
        (["--max-run-hours", "6"], "only together with --flex-start"),
        (["--flex-start", "--max-run-hours", "169"], "in 1..168"),
        (["--flex-start", "--max-run-hours", "0"], "in 1..168"),
        (["--flex-start", "--devices", "v4-8"], "no flex-start capacity for v4-8"),
        (["--out", "runs/here"], "gs://BUCKET/DIR"),
        (["--out", "gs://bucket"], "gs://BUCKET/DIR"),
        (["--devices", "a100"], "a TPU type"),
        (["--devices", "v9z-8"], "--runtime-version"),
        (["--devices", "tpu7x-8"], "Compute Engine and GKE"),
        (["--expiry-hours", "0"], "1 or more"),
        (["--zone", "us-west4"], "a zone"),
        (["--name=--all"], "a letter first"),
        (["--project", "my lab"], "project's ID"),
        (["--arm", "absent"], "no arm 'absent'"),
        (["--set", "train.lr=-1"], "train.lr"),
        (["--set", "model.base=./gpt2"], "a folder on this machine"),
        (["--tracker", "mlflow"], "no tracker 'mlflow'"),
        (["--tracker", "wandb"], "WANDB_API_KEY"),
        (["--max-restarts", "-1"], "0 or more"),
    ],
)
def test_bad_input_is_refused_before_the_cloud_is_asked(cloud, flags, cause):
    result = launch(*flags)
    assert (result.exit_code, cloud.steps) == (2, [])
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("scenario", "status", "message"),
    [
        ({"project": ""}, 2, "Give --project"),
        ({"create": ["fail"]}, 1, "connection refused"),
        ({"create": ["SIGTERM"]}, 75, "Run the same command"),
    ],
)
def test_exit_statuses(cloud, scenario, status, message):
    cloud.set(**scenario)
    result = launch()
    assert (result.exit_code, result.stdout, cloud.is_empty) == (status, "", True)
    assert message in result.stderr


def test_a_missing_gcloud_is_named(cloud):
    (cloud.root / "bin" / "gcloud").unlink()
    result = launch()
    assert result.exit_code == 1
    assert "Install the Google Cloud CLI" in result.stderr


@pytest.mark.parametrize("held", ["ascending", "either", None])
def test_the_workers_get_the_order_that_the_folder_was_begun_under(monkeypatch, caplog, held):
    def holds_another(_, study):
        if held is None:
            raise jaxfourier.StorageError("No access.")
        return study.arms["scratch"].task.order != held

    jobs = []
    monkeypatch.setattr(RunFolder, "holds_another", holds_another)
    monkeypatch.setattr(launching, "_require_fit", lambda *_: None)
    monkeypatch.setattr(launching, "with_torch_if_needed", lambda job, _: job)
    monkeypatch.setattr(launching, "supervise", lambda _, job, *__: jobs.append(job))
    place = {"devices": "v5e-8", "zone": "us-west4-a", "project": "lab"}
    jaxfourier.launch("smoke", "gs://bucket/runs", **place)
    assert jobs[0].study.arms["frozen"].task.order == (held or "either")
    assert ("No access." in caplog.text) == (held is None)
