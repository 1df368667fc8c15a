"""Train on your own function of two numbers: python train/own_task.py runs/minus"""

import argparse

import jaxfourier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", help="the run folder")
parser.add_argument("--study", default="desk", help="a preset or a study file")
parser.add_argument("--max-operand", type=int, default=260)
arguments = parser.parse_args()


def difference(a, b):
    return a - b if a >= b else None  # None leaves the pair out.


templates = ["Calculate {a} - {b}.", "Take {a} minus {b}."]
task = jaxfourier.custom_task(difference, templates, max_operand=arguments.max_operand)
summary = jaxfourier.sweep(arguments.study, arguments.out, overrides={"task": task, "seeds": [0]})
for run in summary["runs"]:
    print(run["arm"], run["seed"], run.get("error") or f"{run['test_accuracy']:.1%}")
