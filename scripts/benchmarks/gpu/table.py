"""Keeps a GPU's results as data, and writes their table into the docs."""

import json
from typing import Any

from scripts.benchmarks.table import DOCS, write_block

DATA = DOCS / "performance-gpu.json"

# A row's words, and the least that each figure should be.
ROWS = {
    "paper-step": (
        "The paper's step, five runs",
        {"share_of_limit": 0.7, "ratio": 1.5, "ratio_to_eager": 4},
    ),
    "sweep": ("A whole sweep, with validation and checkpoints", {"busy_share": 0.95}),
    "desk-step": ("`desk`, 100 seeds at once", {"ratio": 5}),
    "grokking-step": ("`grokking`, 100 seeds at once", {"ratio": 5}),
    "xl-step": ("GPT-2-XL's step on one card", {"share_of_limit": 0.6}),
    "xl-spectra": ("GPT-2-XL's module spectra", {"share_of_limit": 0.6, "ratio": 3}),
    "head-patching": ("Patching all 144 attention heads of GPT-2-small, 64 pairs", {"ratio": 4}),
    "eap-ig": ("EAP-IG with 5 steps, 256 pairs", {"ratio": 2}),
}
_FIGURES = {
    "share_of_limit": "{:.0%} of the limit",
    "ratio": "{:.1f}× the best peer",
    "ratio_to_eager": "{:.1f}× eager",
    "busy_share": "the device busy {:.0%} of the time",
}


def recorded() -> dict[str, Any]:
    return json.loads(DATA.read_text("utf-8")) if DATA.exists() else {}


def publish(results: dict[str, Any]) -> None:
    """The rows of the cases that failed or were not run stay as they are."""
    rows = recorded() | {name: row for name, row in results.items() if "error" not in row}
    if rows:
        DATA.write_text(json.dumps(rows, indent=2, ensure_ascii=False) + "\n", "utf-8")
        write_block("GPU table", table(rows))


def table(rows: dict[str, Any]) -> str:
    lines = ["| case | time: jaxfourier / the best peer | target | measured |", "|---|---|---|---|"]
    for name, (words, targets) in ROWS.items():
        measured, times = "not run", ""
        if row := rows.get(name):
            figures = (
                f"{_FIGURES[key].format(row[key])}: {'met' if row[key] >= least else 'missed'}"
                for key, least in targets.items()
            )
            measured = f"{'; '.join(figures)} ({row['machine']})"
            times = _times(row)
        wanted = "; ".join(_FIGURES[key].format(least) for key, least in targets.items())
        lines.append(f"| {words} | {times} | {wanted} | {measured} |")
    return "\n".join([*lines, ""])


def _times(row: dict[str, Any]) -> str:
    """The time of one unit of work for jaxfourier and any peer. A whole sweep has no sides."""
    sides = (row["sides"][row[key]] for key in ("ours", "best_peer") if key in row)
    milliseconds = (float(f"{1e3 * side['seconds']:.3g}") for side in sides)
    text = " / ".join(f"{time:,g}" for time in milliseconds)
    return text and f"{text} ms"
