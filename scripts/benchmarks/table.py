"""Keeps the results as data, and writes their table into the docs."""

import json
import re
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[2] / "docs"
DATA, PAGE = DOCS / "performance.json", DOCS / "performance.md"

# A row's words, and its target: a ratio, or else a share of the limit.
ROWS = {
    "paper-step": (
        "The paper's step under `mixed`, on a CPU with bfloat16 instructions",
        1.2,
        None,
    ),
    "gpt2-step": ("GPT-2-small step, batch 16, float32", 4, 0.7),
    "gpt2-step-fastest": ("The same, each at its fastest precision", 2, None),
    "desk-step": ("`desk`, a step of one run", 5, None),
    "long-step": ("`long-addition`, a step of one run", 2, None),
    "spectra": ("All module spectra, 3,420 prompts", 6, 0.7),
    "ablation": ("The ablation table, a pass of 256 prompts", 6, None),
    "cached-run": ("`run` with every neuron cached, 256 prompts", 1, None),
    "gradient": ("`gradients` at every neuron, 256 prompts", 1, None),
    "head-patching": ("Patching all 144 attention heads, 64 pairs", 4, None),
    "eap-ig": ("EAP-IG with 5 steps, 256 pairs", 2, None),
    "grokking-step": ("Grokking step", 12, 0.7),
    "grokking-step-trimmed": ("The same, against a trimmed model", None, None),
    "own-step": ("A step of `own_loop.py`, five seeds", 1, None),
    "dft-520": ("`dft` of 10,000 signals of length 520", 1, None),
    "dft-100000": ("The same, of length 100,000", 1, None),
}


def publish(results: dict[str, Any]) -> None:
    """The rows of the cases that were not run stay as they are."""
    known = json.loads(DATA.read_text()) if DATA.exists() else {}
    rows = {name: row for name in ROWS if (row := results.get(name) or known.get(name))}
    DATA.write_text(json.dumps(rows, indent=2, ensure_ascii=False) + "\n", "utf-8")
    write_block("table", table(rows))


def write_block(name: str, text: str) -> None:
    block = re.compile(rf"(?<=<!-- {name} -->\n).*(?=<!-- end of {name} -->)", re.DOTALL)
    PAGE.write_text(block.sub(lambda _: f"\n{text}\n", PAGE.read_text("utf-8")), "utf-8")


def table(rows: dict[str, Any]) -> str:
    lines = [
        "| case | fastest peer | time | ratio (range) | share of the limit | compiling "
        "| peak memory | target |",
        "|---|---|---|---|---|---|---|---|",
        *(_line(name, rows.get(name)) for name in ROWS),
        "",
    ]
    for machine in dict.fromkeys(row["machine"] for row in rows.values()):
        own = {name: row for name, row in rows.items() if row["machine"] == machine}
        flops, streamed = (
            _span([row["rates"][key] / 1e9 for row in own.values()])
            for key in ("flops", "streamed_bytes")
        )
        which = "Run" if len(own) == len(rows) else f"{', '.join(own)}: run"
        rounds = _span([row["rounds"] for row in own.values()])
        rates = f"{flops} GFLOP/s, {streamed} GB/s"
        lines.append(f"- {which} for {rounds} rounds on {machine}: {rates}.")
    return "\n".join([*lines, ""])


def _line(name: str, row: dict[str, Any] | None) -> str:
    words, ratio, share = ROWS[name]
    target = f"{ratio}×{f' or {share:.0%}' if share else ''}" if ratio else ""
    if row is None:
        return f"| {words} | not run | | | | | | {target} |"
    sides = [row["sides"][row[key]] for key in ("ours", "best_peer")]

    def pair(key: str, unit: str, digits: int, scale: float = 1) -> str:
        return " / ".join(f"{scale * side[key]:,.{digits}f}" for side in sides) + f" {unit}"

    if ratio:
        is_met = row["ratio"] >= ratio or (share is not None and row["share_of_limit"] >= share)
        target += ": met" if is_met else ": missed"
    seconds, (low, high) = sides[0]["seconds"], row["ratio_range"]
    cells = [
        words + (" (ours bfloat16)" if "bfloat16" in row["ours"] else ""),
        row["best_peer"],
        pair("seconds", "s", 1)
        if seconds >= 2
        else pair("seconds", "ms", int(seconds < 0.02), 1e3),
        f"**{row['ratio']:.1f}** ({low:.1f}–{high:.1f})",
        f"{row['share_of_limit']:.0%}",
        pair("compile_seconds", "s", 0),
        pair("peak_gigabytes", "GB", 1),
        target,
    ]
    return f"| {' | '.join(cells)} |"


def _span(values: list[float]) -> str:
    return "–".join(dict.fromkeys(f"{at:.0f}" for at in (min(values), max(values))))
