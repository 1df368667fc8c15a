"""Each run's key frequencies: python analysis/circuit.py runs/grokking"""

import argparse

import jaxfourier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a run folder or a weights file")

for run in jaxfourier.circuit(parser.parse_args().source, progress=False)["runs"]:
    print(f"{run['name']}: {', '.join(map(str, run['key_frequencies'])) or 'no Fourier circuit'}")
    for each in run["frequencies"]:
        if each["is_key"]:
            k, amplitude, neurons = each["frequency"], each["amplitude"], each["tuned_neurons"]
            print(f"  k = {k}: amplitude {amplitude:.1f}, from {neurons} neurons")
