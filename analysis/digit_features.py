"""Do models use the periods of their digit tokens? python analysis/digit_features.py RUN..."""

import argparse

import jaxfourier

PERIODS = (10, 5, 2)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("runs", nargs="+", help="runs such as runs/study/main/seed-0")

for run in parser.parse_args().runs:
    [spectrum] = jaxfourier.embeddings(run, tokens=list("0123456789"))["models"]
    peaks = {peak["period"]: peak for peak in spectrum["outliers"]}
    variance = sum(magnitude**2 for magnitude in spectrum["magnitudes"][1:])

    bands = [str(period) for period in PERIODS]
    plain, *filtered = jaxfourier.ablate(run, bands=bands, sites=["both"], limit=1000)["rows"]
    print(f"{run}: the units digit is right in {plain['accuracy']:.1%}")
    for period, row in zip(PERIODS, filtered, strict=True):
        peak = peaks[period]
        print(
            f"  period {period}: {peak['magnitude'] ** 2 / variance:.0%} of the embedding's "
            f"variance, p = {peak['p_value']:.4f}; accuracy without it {row['accuracy']:.1%}, "
            f"control {row['control_accuracy']:.1%}"
        )
