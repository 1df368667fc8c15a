import json
import logging
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import jaxfourier
from jaxfourier.cloud import gcloud, resource, supervisor, workers
from tests.cloud.stand_in_gcloud import destroy_workers

STAND_IN = Path(__file__).with_name("stand_in_gcloud.py")
# PATH holds nothing else, so that no test can reach a real gcloud, pip or Slurm.
REAL_TOOLS = (
    "base64 bash cat cp dirname flock gzip mkdir nohup realpath rm sleep tail tar touch true wc"
)
PLACE = {"devices": "v5e-8", "zone": "us-west4-a", "project": "lab"}
SCRIPTS = {
    "gcloud": f'exec {shlex.join([sys.executable, "-IS", str(STAND_IN)])} "$@"',
    "hostname": 'echo "t1v-n-0a1b2c3d-w-$WORKER"',
    "setsid": f'echo $$ >>"$STAND_IN_ROOT/detached"; exec {shutil.which("setsid")} "$@"',
    "python3": 'mkdir -p tools/bin; cp "$STAND_IN_ROOT/bin/uv" tools/bin',
    "uv": """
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

    def set(self, sweep="echo done", workers=1, lives=(), project="lab", resource=None, **events):
        """`lives` holds each resource's states in turn, and `events` each step's mishaps."""
        (self.root / "sweep.sh").write_text(sweep)
        world = {"workers": workers, "lives": lives, "project": project, "resource": resource}
        (self.root / "world.json").write_text(json.dumps({**world, "events": events, "calls": []}))

    def launch(self, study="smoke", out="gs://bucket/runs", **options):
        return jaxfourier.launch(study, out, **PLACE | options)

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
