"""The commands' JSON documents as plain text."""

import itertools
import textwrap
from collections import ChainMap
from collections.abc import Callable
from operator import itemgetter
from typing import Any

_PEAKS_SHOWN = 5
_ARMS_SHOWN = 4


def runs(summary: dict[str, Any]) -> str:
    rows = [["arm", "seed", "status", "step", "validation", "test", "test loss"]]
    rows += [
        [
            run["arm"],
            str(run["seed"]),
            run["status"],
            f"{run['step']}/{run['total_steps']}",
            _number(run["val_accuracy"], ".2%"),
            _number(run["test_accuracy"], ".2%"),
            _number(run["test_loss"], ".1e" if 0 < (run["test_loss"] or 0) < 1e-3 else ".4f"),
        ]
        for run in summary["runs"]
    ]
    failed = (run for run in summary["runs"] if run["error"])
    notes = [f"{run['arm']}/seed-{run['seed']}: {run['error']}." for run in failed]
    return "\n".join([_aligned(rows, "<><>>>>"), *notes])


def plan(planned: dict[str, Any]) -> str:
    devices = planned["devices"]
    is_cpu = devices["platform"] == "cpu"
    usable = f"{_size(devices['memory_bytes'])} usable {'in all' if is_cpu else 'on each'}"
    sections = [f"{devices['name']}: {_counted(devices['count'], 'device')}, {usable}"]
    for group in planned["groups"]:
        layout, arms = group["layout"], group["arms"]
        traits = [
            f"{layout['run']} run x {layout['data']} data",
            f"{_counted(layout['runs_per_device'], 'run')} on a device",
            *["weights sharded"] * layout["shard"],
            *["recomputed"] * layout["recompute"],
            *[f"{layout['accumulate']} accumulations"] * (layout["accumulate"] > 1),
        ]
        rows = [
            ["  runs", f"{group['runs']:,} of {group['parameters']:,} parameters"],
            ["  layout", ", ".join(traits)],
            ["  waves", f"{group['waves']:,}, with {group['idle_share']:.0%} of the devices idle"],
            ["  memory", _size(group["memory_per_device_bytes"]) + " on a device" * (not is_cpu)],
            ["  steps", f"{group['steps']:,}"],
            ["  FLOPs", f"{group['flops']:.2g}"],
            ["  checkpoint", _size(group["checkpoint_bytes"])],
            *[["  DOES NOT FIT", group["problem"]]] * (not group["fits"]),
        ]
        more = f" and {len(arms) - _ARMS_SHOWN} more" if len(arms) > _ARMS_SHOWN else ""
        sections.append(f"{', '.join(arms[:_ARMS_SHOWN])}{more}\n{_aligned(rows, '<<')}")
    kept = _size(planned["disk_bytes"])
    return "\n\n".join([*sections, f"In all {planned['flops']:.2g} FLOPs, and {kept} to keep."])


def presets(listing: dict[str, Any]) -> str:
    return _aligned([[each["name"], each["description"]] for each in listing["presets"]], "<<")


def embeddings(spectra: dict[str, Any]) -> str:
    sections = []
    for model in spectra["models"]:
        median = model["high_band_median"]
        rows = [["period", "magnitude", "x median", "p", "outlier", "modulo", "kappa"]]
        rows += [
            [
                f"{outlier['period']:.3g}",
                f"{outlier['magnitude']:.4f}",
                _number(outlier["magnitude"] / median if median else None, ".2f"),
                f"{outlier['p_value']:.3f}",
                "yes" if outlier["is_outlier"] else "no",
                str(outlier["modulus"]),
                _number(outlier["kappa"], ".2f"),
            ]
            for outlier in model["outliers"]
        ]
        heading = f"{model['name']}: {model['count']} numbers, high-band median {median:.4f}"
        sections.append(f"{heading}\n{_aligned(rows, '>>>>>>>')}")
    return "\n\n".join(sections)


def ablation(table: dict[str, Any]) -> str:
    sections = []
    for _, group in itertools.groupby(table["arms"], itemgetter("name")):
        unfiltered, *filters = group
        rows = [["band", "site", "layers", "rank", "loss", "accuracy", "control", "variance"]]
        rows += [_ablation_row(row) for row in (unfiltered, *filters)]
        heading = _heading(unfiltered, unfiltered["seeds"])
        sections.append(f"{heading}\n{_aligned(rows, '<<>>>>>>')}")
    return "\n\n".join(sections)


def analyses(documents: dict[str, Any]) -> str:
    by_arm: dict[str, dict[str, Any]] = {}
    for name, document in documents.items():
        for entry in document["arms"]:
            by_arm.setdefault(entry["name"], {})[name] = entry
    sections = []
    for entries in by_arm.values():
        arm = dict(ChainMap(*entries.values()))
        lines = [_ANALYSES[name](entry) for name, entry in entries.items()]
        sections.append("\n".join([_heading(arm, len(arm["compared"])), *lines]))
    return "\n\n".join(sections)


def circuit(document: dict[str, Any]) -> str:
    return "\n\n\n".join(map(_circuit, document["runs"]))


def _circuit(run: dict[str, Any]) -> str:
    step = "" if run["step"] is None else f", step {run['step']}"
    step += f" ({run['status']})" * (run["status"] in ("failed", "unfinished"))
    heading = (
        f"{run['name']}{step}: {run['operation']} modulo {run['modulus']}, accuracy "
        f"{run['accuracy']:.2%}, loss {run['loss']:.3g}"
    )
    sections = [heading]
    if run["mechanism"]:
        rows = [["frequency", "amplitude", "neurons", "FVE of u", "FVE of v", "loss without"]]
        for fit in run["mechanism"]["readout"]["maps"]:
            each = run["frequencies"][fit["frequency"] - 1]
            rows.append(
                [
                    str(each["frequency"]),
                    f"{each['amplitude']:.1f}",
                    str(each["tuned_neurons"]),
                    _number(fit["cos_explained"], ".4f"),
                    _number(fit["sin_explained"], ".4f"),
                    f"{each['dropped']['loss']:.2e}",
                ]
            )
        sections.append(_aligned(rows, ">>>>>>"))
    notes = [run["reading"]] if run["reading"] else []
    notes += [f"{answer['question']} {answer['text']}" for answer in run["answers"]]
    # A console may not have the minus sign.
    return "\n\n".join([*sections, *(textwrap.fill(at.replace("−", "-"), 100) for at in notes)])


def _heading(arm: dict[str, Any], runs: int) -> str:
    parts = {
        "step": "step {step}",
        "prompts": "{prompts:,} {split} prompts of {task}",
        "shots": "{shots}-shot" if arm.get("shots") else "",
        "basis": "{unembedding} W_U, {basis} basis",
        "position": "position {position}",
    }
    shown = [text.format(**arm) for key, text in parts.items() if text and arm.get(key) is not None]
    return ", ".join([arm["name"] + f" ({runs} seeds)" * (runs > 1), *shown])


def _ablation_row(row: dict[str, Any]) -> list[str]:
    first, last = row["first_layer"], row["last_layer"]
    return [
        row["band"],
        row["site"],
        _number(first, "d") + (f"-{last}" if last != first else ""),
        _number(row["rank"]["mean"], "g"),
        _spread(row["loss"], ".3f"),
        "degenerate" if row["degenerate"] else _spread(row["accuracy"], ".1%"),
        _spread(row["control_accuracy"], ".1%"),
        _number(row["variance_removed"]["mean"], ".1%"),
    ]


def _errors(arm: dict[str, Any]) -> str:
    errors = arm["pooled"]
    modular = ", ".join(f"mod {base} {errors[f'accuracy_mod_{base}']:.2%}" for base in (2, 5, 10))
    return (
        f"Accuracy {errors['accuracy']:.2%}; {modular}. Of {errors['wrong']:,} wrong numbers, "
        f"{errors['within_2']:,} are within 2 and {errors['multiple_of_10']:,} off by tens."
    )


def _peaks(arm: dict[str, Any]) -> str:
    rows = [["site", "period", "x median", "x baseline", "explained"]]
    for _, peaks in itertools.groupby(arm["pooled"]["peaks"], itemgetter("site")):
        rows += [
            [
                peak["site"],
                f"{peak['period']:.3g}",
                _spread(peak["over_median"], ".1f"),
                _spread(peak["over_baseline"], ".1f"),
                _spread(peak["explained"], ".0%"),
            ]
            for peak in itertools.islice(peaks, _PEAKS_SHOWN)
        ]
    return f"Largest components of the modules' high band:\n{_aligned(rows, '<>>>>')}"


def _heads(arm: dict[str, Any]) -> str:
    heads = [f"{layer}.{head}" for layer, head in arm["pooled"]["strongest"][:_PEAKS_SHOWN]]
    return (
        f"Heads of {arm['compared'][0]} that follow the answer most: {', '.join(heads) or 'none'}."
    )


def _probes(arm: dict[str, Any]) -> str:
    first, stream = arm["seeds"][0], arm["mean"]["kappa"][-1]
    lines = [
        f"Probes for the answer mod {modulus}, kappa after each layer: "
        f"{' '.join(_number(layer[at], '.2f') for layer in stream)}."
        for at, modulus in enumerate(first["moduli"])
    ]
    spikes = sorted(first["outliers"], key=itemgetter("height"), reverse=True)
    periods = _periods(list(dict.fromkeys(spike["period"] for spike in spikes))) or "none"
    return "\n".join([*lines, f"Outliers in the modules of {first['name']}: {periods}."])


def _patching(arm: dict[str, Any]) -> str:
    rows = [["layer", *map(ascii, arm["seeds"][0]["tokens"])]]
    rows += [
        [str(at), *(f"{rise:.2f}" for rise in layer)]
        for at, layer in enumerate(arm["mean"]["rise"][-1])
    ]
    return (
        f"Rise of the right logit, with the stream patched:\n{_aligned(rows, '>' * len(rows[0]))}"
    )


def _helix(arm: dict[str, Any]) -> str:
    full, helix, pca = (max(arm["mean"][form]) for form in ("full", "helix", "pca"))
    return (
        f"At their best layers, the operand's helix raises the right logit by {helix:.2f}, PCA by "
        f"{pca:.2f}, and the full state by {full:.2f}."
    )


def _steering(arm: dict[str, Any]) -> str:
    operand, answer = (max(place[0]) for place in arm["mean"]["predicted"])
    return (
        f"Turning periods 10 and 5 moves the last digit as predicted in up to {operand:.0%} of the "
        f"prompts at the operand, and {answer:.0%} at the answer."
    )


def _periods(periods: list[float]) -> str:
    return ", ".join(f"{period:.3g}" for period in periods[:_PEAKS_SHOWN])


_ANALYSES: dict[str, Callable[[dict[str, Any]], str]] = {
    "embeddings": lambda arm: (
        "Largest high periods of the embedding: "
        f"{_periods([each['period'] for each in arm['pooled']['bare']['outliers']])}."
    ),
    "clusters": lambda arm: (
        f"Clusters agree with size by {arm['mean']['size_agreement']:.2f}, and with the last "
        f"digit by {arm['mean']['digit_agreement']:.2f}."
    ),
    "errors": _errors,
    "lens": lambda arm: (
        f"Lens, exact after each layer: {' '.join(f'{at:.0%}' for at in arm['mean']['exact'][1:])}."
    ),
    "spectra": _peaks,
    "heads": _heads,
    "probes": _probes,
    "patching": _patching,
    "helix": _helix,
    "steering": _steering,
    "prompt": lambda arm: "{name} answers {answer} to {prompt!r}.".format(**arm["seeds"][0]),
    "reconstruction": lambda arm: (
        f"Largest periods of the final logits: {_periods(arm['seeds'][0]['periods'])}."
    ),
}


def _spread(value: dict[str, float | None], form: str) -> str:
    deviation = "" if value["deviation"] is None else f" +-{value['deviation']:{form}}"
    return _number(value["mean"], form) + deviation


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def _aligned(rows: list[list[str]], sides: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = [f"{side}{width}" for side, width in zip(sides, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, forms)).rstrip() for row in rows)
