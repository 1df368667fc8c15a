"""Summarises each analysis of an arm in a few lines of plain text."""

import itertools
import json
import textwrap
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from jaxfourier.cli.output import aligned, number, spread

_PEAKS_SHOWN = 5
_GROUPS_SHOWN = 30


def summary(name: str, arm: dict[str, Any]) -> str:
    """Return the summary of one analysis. One that has no formatter is shown as shortened JSON."""
    if name in SUMMARIES:
        return SUMMARIES[name](arm)
    values = json.loads(json.dumps(arm.get("mean") or arm["seeds"][0]), parse_float=_rounded)
    return textwrap.shorten(f"{name}: {json.dumps(values)[1:-1]}", 300, placeholder=" ...")


def caveats(name: str, scores: dict[str, Any] | None) -> list[str]:
    """Return the warnings that a reader needs before reading any analysis of this arm."""
    lines = []
    if scores and (unable_seeds := scores["seeds_unable"]):
        seeds = scores["seeds"]
        which_seeds = f" in {unable_seeds} of {seeds} seeds" if unable_seeds < seeds else ""
        lines.append(
            f"{name} cannot do the task{which_seeds}: its accuracy is "
            f"{spread(scores['accuracy'], '.1%')}, where one constant answer gets "
            f"{scores['guess_accuracy']:.1%}. Its analyses do not show how the task is solved."
        )
    if scores and (leaked := scores.get("leaked_prompts")):
        lines.append(
            f"{name} has a leak: it, or what it started from, was trained on {leaked:,} of the "
            "problems, in some wording or order."
        )
    if scores and scores["last_number_accuracy"]["mean"] is not None:
        whole, last = (spread(scores[key], ".1%") for key in ("accuracy", "last_number_accuracy"))
        lines.append(
            f"{name} has {whole} of the whole texts right, and {last} of the last numbers."
        )
    if scores and scores["swapped_accuracy"]["mean"] is not None:
        accuracy, swapped = (spread(scores[key], ".1%") for key in ("accuracy", "swapped_accuracy"))
        lines.append(
            f"The task has only a <= b. {name} has {accuracy}; with a and b swapped, {swapped}."
        )
    return lines


def _rounded(value: str | float) -> float:
    return float(f"{float(value):.3g}")


def _errors(arm: dict[str, Any]) -> str:
    errors = arm["pooled"]
    if errors["multiple_of_10"] is None:
        near = "" if errors["within_2"] is None else f", {errors['within_2']:,} within 2 classes"
        return f"Accuracy {errors['accuracy']:.2%}; {errors['wrong']:,} wrong{near}."
    modular = ", ".join(f"mod {base} {errors[f'accuracy_mod_{base}']:.2%}" for base in (2, 5, 10))
    return (
        f"Accuracy {errors['accuracy']:.2%}; {modular}. Of {errors['wrong']:,} wrong numbers, "
        f"{errors['within_2']:,} are within 2 and {errors['multiple_of_10']:,} off by tens."
    )


def _lens(arm: dict[str, Any]) -> str:
    shares = " ".join(f"{share:.0%}" for share in arm["mean"]["exact"][1:])
    return f"Lens, exact after each layer: {shares}."


def _peaks(arm: dict[str, Any]) -> str:
    rows = [["site", "period", "x median", "x baseline", "explained"]]
    for _, peaks in itertools.groupby(arm["pooled"]["peaks"], itemgetter("site")):
        rows += [
            [
                peak["site"],
                f"{peak['period']:.3g}",
                spread(peak["over_median"], ".1f"),
                spread(peak["over_baseline"], ".1f"),
                spread(peak["explained"], ".0%"),
            ]
            for peak in itertools.islice(peaks, _PEAKS_SHOWN)
        ]
    return f"Largest components of the modules' high band:\n{aligned(rows, '<>>>>')}"


def _heads(arm: dict[str, Any]) -> str:
    if arm["scores"]["seeds_unable"] == arm["scores"]["seeds"]:
        return "No head is named, since the model cannot do the task."
    heads = [f"{layer}.{head}" for layer, head in arm["pooled"]["strongest"][:_PEAKS_SHOWN]]
    return (
        f"Heads of {arm['compared'][0]} that follow the answer most: {', '.join(heads) or 'none'}."
    )


def _probes(arm: dict[str, Any]) -> str:
    first_seed = arm["seeds"][0]
    residual_kappas = arm["mean"]["kappa"][-1]
    variable = "the answer" if first_seed["variable"] == "answer" else ascii(first_seed["variable"])
    residue = "" if first_seed["is_categorical"] else " mod {}"
    lines = [
        f"Probes for {variable}{residue.format(modulus)}, kappa after each layer: "
        f"{' '.join(number(layer[column], '.2f') for layer in residual_kappas)}."
        for column, modulus in enumerate(first_seed["moduli"])
    ]
    spikes = sorted(first_seed["outliers"], key=itemgetter("height"), reverse=True)
    periods = _periods(list(dict.fromkeys(spike["period"] for spike in spikes))) or "none"
    return "\n".join([*lines, f"Outliers in the modules of {first_seed['name']}: {periods}."])


def _patching(arm: dict[str, Any]) -> str:
    rows = [["layer", *map(ascii, arm["seeds"][0]["tokens"])]]
    rows += [
        [str(depth), *(f"{rise:.2f}" for rise in layer)]
        for depth, layer in enumerate(arm["mean"]["rise"][-1])
    ]
    table = aligned(rows, ">" * len(rows[0]))
    return f"Rise of the {_score(arm)}, with the stream patched:\n{table}"


def _score(arm: dict[str, Any]) -> str:
    score = arm["seeds"][0]["score"]
    return "right logit" if score == "logit" else score


def _helix(arm: dict[str, Any]) -> str:
    full, helix, pca = (max(arm["mean"][form]) for form in ("full", "helix", "pca"))
    return (
        f"At their best layers, the operand's helix raises the {_score(arm)} by {helix:.2f}, PCA "
        f"by {pca:.2f}, and the full state by {full:.2f}."
    )


def _answer_helix(arm: dict[str, Any]) -> str:
    forms = ("helix", "pca", "full", "shuffled")
    return (
        "At the last token, the answer's helix raises the {} by {:.2f}, PCA by {:.2f}, the full "
        "state by {:.2f}, and a helix of shuffled answers by {:.2f}."
    ).format(_score(arm), *(max(arm["mean"][form]) for form in forms))


def _neurons(arm: dict[str, Any]) -> str:
    pooled = arm["pooled"]
    needed, by_chance = (spread(pooled[key], ",.0f") for key in ("needed", "control_needed"))
    fits = ", ".join(f"{fit} {count}" for fit, count in pooled["better_fits"].items())
    return (
        f"Of {arm['seeds'][0]['kept'][-1]:,} neurons at the last token, the top {needed} keep the "
        f"accuracy, or {by_chance} random ones. The better fit, of up to 200 a seed: {fits}."
    )


def _plane(arm: dict[str, Any]) -> str:
    shares = " ".join(number(share, ".1%") for share in arm["mean"]["by_carries"])
    return f"Accuracy by the number of carries, from none: {shares or 'this task has none'}."


def _groups(arm: dict[str, Any]) -> str:
    groups = arm["seeds"][0]
    columns = groups["variable"], groups["value"], groups["count"], arm["mean"]["accuracy"]
    rows = [
        [ascii(variable)[1:-1], ascii(value)[:40], f"{count:,}", f"{accuracy:.1%}"]
        for variable, value, count, accuracy in zip(*columns, strict=True)
    ]
    table = aligned([["by", "value", "prompts", "accuracy"], *rows[:_GROUPS_SHOWN]], "<<>>")
    hidden = len(rows) - _GROUPS_SHOWN
    return table + (f"\nand {hidden:,} more groups, which --json lists." if hidden > 0 else "")


def _prompt(arm: dict[str, Any]) -> str:
    first = arm["seeds"][0]
    answer = repr(first["classes"][first["answer"]]) if first["classes"] else first["answer"]
    return f"{first['name']} answers {answer} to {first['prompt']!r}."


def _places(arm: dict[str, Any]) -> str:
    titles = {"place": "digit, from the last", "carries": "carries, from 0", "length": "length"}
    return "\n".join(
        f"Accuracy by {title}: {' '.join(number(share, '.1%') for share in shares)}."
        for kind, title in titles.items()
        if (shares := arm["mean"][f"by_{kind}"])
    )


def _digits(arm: dict[str, Any]) -> str:
    accuracies = arm["mean"]["accuracy"][-1][-1]
    [chance] = arm["mean"]["chance"][-1]
    name = arm["seeds"][0]["numbers"][-1]
    shares = (
        f"{accuracy:.0%} ({guess_accuracy:.0%})"
        for accuracy, guess_accuracy in zip(accuracies, chance, strict=True)
        if accuracy is not None
    )
    return (
        f"Digit probes of {'the answer' if name == 'answer' else ascii(name)}, from its last digit "
        f"(chance): {' '.join(shares) or 'none'}."
    )


def _steering(arm: dict[str, Any]) -> str:
    operand, answer = (max(place[0]) for place in arm["mean"]["predicted"])
    return (
        f"Turning periods 10 and 5 moves the last digit as predicted in up to {operand:.0%} of the "
        f"prompts at the operand, and {answer:.0%} at the answer."
    )


def _periods(periods: list[float]) -> str:
    rounded = map(_rounded, periods[:_PEAKS_SHOWN])
    return ", ".join(f"{period:g}" for period in rounded)  # 1000, and not 1e+03.


SUMMARIES: dict[str, Callable[[dict[str, Any]], str]] = {
    "embeddings": lambda arm: (
        "Largest high periods of the embedding: "
        f"{_periods([peak['period'] for peak in arm['pooled']['bare']['outliers']])}."
    ),
    "clusters": lambda arm: (
        f"Clusters agree with size by {arm['mean']['size_agreement']:.2f}, and with the last "
        f"digit by {arm['mean']['digit_agreement']:.2f}."
    ),
    "errors": _errors,
    "lens": _lens,
    "spectra": _peaks,
    "heads": _heads,
    "probes": _probes,
    "patching": _patching,
    "helix": _helix,
    "answer-helix": _answer_helix,
    "neurons": _neurons,
    "plane": _plane,
    "groups": _groups,
    "places": _places,
    "digits": _digits,
    "steering": _steering,
    "prompt": _prompt,
    "reconstruction": lambda arm: (
        f"Largest periods of the final logits: {_periods(arm['seeds'][0]['periods'])}."
    ),
}
