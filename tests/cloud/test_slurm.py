import re
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "slurm.sbatch"


def test_every_task_sees_the_gpu_that_jax_gives_it():
    options = dict(re.findall(r"^#SBATCH --([\w-]+)=(.*)", SCRIPT.read_text(), re.MULTILINE))
    assert options["ntasks-per-node"] == options["gpus-per-node"]
    assert (options["gpu-bind"], options.get("gpus-per-task")) == ("none", None)


@pytest.mark.parametrize(
    ("status", "restarts", "is_requeued"),
    [(0, 0, False), (1, 0, False), (2, 0, False), (75, 0, True), (134, 3, True), (75, 20, False)],
)
def test_only_a_sweep_that_can_resume_is_requeued(
    cloud, monkeypatch, status, restarts, is_requeued
):
    cloud.program("srun", f"""printf '%s\\0' "$@" >"$STAND_IN_ROOT/srun"; exit {status}""")
    cloud.program("scontrol", 'echo "$@"')
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
    study, out, flags = "my study.toml", "runs/$(echo x) *", ["--set", "description=it's"]
    job = subprocess.run(["bash", SCRIPT, study, out, *flags], capture_output=True, text=True)

    assert cloud.arguments("srun") == ["jaxfourier", "sweep", study, "--out", out, *flags]
    assert (job.returncode, job.stdout) == (status, "requeue 42\n" if is_requeued else "")


def test_srun_is_given_the_cpus_that_the_job_has_for_each_task(cloud, monkeypatch):
    cloud.program("srun", """printf '%s\\0' "$@" >"$STAND_IN_ROOT/srun" """)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "12")
    subprocess.run(["bash", SCRIPT, "smoke", "runs"], check=True)
    assert cloud.arguments("srun")[:2] == ["--cpus-per-task=12", "jaxfourier"]
