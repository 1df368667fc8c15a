"""Plan a study for some devices."""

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
    """The layout and costs of a `study` on the devices present, or on other `devices`.

    `overrides`, `arms`, `optimizer` and `loss` are as in `sweep`. No weights are downloaded or
    made. A study that does not fit raises nothing.

    >>> plan("grokking", devices="v5e-8")["fits"]
    True
    """
    if devices is None:  # Planning for other devices must work while a sweep holds these.
        prepare_jax()
    code = UserCode(optimizer=optimizer, loss=loss)
    described = with_inherited_keys(read_study(study, overrides, code.keys), None)
    hardware = present_hardware() if devices is None else named_hardware(devices)
    specs = arm_specs(described.with_parents(arms), code=code)
    for name in sorted({arm.settings.model.base for arm in specs if arm.base.unreachable}):
        logger.warning("%s cannot be reached, so its published sizes stand in.", name)
    return plan_study(specs, hardware)
