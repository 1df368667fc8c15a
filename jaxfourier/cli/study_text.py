"""Studies, their plans and their runs as plain text."""

import shlex
from typing import Any

from jaxfourier.cli.output import aligned, number

_ARMS_SHOWN = 4


def runs(summary: dict[str, Any]) -> str:
    rows = [["arm", "seed", "status", "step", "validation", "test", "test loss"]]
    rows += [
        [
            run["arm"],
            str(run["seed"]),
            run["status"],
            f"{run['step']}/{run['total_steps']}",
            number(run["val_accuracy"], ".2%"),
            *_test_scores(run),
        ]
        for run in summary["runs"]
    ]
    failed = (run for run in summary["runs"] if run["error"])
    notes = [f"{run['arm']}/seed-{run['seed']}: {run['error'].rstrip('.')}." for run in failed]
    notes += [
        f"{run['arm']}/seed-{run['seed']}: {_leak(run, run['clean_test_accuracy'])}"
        for run in summary["runs"]
        if run["leaked_test_prompts"]
    ]
    return "\n".join([aligned(rows, "<><>>>>"), *notes])


def _test_scores(run: dict[str, Any]) -> list[str]:
    if run["leaked_test_prompts"]:
        return [number(run["clean_test_accuracy"], ".2%"), "-"]
    loss_format = ".1e" if 0 < (run["test_loss"] or 0) < 1e-3 else ".4f"
    return [number(run["test_accuracy"], ".2%"), number(run["test_loss"], loss_format)]


def _leak(scores: dict[str, Any], clean: float | None) -> str:
    rest = "That is all of them." if clean is None else "Its test accuracy is on the others alone."
    return f"its parent was trained on {scores['leaked_test_prompts']:,} test prompts. {rest}"


def comparison(compared: dict[str, Any]) -> str:
    def interval(value: dict[str, Any], form: str) -> str:
        mean, low, high = (number(value[key], form) for key in ("mean", "low", "high"))
        return mean if low == high else f"{mean} ({low} to {high})"

    rows = [["study", "arm", "seeds", "test accuracy", "difference", "steps to 99%"]]
    rows += [
        [
            arm["study"],
            arm["arm"],
            str(arm["finished"]),
            interval(arm["test_accuracy"], ".1%"),
            interval(arm["accuracy_difference"], "+.1%"),
            interval(arm["steps_to_99"], ",.0f"),
        ]
        for arm in compared["arms"]
    ]
    notes = [
        f"{arm['name']} differs from {arm['reference']} in "
        f"{', '.join(each['key'] for each in arm['differences']) or 'no key'}."
        for arm in compared["arms"][1:]
    ]
    notes += [
        f"{arm['name']}: {_leak(arm, arm['clean_test_accuracy']['mean'])}"
        for arm in compared["arms"]
        if arm["leaked_test_prompts"]
    ]
    notes += [
        f"{arm['name']}: identical seeds count once, so its {arm['finished']} seeds are "
        f"{_counted(arm['distinct_runs'], 'run')}."
        for arm in compared["arms"]
        if arm["distinct_runs"] < arm["finished"]
    ]
    legend = "Means with 95% intervals. Differences are from the first arm, seed by seed."
    return "\n".join([aligned(rows, "<<>>>>"), legend, *notes])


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
            ["  trained", f"{group['trained_parameters']:,} parameters"],
            ["  layout", ", ".join(traits)],
            ["  waves", f"{group['waves']:,}, with {group['idle_share']:.0%} of the devices idle"],
            ["  memory", _size(group["memory_per_device_bytes"]) + " on a device" * (not is_cpu)],
            ["  steps", f"{group['steps']:,}"],
            ["  FLOPs", f"{group['flops']:.2g}"],
            ["  checkpoint", _size(group["checkpoint_bytes"])],
        ]
        if least := group["least_seconds"]:
            rows.append(["  least time", f"{_duration(least)}, bound by {group['bound_by']}"])
        if not group["fits"]:
            rows.append(["  DOES NOT FIT", group["problem"]])
        more = f" and {len(arms) - _ARMS_SHOWN} more" if len(arms) > _ARMS_SHOWN else ""
        sections.append(f"{', '.join(arms[:_ARMS_SHOWN])}{more}\n{aligned(rows, '<<')}")
    kept = _size(planned["disk_bytes"])
    timing = (
        "No least time: the speed of these devices is not known. Name some, as in --devices h100."
    )
    if least := planned["least_seconds"]:
        timing = f"The steps take at least {_duration(least)}, at the devices' peak rates."
    total = f"In all {planned['flops']:.2g} FLOPs, and {kept} to keep.\n{timing}"
    return "\n\n".join([*sections, total])


def launch(launched: dict[str, Any]) -> str:
    if launched["commands"]:
        return "\n".join(launched["commands"])
    status = shlex.join(["jaxfourier", "status", launched["out"]])
    return f"The sweep is done, and {launched['name']} is deleted. See its runs with: {status}"


def presets(listing: dict[str, Any]) -> str:
    return aligned([[each["name"], each["description"]] for each in listing["presets"]], "<<")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _duration(seconds: float) -> str:
    units = ("days", 86_400), ("hours", 3_600), ("minutes", 60)
    name, length = next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))
    return f"{seconds / length:,.{1 if seconds >= 1 else 4}f} {name}"


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
