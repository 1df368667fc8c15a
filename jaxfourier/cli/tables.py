"""Formats the results of the commands that analyse models as plain text."""

import itertools
import textwrap
from collections import ChainMap
from operator import itemgetter
from typing import Any

from jaxfourier.cli.output import aligned, number, spread
from jaxfourier.cli.summaries import caveats, summary

_MAX_FILTERS_IN_FULL = 50
_FILTERS_IN_SUMMARY = 20


def embeddings(spectra: dict[str, Any]) -> str:
    sections = []
    for model in spectra["models"]:
        median = model["high_band_median"]
        rows = [["period", "magnitude", "x median", "p", "outlier", "modulo", "kappa"]]
        rows += [
            [
                f"{outlier['period']:.3g}",
                f"{outlier['magnitude']:.4f}",
                number(outlier["magnitude"] / median if median else None, ".2f"),
                f"{outlier['p_value']:.3f}",
                "yes" if outlier["is_outlier"] else "no",
                str(outlier["modulus"]),
                number(outlier["kappa"], ".2f"),
            ]
            for outlier in model["outliers"]
        ]
        kind = "tokens, median" if model["tokens"] else "numbers, high-band median"
        heading = f"{model['name']}: {model['count']} {kind} {median:.4f}"
        sections.append(f"{heading}\n{aligned(rows, '>>>>>>>')}")
    return "\n\n".join(sections + _onsets(spectra))


def _onsets(document: dict[str, Any]) -> list[str]:
    """Return a table of when each feature appears, if the document covers several revisions."""
    if not (features := document.get("revisions", {}).get("features")):
        return []
    rows = [["site", "period", "stands out from"]]
    rows += [
        [feature["site"], f"{feature['period']:.3g}", feature["onset"] or "-"]
        for feature in features
    ]
    return [aligned(rows, "<><")]


def ablation(table: dict[str, Any], all_rows: bool = False) -> str:
    scores = {arm["name"]: arm for arm in table["scores"]}
    return "\n\n".join(
        _arm_ablation(list(rows), scores[name], all_rows)
        for name, rows in itertools.groupby(table["arms"], itemgetter("name"))
    )


def _arm_ablation(rows: list[dict[str, Any]], scores: dict[str, Any], all_rows: bool) -> str:
    unfiltered = [row for row in rows if row["first_layer"] is None]  # One for each step.
    filters = [row for row in rows if row["first_layer"] is not None]
    swept = [key for key in ("step", "tau") if len({row[key] for row in filters}) > 1]
    steps = {"step": f"{rows[0]['step']} to {rows[-1]['step']}"} if "step" in swept else {}
    lines = [_heading(unfiltered[-1] | steps, max(row["seeds"] for row in unfiltered))]
    lines += caveats(scores["name"], scores)
    notes = []
    if len(filters) > _MAX_FILTERS_IN_FULL and not all_rows:
        scored = [row for row in filters if not row["degenerate"]]
        scored.sort(key=lambda row: -abs(row["accuracy_lost"]["mean"]))
        shown = scored[:_FILTERS_IN_SUMMARY]
        shown_steps = {rows[-1]["step"], *(row["step"] for row in shown)}
        rows = [row for row in unfiltered if row["step"] in shown_steps] + shown
        if shown:
            notes.append(
                f"These {len(shown)} of {len(filters):,} filters differ most from their control. "
                "--all-rows, --json and --out give all."
            )
        if degenerate := len(filters) - len(scored):
            notes.append(f"Degenerate filters, which have no scores: {degenerate:,}.")
    columns = "band", "site", "layers", "rank", "loss", "accuracy", "control", "its accuracy"
    cells = [[*swept, *columns, "over draws", "variance"]]
    cells += [[*(number(row[key], "d") for key in swept), *_ablation_row(row)] for row in rows]
    return "\n".join([*lines, aligned(cells, ">" * len(swept) + "<<>>>><>>>"), *notes])


def analyses(documents: dict[str, Any]) -> str:
    by_arm: dict[str, dict[str, Any]] = {}
    for name, document in documents.items():
        for entry in document.get("arms", ()):
            by_arm.setdefault(entry["name"], {})[name] = entry
    sections = []
    for entries in by_arm.values():
        arm = dict(ChainMap(*entries.values()))
        lines = caveats(arm["name"], arm["scores"])
        lines += [summary(name, entry) for name, entry in entries.items()]
        sections.append("\n".join([_heading(arm, len(arm["compared"])), *lines]))
    return "\n\n".join(sections + _onsets(documents))


def circuit(document: dict[str, Any]) -> str:
    return "\n\n\n".join(map(_circuit, document["runs"]))


def _circuit(run: dict[str, Any]) -> str:
    step = "" if run["step"] is None else f", step {run['step']}"
    if run["status"] in ("failed", "unfinished"):
        step += f" ({run['status']})"
    heading = (
        f"{run['name']}{step}: {run['operation']} modulo {run['modulus']}, accuracy "
        f"{run['accuracy']:.2%}, loss {run['loss']:.3g}"
    )
    sections = [heading]
    if run["mechanism"]:
        rows = [["frequency", "amplitude", "neurons", "FVE of u", "FVE of v", "loss without"]]
        for fit in run["mechanism"]["readout"]["maps"]:
            component = run["frequencies"][fit["frequency"] - 1]
            rows.append(
                [
                    str(component["frequency"]),
                    f"{component['amplitude']:.1f}",
                    str(component["tuned_neurons"]),
                    number(fit["cos_explained"], ".4f"),
                    number(fit["sin_explained"], ".4f"),
                    f"{component['dropped']['loss']:.2e}",
                ]
            )
        sections.append(aligned(rows, ">>>>>>"))
    notes = [run["reading"]] if run["reading"] else []
    notes += [f"{answer['question']} {answer['text']}" for answer in run["answers"]]
    # A console may be unable to show the Unicode minus sign.
    return "\n\n".join([*sections, *(textwrap.fill(note.replace("−", "-"), 100) for note in notes)])


def _heading(arm: dict[str, Any], runs: int) -> str:
    split = "" if arm.get("split") == "all" else "{split} "
    templates = {
        "step": "step {step}",
        "prompts": f"{{prompts:,}} {split}prompts of {{task}}",
        "shots": "{shots}-shot" if arm.get("shots") else "",
        "place": "place {place}",
        "basis": "{unembedding} W_U, {basis} basis",
        "position": "position {position}",
    }
    details = [
        template.format(**arm)
        for key, template in templates.items()
        if template and arm.get(key) is not None
    ]
    seeds = f" ({runs} seeds)" if runs > 1 else ""
    return ", ".join([arm["name"] + seeds, *details])


def _ablation_row(row: dict[str, Any]) -> list[str]:
    first, last = row["first_layer"], row["last_layer"]
    return [
        row["band"],
        row["site"],
        number(first, "d") + (f"-{last}" if last != first else ""),
        number(row["rank"]["mean"], "g"),
        spread(row["loss"], ".3f"),
        "degenerate" if row["degenerate"] else spread(row["accuracy"], ".1%"),
        row["control"] or "-",
        spread(row["control_accuracy"], ".1%"),
        number(row["control_spread"]["mean"], ".1%"),
        number(row["variance_removed"]["mean"], ".1%"),
    ]
