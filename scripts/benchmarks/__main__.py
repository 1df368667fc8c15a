"""Times jaxfourier beside PyTorch and TransformerLens, on this machine's CPU cores or on its GPU.

It prints the results as JSON, and writes their table into docs/performance.md.
"""

import argparse
import importlib
import json
import os
import sys
import tempfile
from typing import Any

from scripts.benchmarks import overheads
from scripts.benchmarks.gpu import runner
from scripts.benchmarks.gpu import table as gpu_table
from scripts.benchmarks.table import publish

RACES = {
    "paper-step": "training.paper_step",
    "gpt2-step": "training.gpt2_step",
    "desk-step": "training.desk_step",
    "long-step": "training.long_step",
    "spectra": "analyses.spectra",
    "ablation": "analyses.ablation",
    "cached-run": "analyses.cached_run",
    "gradient": "analyses.gradient",
    "head-patching": "circuits.head_patching",
    "eap-ig": "circuits.eap_ig",
    "grokking-step": "training.grokking_step",
    "own-step": "library.own_step",
    "dft": "library.dft",
}
OVERHEADS = {"host-work": "overheads.host_work", "saving": "overheads.saving"}
# These are not in a table, and run only when they are named.
OTHERS = {
    "adamw": "training.adamw",
    "spectra-scale": "analyses.spectra_scale",
    "circuits-scale": "circuits.scale",
    "report-scale": "reports.report_scale",
    "problems-scale": "problem_files.problems_scale",
    "file-sweep": "problem_files.file_sweep",
    "memory": "memory.small",
    "memory-gptj": "memory.gptj_sized",
}
CASES = RACES | OVERHEADS | OTHERS


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark", description=__doc__, allow_abbrev=False
    )
    choices = (
        f"by default {', '.join(RACES | OVERHEADS)}; also {', '.join(OTHERS)}. "
        f"On a GPU: {', '.join(gpu_table.ROWS)}"
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=choices)
    parser.add_argument(
        "--device",
        choices=["cpu", "gpu"],
        default="cpu",
        help="gpu installs and downloads nothing, and ends within eight minutes",
    )
    parser.add_argument(
        "--small",
        action="store_true",
        help="try the GPU's cases at tiny sizes, on the CPU if there is no GPU, and write nothing",
    )
    parser.add_argument(
        "--at-once",
        type=int,
        default=1,
        metavar="N",
        help="compile N of the GPU's cases at the same time, if the card has the memory for them",
    )
    parser.add_argument("--rounds", type=int, help="turns of each side: 5, or on a GPU 3")
    parser.add_argument("--no-write", action="store_true", help="leave the docs as they are")
    arguments = parser.parse_args()
    on_gpu = arguments.device == "gpu"
    known = gpu_table.ROWS if on_gpu else CASES
    if unknown := set(arguments.cases) - set(known):
        parser.error(f"unknown case {unknown.pop()}; choose from {', '.join(known)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.at_once < 1:
        parser.error("--at-once must be at least 1")
    if (arguments.small or arguments.at_once > 1) and not on_gpu:
        parser.error("--small and --at-once go with --device gpu")

    if on_gpu:
        names, rounds = arguments.cases or list(known), arguments.rounds or 3
        results = runner.run(names, rounds, arguments.small, arguments.at_once)
        if not arguments.small and not arguments.no_write:
            gpu_table.publish(results)
    else:
        results = _on_cpu(
            arguments.cases or list(RACES | OVERHEADS), arguments.rounds or 5, arguments.no_write
        )
    print(json.dumps(results, indent=2))
    sys.exit(any("error" in result for result in results.values()))


def _on_cpu(names: list[str], rounds: int, no_write: bool) -> dict[str, Any]:
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as empty:
        # Neither side may find what it compiled before.
        os.environ.update(
            JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="0", TORCHINDUCTOR_CACHE_DIR=empty
        )
        for name in names:
            module, function = CASES[name].split(".")
            case = getattr(importlib.import_module(f"scripts.benchmarks.{module}"), function)
            results |= case(rounds)
            if name in RACES and not no_write:
                publish(results)
            if name in OVERHEADS and not no_write:
                overheads.publish(results)
    return results


if __name__ == "__main__":
    main()
