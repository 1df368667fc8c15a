"""Where can the answer's last digit be read? python analysis/probes.py SOURCE"""

import argparse

import jaxfourier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a model, or one run such as runs/desk/frozen/seed-0")
found = jaxfourier.probes(jaxfourier.load(parser.parse_args().source))

print("layer", *(f"mod {modulus:2}" for modulus in found.moduli))
for layer, kappas in enumerate(found.kappa[-1]):  # The last site is the residual stream.
    print(f"{layer:<5}", *(f"{kappa:6.2f}" for kappa in kappas))
