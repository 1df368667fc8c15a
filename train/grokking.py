"""How soon does a model grok with more data? python train/grokking.py runs/shares"""

import argparse

import jaxfourier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", help="the run folder")
parser.add_argument("--modulus", type=int, default=59)
parser.add_argument("--shares", type=float, nargs="+", default=[0.5, 0.7], help="of all pairs")
parser.add_argument("--steps", type=int, default=20_000, help="if it has not grokked by then")
arguments = parser.parse_args()

overrides = {
    "seeds": [0],
    "task.modulus": arguments.modulus,
    "train.epochs": arguments.steps,  # A full batch is one epoch.
    "grid.task.split.train": arguments.shares,
}
for run in jaxfourier.sweep("grokking", arguments.out, overrides=overrides, report=False)["runs"]:
    ending = run.get("error") or f"test {run['test_accuracy']:7.2%}"
    print(f"{run['arm']} {run['step']:6} steps, {ending}")
