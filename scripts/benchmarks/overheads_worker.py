"""One side of a case in `overheads.py`. It prints seconds, and also runs on the first release."""

import importlib.util
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxfourier
from jaxfourier.config.study_file import read_study
from jaxfourier.devices import usable_cores
from jaxfourier.runs.run import Run

if importlib.util.find_spec("jaxfourier.training.setup"):
    from jaxfourier.training.loop.run import TrainingRun
    from jaxfourier.training.planning.hardware import named_hardware
    from jaxfourier.training.planning.layout import choose_layout
    from jaxfourier.training.setup.arm_spec import arm_specs
else:  # The release that the benchmark compares with.
    from jaxfourier.training.arm_spec import arm_specs
    from jaxfourier.training.hardware import named_hardware
    from jaxfourier.training.layout import choose_layout
    from jaxfourier.training.run import TrainingRun


def host(count: int) -> float:
    """Prepare and send the calls of one epoch, after an epoch that warms up."""
    [arm] = arm_specs(read_study("desk").select("scratch"))
    layout = choose_layout(arm, named_hardware("1xh100"), [arm.total_steps] * count)
    runs = [TrainingRun(arm, Run(Path(), arm.name, seed)) for seed in range(count)]
    step = 0
    for epoch in (1, 2):
        started = time.perf_counter()
        while step < epoch * arm.loader.steps_per_epoch:
            chunks = [run.next_chunk(layout, step) for run in runs]
            stacked = jax.tree.map(lambda *fields: np.stack(fields), *chunks)
            jax.block_until_ready(jax.device_put(stacked))
            step += int(chunks[0].length)
    return (time.perf_counter() - started) / (count * arm.loader.steps_per_epoch)


def saving(count: int, out: str) -> float:
    """Time a whole sweep, after a small local one that imports and compiles everything."""

    def sweep(folder: str, seeds: int) -> None:
        # One batch to train on and a few prompts to score, so that saving is nearly all the work.
        split = {"train_fraction": 0.0009, "validation": 0.0005, "test": 0.0005}
        changes = {"seeds": list(range(seeds)), "train.epochs": 1, "task.split": split}
        runs = jaxfourier.sweep("desk", folder, overrides=changes, report=False)
        assert [(run["status"], run["step"]) for run in runs["runs"]] == [
            ("finished", 1)
        ] * 2 * seeds

    with tempfile.TemporaryDirectory() as local:
        sweep(local, usable_cores())
    started = time.perf_counter()
    sweep(out, count // 2)  # The study has two arms.
    return time.perf_counter() - started


if __name__ == "__main__":
    case, count, *others = sys.argv[1:]
    print({"host": host, "saving": saving}[case](int(count), *others))
