"""GPT-2's circuit for comparing years: python analysis/greater_than.py greater_than_data.csv

The file is that of Hanna et al.'s EAP-IG, with the columns clean, corrupted and label.
"""

import argparse

import jax
import numpy as np
import pandas as pd

import jaxfourier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--rows", type=int, help="how many of the first rows to use; by default, all")
parser.add_argument("--figure", help="a file for the graph of the last circuit")
options = parser.parse_args()

subject, rows = jaxfourier.load(options.model), pd.read_csv(options.file, nrows=options.rows)
rows[["clean", "corrupted"]] = "<|endoftext|>" + rows[["clean", "corrupted"]]
problems = jaxfourier.problems(rows, columns={"prompt": "clean", "corrupt_prompt": "corrupted"})
years = np.ravel([subject.encode(f"{year:02d}") for year in range(100)])


def later_years(logits, columns):
    """The probability of the years above the label, less that of the others."""
    signs = np.where(np.arange(100) > columns["label"][:, None], 1, -1)
    return (jax.nn.softmax(logits)[:, years] * signs).sum(axis=1)


for name, steps in {"EAP": 1, "EAP-IG": 5}.items():
    found = jaxfourier.edge_attribution(subject, problems=problems, metric=later_years, steps=steps)
    table, circuit = found.to_frame(), found.circuit(top=200)
    sender, receiver, score = table.iloc[0]
    print(
        f"{name}: clean {found.clean:.4f}, corrupt {found.corrupt:.4f}, circuit "
        f"{circuit.metric:.4f} with {len(circuit.edges)} of {len(table):,} edges; the largest "
        f"score is {score:.4f}, {sender} to {receiver}"
    )
if options.figure:
    jaxfourier.plot(circuit).savefig(options.figure)
