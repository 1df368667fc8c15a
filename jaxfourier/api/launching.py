"""The launch of a study on a Google Cloud TPU."""

import dataclasses
import hashlib
import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from jaxfourier.cloud.capacity import Capacity
from jaxfourier.cloud.gcloud import default_project
from jaxfourier.cloud.job import plan_job, with_torch_if_needed
from jaxfourier.cloud.supervisor import planned_commands, supervise
from jaxfourier.cloud.tpu import SERVING_TYPES, request_tpu
from jaxfourier.config.study import Study
from jaxfourier.config.study_file import study_to_resume
from jaxfourier.errors import InputError, StorageError, listed, require_count

logger = logging.getLogger(__name__)


def launch(
    study: str | os.PathLike[str],
    out: str,
    *,
    devices: str,
    zone: str,
    project: str | None = None,
    name: str | None = None,
    spot: bool = False,
    reserved: bool = False,
    reservation: str | None = None,
    calendar_mode: bool = False,
    flex_start: bool = False,
    max_run_hours: int | None = None,
    runtime_version: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    arms: Sequence[str] | None = None,
    report: bool = True,
    trackers: Sequence[str] | None = None,
    max_restarts: int = 10,
    expiry_hours: int = 24,
    skip_backstop_check: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Create a TPU, run the sweep of a study on it, and delete the TPU.

    If the TPU is preempted or lost, a new one is requested and the sweep resumes. The TPU comes
    from on-demand capacity, unless you choose Spot VMs, a reservation or flex-start.

    Args:
        study: The name of a preset, or the path of a study file.
        out: The run folder, as `gs://BUCKET/DIR`.
        devices: The TPU's type, such as `"v6e-8"`.
        zone: The zone, such as `"us-east5-b"`.
        project: The Google Cloud project. The default is that of gcloud.
        name: The TPU's name. The default is made from `out`.
        spot: Whether to use Spot VMs, which are cheaper and can be preempted.
        reserved: Whether to use any matching reservation of the project.
        reservation: The name of the reservation to use.
        calendar_mode: Whether `reservation` was made in calendar mode.
        flex_start: Whether to use flex-start VMs, which Google deletes after `max_run_hours`.
        max_run_hours: How long each flex-start TPU may run. The default is the limit, 168.
        runtime_version: The VM image. The default is that of the TPU's generation.
        overrides: Study keys to change, as in `sweep`.
        arms: The arms to train, as in `sweep`.
        report: Whether the sweep runs the analyses and writes the report.
        trackers: The trackers to log to, as in `sweep`.
        max_restarts: How many times the sweep may be resumed before the launch gives up.
        expiry_hours: How long a request stays in the queue. An expiry counts as a restart.
        skip_backstop_check: Whether to accept a TPU that may be unable to delete itself.
        dry_run: Whether to return the gcloud commands without running them.

    Returns:
        A dictionary with the request, the `requirements` that the workers install, the number of
        `restarts`, and for a dry run the `commands`.

    Raises:
        InputError: If an option or the study is invalid, or the study does not fit the TPU.
        LaunchError: If the cloud or the sweep fails, or the restarts are used up.
        Interrupted: If a signal stopped the launch. The TPU has then been deleted.

    >>> launch("desk", "gs://lab/desk", devices="v6e-8", zone="us-east5-b", dry_run=True)["zone"]
    'us-east5-b'
    """
    require_count("max_restarts", max_restarts, 0)
    capacity = Capacity(
        spot=spot,
        reserved=reserved,
        reservation=reservation,
        calendar_mode=calendar_mode,
        flex_start=flex_start,
        max_run_hours=max_run_hours,
    )
    parsed_study = study_to_resume(study, overrides, partial(_holds_another_study, out, dry_run))
    job = plan_job(parsed_study, out, _unique_names(arms), report, _unique_names(trackers))
    if name is None:
        # One name for each folder, so that a second launch into it is refused.
        name = f"jaxfourier-{hashlib.sha256(os.fsencode(out.rstrip('/'))).hexdigest()[:10]}"
    tpu = request_tpu(devices, name, zone, project, runtime_version, capacity, expiry_hours)
    if tpu.accelerator_type in SERVING_TYPES:
        logger.warning(
            "%s needs Google's v5e quota for serving. Training quota gives v5e-16 and up, and "
            "v6e has one quota for every size.",
            devices,
        )
    if not dry_run:  # These may download a config and a tokenizer.
        _require_fit(job.study, arms, out, tpu.accelerator_type, report)
        job = with_torch_if_needed(job, _unique_names(arms))

    commands = None
    restarts = 0
    checks_backstop = not skip_backstop_check
    if dry_run:
        commands = [shlex.join(command) for command in planned_commands(tpu, job, checks_backstop)]
    else:
        # Fix the project now. If gcloud's default changed later, the TPU would seem to be gone.
        tpu = dataclasses.replace(tpu, project=project or default_project())
        restarts = supervise(tpu, job, max_restarts, checks_backstop)
    return {
        "name": tpu.name,
        "zone": tpu.zone,
        "project": tpu.project,
        "accelerator_type": tpu.accelerator_type,
        "runtime_version": tpu.runtime_version,
        **dataclasses.asdict(capacity),
        "expiry_hours": tpu.expiry_hours,
        "out": out,
        "requirements": job.requirements,
        "restarts": restarts,
        "commands": commands,
    }


def _holds_another_study(out: str, dry_run: bool, study: Study) -> bool:
    from jaxfourier.runs.folder import RunFolder

    try:
        return not dry_run and RunFolder(out).holds_another(study)
    except StorageError as error:  # Only the workers need access to the bucket.
        logger.warning("Taking %s for a new folder, or one of today's preset. %s", out, error)
        return False


def _require_fit(
    study: Study, names: Sequence[str] | None, out: str, accelerator_type: str, report: bool
) -> None:
    from jaxfourier.runs.folder import RunFolder
    from jaxfourier.runs.lineage.parents import with_inherited_keys
    from jaxfourier.training.planning.hardware import named_hardware
    from jaxfourier.training.planning.plan import require_fit
    from jaxfourier.training.setup.arm_spec import arm_specs

    try:
        specs = arm_specs(with_inherited_keys(study, None).with_parents(names))
    except InputError as refusal:  # An arm that has already started may still be resumed.
        try:
            folder = RunFolder(out)
            arms = with_inherited_keys(study, folder).with_parents(names)
            specs = arm_specs(arms, folder.arm_records(), folder)
        except StorageError:  # Only the workers need access to the bucket.
            raise refusal from None
    try:
        hardware = named_hardware(accelerator_type)
    except InputError:  # A newer TPU, whose memory only its workers know.
        return
    require_fit(specs, hardware, report)


def _unique_names(names: Sequence[str] | None) -> list[str]:
    return list(dict.fromkeys(listed(names or ())))
