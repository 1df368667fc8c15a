"""Runs the GPU's cases against a deadline. One that fails costs the others nothing."""

import importlib.util
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from scripts.benchmarks.hosts import note

# Eight minutes, less the time to start and to clear up.
DEADLINE_SECONDS = 465
# Stock GPU images tend to lack the last two.
_NEEDED = "jax", "torch", "flax", "orbax.checkpoint", "pydantic", "tomli_w"


class OutOfTime(BaseException):
    """No `except Exception` on its way may swallow it."""


def run(names: list[str], rounds: int, small: bool, at_once: int = 1) -> dict[str, Any]:
    """Return the result of each case, or its error. `at_once` cases warm up at the same time."""
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name.split(".")[0])]:
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Activate an environment with JAX and "
            "PyTorch for your GPU, and run `pip install .` in it."
        )
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(
            # Every side is a process of its own, and all share the card.
            XLA_PYTHON_CLIENT_PREALLOCATE="false",
            HF_HUB_OFFLINE="1",
            JAX_COMPILATION_CACHE_DIR=f"{scratch}/jax",
            TORCHINDUCTOR_CACHE_DIR=f"{scratch}/torch",
        )
        signal.signal(signal.SIGALRM, _end_all_sides)
        signal.alarm(DEADLINE_SECONDS)
        try:
            from scripts.benchmarks.gpu.cases import CASES, Setup

            setup = Setup(Path(scratch), _device(small), rounds, small)
            for first in range(0, len(names), at_once):
                group = names[first : first + at_once]
                results.update(_measured({name: partial(CASES[name], setup) for name in group}))
        except OutOfTime:
            note("Out of time. Name the remaining cases to run them alone.")
        signal.alarm(0)
    return {name: results.get(name, {"error": "out of time"}) for name in names}


def _measured(
    cases: dict[str, Callable[[], AbstractContextManager]],
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Warm up all the cases together. Then time one after another, while the rest are idle."""
    stacks = {name: ExitStack() for name in cases}

    def warm_up(name: str) -> Callable[[], dict[str, Any]]:
        return stacks[name].enter_context(cases[name]())

    note(f"== warming up {', '.join(cases)}")
    with ThreadPoolExecutor(len(cases)) as threads:
        warmed_up = {name: threads.submit(warm_up, name) for name in cases}
        try:
            wait(warmed_up.values())
        finally:  # After the deadline, a case that is being prepared may still start its sides.
            while wait(warmed_up.values(), timeout=0.1).not_done:
                _kill_sides()
    for name, future in warmed_up.items():
        note(f"== {name}")
        try:
            with stacks[name]:
                result = future.result()()
        except Exception as error:
            traceback.print_exc()
            result = {"error": f"{type(error).__name__}: {error}"[:500]}
        note(json.dumps(result))
        yield name, result


def _device(small: bool) -> str:
    import jax
    import torch

    sees = {"JAX": jax.default_backend() == "gpu", "PyTorch": torch.cuda.is_available()}
    if all(sees.values()):
        return "cuda"
    if not small or any(sees.values()):
        blind = " and ".join(name for name, found in sees.items() if not found)
        sys.exit(f"{blind} found no GPU. With none at all, --small tries these cases on the CPU.")
    note("There is no GPU, so this runs on the CPU, and no CUDA graph is captured.")
    return "cpu"


def _end_all_sides(*_: object) -> None:
    _kill_sides()
    raise OutOfTime


def _kill_sides() -> None:
    for process in multiprocessing.active_children():
        process.kill()
