"""Times jaxfourier beside PyTorch and TransformerLens, on this machine's CPU cores."""

import argparse
import json
import os
from functools import partial


def main() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    # Not at the top: PyTorch's workers import this file too.
    from scripts.benchmarks import memory, spectra, training

    cases = {
        "gpt2-step": training.gpt2_step,
        "desk-step": training.desk_step,
        "grokking-step": training.grokking_step,
        "grokking-step-trimmed": partial(training.grokking_step, trimmed=True),
        "spectra": spectra.spectra,
        "spectra-scale": spectra.spectra_scale,
        "memory": partial(memory.peak_memory, layers=4),
        "memory-gptj": partial(memory.peak_memory, layers=28),
    }
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help=f"{', '.join(cases)}; by default all but the last, which takes about half an hour",
    )
    parser.add_argument("--rounds", type=int, default=7, help="turns of each side")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"unknown case {unknown.pop()}; choose from {', '.join(cases)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    names = arguments.cases or list(cases)[:-1]  # The last needs 12 GB of disk.
    print(json.dumps({name: cases[name](arguments.rounds) for name in names}, indent=2))


if __name__ == "__main__":
    main()
