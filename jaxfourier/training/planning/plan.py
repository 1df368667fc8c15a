"""Estimates what a study would need on some devices, without building a model."""

import math
from dataclasses import asdict
from typing import Any

from jaxfourier.errors import InputError
from jaxfourier.memory import GB
from jaxfourier.models.weights import count_parameters
from jaxfourier.training.planning import costs
from jaxfourier.training.planning.hardware import Hardware
from jaxfourier.training.planning.layout import Layout, choose_layout, memory_needed, why_unfit
from jaxfourier.training.setup.arm_spec import ArmSpec, groups_of, with_arm_name


def plan_study(arms: list[ArmSpec], hardware: Hardware) -> dict[str, Any]:
    """Return the layout, memory, disk space and time of a study. docs/reference/devices.md lists the keys."""
    groups = [_plan_group(group, hardware) for group in groups_of(arms)]
    return {
        "devices": {key: value for key, value in asdict(hardware).items() if key != "speed"},
        "fits": all(group["fits"] for group in groups),
        "flops": sum(group["flops"] for group in groups),
        "disk_bytes": sum(group["disk_bytes"] for group in groups),
        "least_seconds": hardware.speed and sum(group["least_seconds"] for group in groups),
        "groups": groups,
    }


def require_fit(arms: list[ArmSpec], hardware: Hardware, report: bool) -> None:
    for arm, *_ in groups_of(arms):
        with with_arm_name(arm.name):
            if reason := why_unfit(arm, hardware) or (report and _why_no_report(arm, hardware)):
                raise InputError(reason)


def _why_no_report(arm: ArmSpec, hardware: Hardware) -> str | None:
    needed = costs.analysis_bytes(arm.config, arm.loader)
    if needed <= hardware.memory_bytes:
        return None
    return (
        f"it can train, but its analyses need about {needed / GB:,.1f} GB on one device, which "
        f"can give {hardware.memory_bytes / GB:,.1f} GB. It would fit with --no-report; run "
        "`jaxfourier report` later on a larger device or a CPU."
    )


def _plan_group(arms: list[ArmSpec], hardware: Hardware) -> dict[str, Any]:
    first = arms[0]
    lengths = [arm.total_steps for arm in arms for _ in arm.settings.seeds]
    with with_arm_name(first.name):
        layout = choose_layout(first, hardware, lengths)
    problem = why_unfit(first, hardware) or _why_no_report(first, hardware)
    checkpoint = costs.state_bytes(first.step_config)
    return {
        "arms": [arm.name for arm in arms],
        "runs": len(lengths),
        "parameters": count_parameters(first.step_config.config),
        "trained_parameters": costs.trained_parameters(first.step_config),
        "fits": problem is None,
        "problem": problem,
        "layout": {
            "run": layout.run,
            **asdict(layout.sharding),
            "runs_per_device": layout.runs_per_device,
        },
        "waves": math.ceil(len(lengths) / layout.wave),
        "idle_share": _idle_share(first, layout, hardware, lengths),
        "memory_per_device_bytes": memory_needed(first, hardware, layout),
        "steps": max(lengths),
        "flops": sum(lengths) * costs.step_flops(first.step_config, first.loader, layout.sharding),
        "checkpoint_bytes": checkpoint,
        "disk_bytes": checkpoint
        * sum(len(arm.settings.seeds) * _kept_checkpoints(arm) for arm in arms),
        **_least_time(first, layout, hardware, lengths),
    }


def _least_time(
    arm: ArmSpec, layout: Layout, hardware: Hardware, lengths: list[int]
) -> dict[str, Any]:
    """Return a lower bound on the time of the steps alone, from the devices' peak rates.

    The bound is set by either the matrix multiplications or the memory traffic.
    """
    if (speed := hardware.speed) is None:
        return {"least_seconds": None, "bound_by": None}
    step_config, sharding = arm.step_config, layout.sharding
    flops = costs.step_flops(step_config, arm.loader, sharding) / sharding.data
    bytes_moved = costs.step_bytes(step_config) / (sharding.data if sharding.shard else 1)
    seconds = {
        "arithmetic": flops / speed.flops(step_config.precision.name),
        "memory bandwidth": bytes_moved / (GB * speed.gigabytes_per_second),
    }
    bound = max(seconds, key=seconds.__getitem__)
    steps = _rounds(layout, lengths) * layout.runs_per_device
    return {"least_seconds": steps * seconds[bound], "bound_by": bound}


def _rounds(layout: Layout, lengths: list[int]) -> float:
    """Return the number of rounds of training. In a round, each slot takes one step or is idle."""
    run_batches = (
        lengths[first : first + layout.wave] for first in range(0, len(lengths), layout.wave)
    )
    return sum(max(*run_lengths, sum(run_lengths) / layout.slots) for run_lengths in run_batches)


def _idle_share(arm: ArmSpec, layout: Layout, hardware: Hardware, lengths: list[int]) -> float:
    """Return the share of the devices' capacity for runs that is idle while the group trains."""
    busy_devices = min(
        layout.sharding.data, arm.loader.batch_size
    )  # Further devices get no prompt.
    capacity = hardware.count / busy_devices * layout.runs_per_device
    return max(0.0, 1 - sum(lengths) / (_rounds(layout, lengths) * capacity))


def _kept_checkpoints(arm: ArmSpec) -> int:
    every = arm.settings.checkpoints.keep_every_steps or arm.total_steps
    return 1 + math.ceil(arm.total_steps / every)
