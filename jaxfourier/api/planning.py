"""The planning of a study's layout and costs, before any training."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from jaxfourier.config.study_file import read_study
from jaxfourier.devices import prepare_jax
from jaxfourier.runs.lineage.parents import with_inherited_keys
from jaxfourier.storage import PathLike
from jaxfourier.training.planning.hardware import named_hardware, present_hardware
from jaxfourier.training.planning.plan import plan_study
from jaxfourier.training.setup.arm_spec import UserCode, arm_specs
from jaxfourier.training.step.custom_loss import LossFunction
from jaxfourier.training.step.optimizers import Factory

logger = logging.getLogger(__name__)


def plan(
    study: PathLike,
    *,
    devices: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    arms: Sequence[str] | None = None,
    optimizer: Factory | None = None,
    loss: LossFunction | None = None,
) -> dict[str, Any]:
    """Work out how a study would be laid out on some devices, and what it would cost.

    No weights are downloaded or created.

    Args:
        study: The name of a preset, or the path of a study file.
        devices: The devices to plan for, such as "v5e-8", "8xh100" or "4x24GB". By default, those
            of this machine.
        overrides, arms, optimizer, loss: As in `sweep`.

    Returns:
        A dictionary with the "devices", whether the study "fits" them, its "flops", "disk_bytes"
        and "least_seconds", and the layout of each of its "groups" of arms. A study that does not
        fit raises no error.

    Raises:
        InputError: If the study is invalid, or the devices are unknown.

    >>> plan("grokking", devices="v5e-8")["fits"]
    True
    """
    if devices is None:  # Otherwise leave the local devices alone: a sweep may be using them.
        prepare_jax()
    code = UserCode(optimizer=optimizer, loss=loss)
    parsed_study = with_inherited_keys(read_study(study, overrides, code.keys), None)
    hardware = present_hardware() if devices is None else named_hardware(devices)
    specs = arm_specs(parsed_study.with_parents(arms), code=code)
    for name in sorted({arm.settings.model.base for arm in specs if arm.base.unreachable}):
        logger.warning("%s cannot be reached, so its published sizes stand in.", name)
    return plan_study(specs, hardware)
