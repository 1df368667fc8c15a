"""Plan a study for some devices."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from jaxfourier.devices import prepare_jax
from jaxfourier.files import PathLike
from jaxfourier.study_file import read_study
from jaxfourier.training.hardware import named_hardware, present_hardware
from jaxfourier.training.outlines import outline_arms
from jaxfourier.training.plan import plan_study

logger = logging.getLogger(__name__)


def plan(
    study: PathLike,
    *,
    devices: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    arms: Sequence[str] | None = None,
) -> dict[str, Any]:
    """A study's layout and costs on the devices present, or on others such as "v5e-8".

    No weights are downloaded or made. A study that does not fit raises nothing: see its "fits".
    """
    prepare_jax()
    chosen = read_study(study, overrides).select(arms)
    hardware = present_hardware() if devices is None else named_hardware(devices)
    outlines = outline_arms(chosen)
    for name in sorted({at.settings.model.base for at in outlines if at.base.unreachable}):
        logger.warning("%s cannot be reached, so its published sizes stand in.", name)
    return plan_study(outlines, hardware)
