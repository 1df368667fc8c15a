"""The paper's filter table, with controls: python analysis/ablation_table.py SOURCE"""

import argparse

import jaxfourier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a model, or one run such as runs/desk/frozen/seed-0")
table = jaxfourier.ablate(jaxfourier.load(parser.parse_args().source))

print("band     site  rank  accuracy  control")
for row in table["rows"]:
    scores = [row["accuracy"], row["control_accuracy"]]
    shown = (
        "degenerate"
        if row["degenerate"]
        else "".join(f"{at:9.1%}" for at in scores if at is not None)
    )
    print(f"{row['band']:8} {row['site']:5} {row['rank']:4} {shown}  {row['control'] or ''}")
