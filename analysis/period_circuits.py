"""The circuits of periods 2 and 5 and of the low band: python analysis/period_circuits.py RUN..."""

import argparse
import itertools
from pathlib import Path

import pandas as pd

import jaxfourier

PERIODS = 2, 5, "low"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sources", nargs="+", help="models or runs, such as runs/desk/frozen/seed-*")
parser.add_argument("--out", type=Path, required=True, help="a folder for the tables and figures")
parser.add_argument("--limit", type=int, default=256, help="the number of pairs")
parser.add_argument("--das-layers", type=int, nargs="*", default=[-2, -1])
parser.add_argument("--das-steps", type=int, default=300)
options = parser.parse_args()
options.out.mkdir(parents=True, exist_ok=True)


def module(names):
    """Attention heads are numbered differently in each seed, so seeds are compared by module."""
    return names.str.split(".").str[0]


def edge_share(edges, is_chosen):
    return edges.score[is_chosen].sum() / edges.score.sum()


circuits, overlaps, subspaces, by_module = [], [], [], {period: [] for period in PERIODS}
for number, source in enumerate(options.sources):
    subject, edges = jaxfourier.load(source), {}
    for period in PERIODS:
        found = jaxfourier.edge_attribution(subject, period=period, limit=options.limit)
        row = {"model": subject.name, "period": period, "clean": found.clean}
        circuits.append(row := row | {"corrupt": found.corrupt, "gap_error": found.gap_error})
        if not found.has_gap:
            print(f"{subject.name}, {found.metric_name}: no gap, so no circuit", flush=True)
            continue
        table, circuit = found.to_frame(), found.circuit(faithfulness=0.9)
        edges[period] = set(circuit.edges)
        modules = [module(table.sender), module(table.receiver)]
        by_module[period].append(table.groupby(modules).score.sum())
        into_logits = table[table.receiver == "logits"]
        row |= {
            "edges": len(circuit.edges),
            "of": len(table),
            "faithfulness": circuit.faithfulness,
            "random": found.faithfulness_curve([circuit.top], controls=3).random[0],
            "from_attention": edge_share(into_logits, into_logits.sender.str.startswith("a")),
            "from_mlps": edge_share(into_logits, into_logits.sender.str.startswith("m")),
        }
        circuit.to_frame().to_csv(options.out / f"edges-{number}-{period}.csv", index=False)
        jaxfourier.plot(circuit).savefig(options.out / f"circuit-{number}-{period}.png")
        print(f"{subject.name}, {found.metric_name}: {len(circuit.edges)} edges", flush=True)
    shared = {
        f"{first} and {second}": len(edges[first] & edges[second])
        / len(edges[first] | edges[second])
        for first, second in itertools.combinations(edges, 2)
    }
    overlaps.append({"model": subject.name} | shared)
    for layer in options.das_layers:
        # The five periods of the last digit have nine directions in all.
        found = jaxfourier.das(subject, "answer % 10", ("resid", layer), 9, steps=options.das_steps)
        subspaces.append(found.to_frame().assign(model=subject.name, layer=found.site[1]))
        jaxfourier.plot(found).savefig(options.out / f"das-{number}-{found.site[1]}.png")

tables = {"circuits": pd.DataFrame(circuits), "shared-edges": pd.DataFrame(overlaps)}
if subspaces:
    tables["subspaces"] = pd.concat(subspaces)
agreement = [
    {"period": period, "correlation": first.corr(second)}
    for period, scores in by_module.items()
    for first, second in itertools.combinations(scores, 2)
]
if agreement:
    by_period = pd.DataFrame(agreement).groupby("period", sort=False).correlation
    tables["agreement"] = by_period.agg(["min", "mean"]).reset_index()
for name, table in tables.items():
    table.to_csv(options.out / f"{name}.csv", index=False)
    print(f"\n{name}\n{table.round(2).to_string(index=False)}")
