"""What would keep an accelerator waiting, timed beside the first release. It needs no accelerator.

Each side runs `overheads_worker.py` in a process of its own, with its own source on the path.
"""

import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scripts.benchmarks.hosts import note
from scripts.benchmarks.machine import machine_name
from scripts.benchmarks.table import DOCS, write_block
from tests.storage_emulator import BUCKET, StorageEmulator

RELEASE = "8eda7a3"
DATA = DOCS / "performance-overheads.json"
RUNS = 100
REQUEST_SECONDS = 0.025
_ROOT = DOCS.parent


def host_work(rounds: int) -> dict[str, Any]:
    """The host's time for one step of one desk run, in the layout of 100 seeds on an H100."""
    with _sources() as sources:
        turns = [{side: _work(path, "host", RUNS) for side, path in sources} for _ in range(rounds)]
    seconds = {side: statistics.median(turn[side] for turn in turns) for side, _ in sources}
    return {"host-work": {"machine": machine_name(), "rounds": rounds, "seconds": seconds}}


def saving(_rounds: int) -> dict[str, Any]:
    """A sweep of 100 desk runs of one step each, into a slow bucket. Each side is timed once."""
    seconds, requests = {}, {}
    with _sources() as sources:
        for side, path in sources:
            with StorageEmulator(delay_seconds=REQUEST_SECONDS) as bucket:
                threading.Thread(target=bucket.serve_forever, daemon=True).start()
                out = f"gs://{BUCKET}/runs"
                seconds[side] = _work(path, "saving", RUNS, out, environment=bucket.environment)
                requests[side] = bucket.requests
                bucket.shutdown()
    row = {"machine": machine_name(), "rounds": 1, "seconds": seconds, "requests": requests}
    return {"saving": row}


def recorded() -> dict[str, Any]:
    return json.loads(DATA.read_text("utf-8")) if DATA.exists() else {}


def publish(results: dict[str, Any]) -> None:
    """The row of a case that was not run stays as it is."""
    rows = recorded() | {name: results[name] for name in ("host-work", "saving") if name in results}
    DATA.write_text(json.dumps(rows, indent=2, ensure_ascii=False) + "\n", "utf-8")
    write_block("overheads table", table(rows))


def table(rows: dict[str, Any]) -> str:
    lines = [f"| case | now | {RELEASE} | ratio | target | machine |", "|---|---|---|---|---|---|"]
    for name, row in rows.items():
        now, before = row["seconds"]["now"], row["seconds"][RELEASE]
        if name == "host-work":
            case, target, is_met = "one step of one `desk` run, on the host", "3 µs", now < 3e-6
            times = [f"{1e6 * seconds:.1f} µs" for seconds in (now, before)]
        else:
            case, target, is_met = f"{RUNS} `desk` runs into a bucket", "10×", before >= 10 * now
            times = [
                f"{row['seconds'][side]:,.0f} s, {row['requests'][side]:,} requests"
                for side in ("now", RELEASE)
            ]
        verdict = f"{target}: {'met' if is_met else 'missed'}"
        cells = f"`{name}`: {case}", *times, f"**{before / now:.1f}**", verdict, row["machine"]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, ""])


@contextmanager
def _sources() -> Iterator[list[tuple[str, Path]]]:
    """Yield each side's name, and the folder that holds its package."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "jaxfourier"], cwd=_ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder)
        yield [("now", _ROOT), (RELEASE, Path(folder))]


def _work(source: Path, *arguments: object, environment: Mapping[str, str] = {}) -> float:
    worker = Path(__file__).with_name("overheads_worker.py")
    command = [sys.executable, "-P", worker, *map(str, arguments)]
    variables = {**os.environ, **environment, "PYTHONPATH": str(source)}
    seconds = float(subprocess.check_output(command, env=variables).splitlines()[-1])
    note(f"{arguments[0]}, {'now' if source == _ROOT else RELEASE}: {seconds:.3g} s")
    return seconds
