"""The command that runs a study on a Google Cloud TPU."""

import shlex
from typing import Annotated, Any

import typer

import jaxfourier
from jaxfourier.cli.options import (
    Arms,
    Assignments,
    NoReport,
    Study,
    Trackers,
    option,
    overrides_of,
)
from jaxfourier.cli.output import AsJson, exit_statuses, show


def launch(
    study: Study,
    out: Annotated[str, option("gs://BUCKET/DIR", "The run folder.")],
    devices: Annotated[
        str, option("TYPE", "The TPU, such as v5e-8.", "--devices", "--accelerator-type")
    ],
    zone: Annotated[str, option("ZONE", "Such as us-west4-a.", "--zone")],
    project: Annotated[str | None, option("ID", "Default: gcloud's.")] = None,
    name: Annotated[
        str | None, option("NAME", "The TPU's name. Default: made from --out.", "--name")
    ] = None,
    spot: Annotated[bool, typer.Option("--spot", help="Use cheaper, preemptible VMs.")] = False,
    runtime_version: Annotated[
        str | None, option("NAME", "The VM image. Default: that of the TPU's generation.")
    ] = None,
    assignments: Assignments = None,
    arms: Arms = None,
    no_report: NoReport = False,
    trackers: Trackers = None,
    max_restarts: Annotated[int, option("N", "Give up after this many restarts.")] = 10,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the gcloud commands, and run none.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make a Google Cloud TPU, sweep a study on it, and delete it."""
    with exit_statuses():
        launched = jaxfourier.launch(
            study,
            out,
            devices=devices,
            zone=zone,
            project=project,
            name=name,
            spot=spot,
            runtime_version=runtime_version,
            overrides=overrides_of(assignments),
            arms=arms,
            report=not no_report,
            trackers=trackers,
            max_restarts=max_restarts,
            dry_run=dry_run,
        )
    show(launched, _as_text, as_json)


def _as_text(launched: dict[str, Any]) -> str:
    if launched["commands"]:
        return "\n".join(launched["commands"])
    status = shlex.join(["jaxfourier", "status", launched["out"]])
    return f"The sweep is done, and {launched['name']} is deleted. See its runs with: {status}"
