"""Patch in the operand's helix, and turn its phases: python analysis/helix.py SOURCE"""

import argparse

import jaxfourier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a model, or one run such as runs/desk/frozen/seed-0")
subject = jaxfourier.load(parser.parse_args().source)
helix, steering = jaxfourier.helix(subject), jaxfourier.steering(subject)

print("after       full  helix    PCA  steered at the operand, at the answer")
for depth, rises in enumerate(zip(helix.full, helix.helix, helix.pca, strict=True)):
    name = f"layer {depth - 1}" if depth else "embedding"
    steered = (f"{share:8.1%}" for share in steering.predicted[:, 0, depth])
    print(f"{name:9}", *(f"{rise:6.2f}" for rise in rises), *steered)
