"""Times jaxfourier beside PyTorch and TransformerLens on this machine's CPU cores.

It prints the results as JSON, and writes their table into docs/performance.md.
"""

import argparse
import importlib
import json
import os
import tempfile

from scripts.benchmarks.table import publish

RACES = {
    "gpt2-step": "training.gpt2_step",
    "desk-step": "training.desk_step",
    "spectra": "analyses.spectra",
    "ablation": "analyses.ablation",
    "grokking-step": "training.grokking_step",
}
# These have no peer, and run only when they are named.
SIZES = {
    "spectra-scale": "analyses.spectra_scale",
    "memory": "memory.small",
    "memory-gptj": "memory.gptj_sized",
}
CASES = RACES | SIZES


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    choices = f"by default {', '.join(RACES)}; also {', '.join(SIZES)}"
    parser.add_argument("cases", nargs="*", metavar="CASE", help=choices)
    parser.add_argument("--rounds", type=int, default=5, help="turns of each side")
    parser.add_argument("--no-write", action="store_true", help="leave the docs as they are")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()}; choose from {', '.join(CASES)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    results = {}
    with tempfile.TemporaryDirectory() as empty:
        # Neither side may find what it compiled before.
        os.environ.update(
            JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="0", TORCHINDUCTOR_CACHE_DIR=empty
        )
        for name in arguments.cases or RACES:
            module, function = CASES[name].split(".")
            case = getattr(importlib.import_module(f"scripts.benchmarks.{module}"), function)
            results |= case(arguments.rounds)
            if name in RACES and not arguments.no_write:
                publish(results)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
