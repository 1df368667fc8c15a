"""What it costs to bring problems in a file: reading many of them, and training on them."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxfourier
from scripts.benchmarks.hosts import Host, note
from scripts.benchmarks.machine import machine_name

SIZES = 100_000, 1_000_000
_SEED_AND_LENGTH = {"seeds": [0, 1], "train.epochs": 4}


def problems_scale(_rounds: int) -> dict[str, Any]:
    """Read each format and size once, in a process of its own."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("csv", "jsonl", "txt"):
            for count in SIZES:
                path = Path(folder) / f"{count}.{suffix}"
                with path.open("w", encoding="utf-8") as file:
                    file.writelines(_lines(suffix, count))
                host = Host(partial(_reader, path))
                peak_before = host.peak_bytes()
                started = time.perf_counter()
                assert host.start().result() == count
                rows.append(
                    {
                        "format": suffix,
                        "problems": count,
                        "seconds": time.perf_counter() - started,
                        "peak_gigabytes": host.peak_bytes() / 1e9,
                        "added_gigabytes": (host.peak_bytes() - peak_before) / 1e9,
                    }
                )
                host.close()
    return {"problems-scale": {"machine": machine_name(), "rows": rows}}


def file_sweep(rounds: int) -> dict[str, Any]:
    """Time whole sweeps of `desk`'s scratch arm, on its own task and on a file of the same sums."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "sums.jsonl"
        with path.open("w", encoding="utf-8") as file:
            file.writelines(f"{json.dumps(row)}\n" for row in _desk_problems())
        sides = {"built-in": {}, "file": {"task.files": str(path)}}
        seconds: dict[str, list[float]] = {side: [] for side in sides}
        steps = set()
        for _ in range(rounds):
            for side, changes in sides.items():
                started = time.perf_counter()
                host = Host(partial(_sweeper, changes))
                steps.add(host.start().result())
                seconds[side].append(time.perf_counter() - started)
                host.close()
                note(f"{side}: {seconds[side][-1]:.1f} s")
    assert len(steps) == 1, "The sides took different numbers of steps."
    ratios = np.divide(seconds["file"], seconds["built-in"])
    result = {
        "machine": machine_name(),
        "rounds": rounds,
        "seconds": {side: statistics.median(times) for side, times in seconds.items()},
        "time_ratio": float(np.median(ratios)),
        "time_ratio_range": [float(ratios.min()), float(ratios.max())],
    }
    return {"file-sweep": result}


def _lines(suffix: str, count: int) -> Iterator[str]:
    if suffix == "csv":
        yield "prompt,answer,a,b\n"
    for a, b in np.random.RandomState(0).randint(10**6, size=(count, 2)).tolist():
        prompt = f"What is the sum of {a} and {b}?"
        if suffix == "csv":
            yield f"{prompt},{a + b},{a},{b}\n"
        elif suffix == "jsonl":
            yield json.dumps({"prompt": prompt, "answer": a + b, "a": a, "b": b}) + "\n"
        else:
            yield f"{a}+{b}={a + b}\n"


def _reader(path: Path) -> Callable[[], int]:
    read = jaxfourier.problems  # This imports it, which is not timed.
    return lambda: len(read(path))


def _desk_problems() -> Iterator[dict[str, Any]]:
    for split in ("train", "validation", "test"):
        data = jaxfourier.dataset("desk", split, arm="scratch")
        for prompt, answer in zip(data.prompts, data.answers.tolist(), strict=True):
            yield {"prompt": prompt, "answer": answer, "split": split}


def _sweeper(changes: dict[str, Any]) -> Callable[[], int]:
    def sweep() -> int:
        with tempfile.TemporaryDirectory() as out:
            overrides = _SEED_AND_LENGTH | changes
            summary = jaxfourier.sweep(
                "desk", out, overrides=overrides, arms=["scratch"], report=False
            )
        return sum(run["step"] for run in summary["runs"])

    return sweep
