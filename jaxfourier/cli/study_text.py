"""Formats studies, their plans and their runs as plain text."""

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
        f"{run['arm']}/seed-{run['seed']}: {_leak_note(run, run['clean_test_accuracy'])}"
        for run in summary["runs"]
        if run["leaked_test_prompts"]
    ]
    return "\n".join([aligned(rows, "<><>>>>"), *notes])


def _test_scores(run: dict[str, Any]) -> list[str]:
    if run["leaked_test_prompts"]:
        return [number(run["clean_test_accuracy"], ".2%"), "-"]
    loss_format = ".1e" if 0 < (run["test_loss"] or 0) < 1e-3 else ".4f"
    return [number(run["test_accuracy"], ".2%"), number(run["test_loss"], loss_format)]


def _leak_note(scores: dict[str, Any], clean_accuracy: float | None) -> str:
    consequence = (
        "That is all of them."
        if clean_accuracy is None
        else "Its test accuracy is on the others alone."
    )
    return (
        f"it or its parent was trained on {scores['leaked_test_prompts']:,} test prompts. "
        f"{consequence}"
    )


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
        f"{', '.join(change['key'] for change in arm['differences']) or 'no key'}."
        for arm in compared["arms"][1:]
    ]
    notes += [
        f"{arm['name']}: {_leak_note(arm, arm['clean_test_accuracy']['mean'])}"
        for arm in compared["arms"]
        if arm["leaked_test_prompts"]
    ]
    notes += [
        f"{arm['name']}: identical seeds count once, so its {arm['finished']} seeds are "
        f"{_count_with_noun(arm['distinct_runs'], 'run')}."
        for arm in compared["arms"]
        if arm["distinct_runs"] < arm["finished"]
    ]
    legend = "Means with 95% intervals. Differences are from the first arm, seed by seed."
    return "\n".join([aligned(rows, "<<>>>>"), legend, *notes])


def plan(planned: dict[str, Any]) -> str:
    devices = planned["devices"]
    is_cpu = devices["platform"] == "cpu"
    usable = f"{_format_bytes(devices['memory_bytes'])} usable {'in all' if is_cpu else 'on each'}"
    sections = [f"{devices['name']}: {_count_with_noun(devices['count'], 'device')}, {usable}"]
    for group in planned["groups"]:
        layout = group["layout"]
        arms = group["arms"]
        layout_notes = [
            f"{layout['run']} run x {layout['data']} data",
            f"{_count_with_noun(layout['runs_per_device'], 'run')} on a device",
        ]
        if layout["shard"]:
            layout_notes.append("weights sharded")
        if layout["recompute"]:
            layout_notes.append("recomputed")
        if layout["accumulate"] > 1:
            layout_notes.append(f"{layout['accumulate']} accumulations")
        memory = _format_bytes(group["memory_per_device_bytes"])
        idle = f"{group['idle_share']:.0%}"
        rows = [
            ["  runs", f"{group['runs']:,} of {group['parameters']:,} parameters"],
            ["  trained", f"{group['trained_parameters']:,} parameters"],
            ["  layout", ", ".join(layout_notes)],
            ["  batches of runs", f"{group['waves']:,}, with {idle} of the devices idle"],
            ["  memory", memory if is_cpu else f"{memory} on a device"],
            ["  steps", f"{group['steps']:,}"],
            ["  FLOPs", f"{group['flops']:.2g}"],
            ["  checkpoint", _format_bytes(group["checkpoint_bytes"])],
        ]
        if least_seconds := group["least_seconds"]:
            duration = _format_duration(least_seconds)
            rows.append(["  least time", f"{duration}, bound by {group['bound_by']}"])
        if not group["fits"]:
            rows.append(["  DOES NOT FIT", group["problem"]])
        more_arms = f" and {len(arms) - _ARMS_SHOWN} more" if len(arms) > _ARMS_SHOWN else ""
        sections.append(f"{', '.join(arms[:_ARMS_SHOWN])}{more_arms}\n{aligned(rows, '<<')}")
    disk_size = _format_bytes(planned["disk_bytes"])
    timing = (
        "The time cannot be estimated, since the speed of these devices is not known. To plan "
        "for other devices, name them, as in --devices h100."
    )
    if least_seconds := planned["least_seconds"]:
        duration = _format_duration(least_seconds)
        timing = f"The steps take at least {duration}, at the devices' peak rates."
    total = f"In all {planned['flops']:.2g} FLOPs, and {disk_size} to keep.\n{timing}"
    return "\n\n".join([*sections, total])


def launch(launched: dict[str, Any]) -> str:
    if launched["commands"]:
        return "\n".join(launched["commands"])
    status = shlex.join(["jaxfourier", "status", launched["out"]])
    return f"The sweep is done, and {launched['name']} is deleted. See its runs with: {status}"


def presets(listing: dict[str, Any]) -> str:
    return aligned([[preset["name"], preset["description"]] for preset in listing["presets"]], "<<")


def _count_with_noun(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _format_duration(seconds: float) -> str:
    units = ("days", 86_400), ("hours", 3_600), ("minutes", 60)
    name, length = next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))
    return f"{seconds / length:,.{1 if seconds >= 1 else 4}f} {name}"


def _format_bytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
