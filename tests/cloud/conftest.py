import json
import logging
import shlex
import shutil
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest

import jaxfourier
from jaxfourier.cloud import backstop, gcloud, resource, ssh_key, supervisor, workers
from jaxfourier.cloud.capacity import Capacity
from jaxfourier.cloud.tpu import request_tpu
from tests.cloud.stand_in_gcloud import destroy_workers

STAND_IN = Path(__file__).with_name("stand_in_gcloud.py")
# PATH holds nothing else, so that no test can reach a real gcloud, curl, pip or Slurm.
REAL_TOOLS = (
    "base64 bash cat chmod cp dirname flock gzip ln mkdir mv nohup realpath rm sleep tail tar "
    "touch true wc"
)
PLACE = {"devices": "v6e-8", "zone": "us-east5-b", "project": "lab"}
PROJECT = {
    "project": "lab",
    "roles": ["roles/editor"],
    "may_delete": True,
    "has_token": True,
    "runs_startup": True,
}
SCRIPTS = {
    "gcloud": f'exec {shlex.join([sys.executable, "-IS", str(STAND_IN)])} "$@"',
    "curl": f'exec {shlex.join([sys.executable, "-IS", str(STAND_IN)])} curl "$@"',
    "hostname": 'echo "t1v-n-0a1b2c3d-w-$WORKER"',
    "ssh-keygen": '[[ $1 == -y ]] || touch "${@: -1}" "${@: -1}.pub"',
    "setsid": f'echo $$ >>"$STAND_IN_ROOT/detached"; exec {shutil.which("setsid")} "$@"',
    "python3": 'mkdir -p tools/bin; cp "$STAND_IN_ROOT/bin/uv" tools/bin',
    "uv": """
        printf '%s\\0' "$@" >"$STAND_IN_ROOT/uv.$WORKER"
        [[ $1 == pip ]] && { cat "${@: -1}" >>"$STAND_IN_ROOT/installed.$WORKER"; exit; }
        mkdir -p venv/bin; cp "$STAND_IN_ROOT/bin/sweep" venv/bin/python""",
    # $start counts a worker's sweeps, over all its VMs.
    "sweep": """
        bucket=$STAND_IN_ROOT
        echo >>"$bucket/starts.$WORKER"; start=$(wc -l <"$bucket/starts.$WORKER")
        printf '%s\\0' "$@" >"$bucket/arguments.$WORKER"
        train() {
            trap 'echo "saved $WORKER"; exit 75' TERM
            touch "$bucket/training.$WORKER"
            while :; do sleep 0.02; done
        }
        after() { until [[ -e $bucket/$1 ]]; do sleep 0.01; done; }
        source "$bucket/sweep.sh" """,
}


class Cloud:
    """A scenario for the stand-in gcloud, and what it saw."""

    def __init__(self, root):
        self.root = root

    def set(self, sweep="echo done", workers=1, lives=(), resource=None, **events):
        """`lives` holds each resource's states in turn, and `events` each step's mishaps.

        A key of PROJECT among them replaces that default.
        """
        (self.root / "sweep.sh").write_text(sweep)
        world = {"workers": workers, "lives": lives, "resource": resource}
        world |= {key: events.pop(key, default) for key, default in PROJECT.items()}
        (self.root / "world.json").write_text(json.dumps({**world, "events": events, "calls": []}))

    def launch(self, study="smoke", out="gs://bucket/runs", **options):
        return jaxfourier.launch(study, out, **PLACE | options)

    @staticmethod
    def tpu():
        return request_tpu("v4-8", "mine", "us-central2-b", "lab", None, Capacity(), 24)

    def program(self, name, body):
        path = self.root / "bin" / name
        path.write_text(f"#!{shutil.which('bash')}\n{body}\n")
        path.chmod(0o755)

    def arguments(self, name):
        return (self.root / name).read_text().split("\0")[:-1]

    def starts(self, worker=0):
        return (self.root / f"starts.{worker}").read_text().count("\n")

    @property
    def world(self):
        return json.loads((self.root / "world.json").read_text())

    @property
    def steps(self):
        return [call["step"] for call in self.world["calls"]]

    @property
    def is_empty(self):
        return self.world["resource"] is None


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    if not all(map(shutil.which, [*REAL_TOOLS.split(), "setsid"])):
        pytest.skip("The stand-in workers need a Linux shell's tools.")
    cloud = Cloud(tmp_path / "cloud")
    (cloud.root / "bin").mkdir(parents=True)
    for tool in REAL_TOOLS.split():
        (cloud.root / "bin" / tool).symlink_to(shutil.which(tool))
    for name, body in SCRIPTS.items():
        cloud.program(name, body)
    cloud.set()
    monkeypatch.setenv("PATH", str(cloud.root / "bin"))
    monkeypatch.setenv("STAND_IN_ROOT", str(cloud.root))
    for name in ("HF_TOKEN", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(cloud.root / "token"))
    monkeypatch.setattr(ssh_key, "KEY", str(cloud.root / "ssh" / "key"))
    monkeypatch.setattr(backstop, "FOLDER", str(cloud.root / "workers" / "backstop"))
    monkeypatch.setattr(gcloud, "RETRY_PAUSES", (0, 0))
    monkeypatch.setattr(resource, "POLL_SECONDS", 0)
    monkeypatch.setattr(supervisor, "FOLLOW_SECONDS", 0)
    monkeypatch.setattr(workers, "SAVE_SECONDS", 5)
    yield cloud
    destroy_workers(cloud.root)


@pytest.fixture
def said(monkeypatch):
    """The lines that the launcher prints."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.Logger("launcher")
    logger.addHandler(handler)
    monkeypatch.setattr("jaxfourier.cloud.terminal.logger", logger)
    return lines
