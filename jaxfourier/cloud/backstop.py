"""Writes the startup script by which an idle TPU deletes itself, and checks its permission."""

import json
import logging
import shlex
from pathlib import Path

from jaxfourier.cloud import gcloud
from jaxfourier.cloud.terminal import say
from jaxfourier.cloud.tpu import Tpu
from jaxfourier.errors import InputError, LaunchError

SCRIPT = "jaxfourier-backstop.sh"
FOLDER = "/var/lib/jaxfourier"
TPU_API = "https://tpu.googleapis.com/v2"
METADATA_API = "http://metadata.google.internal/computeMetadata/v1"
# A worker boots some time before its resource is active, and the launcher connects only then.
BOOT_SECONDS = 1200.0
IDLE_SECONDS = 600.0
SKIP_CHECK_HINT = "To launch without that being checked, give --skip-backstop-check."
_DELETING_ROLES = {"roles/owner", "roles/editor", "roles/tpu.admin", "roles/tpu.editor"}


def write_script(tpu: Tpu, path: Path) -> None:
    """Write the startup script of `tpu`, whose project must be set, to `path`."""
    location = f"{TPU_API}/projects/{tpu.project}/locations/{tpu.zone}"
    variables = {
        "folder": FOLDER,
        "boot_seconds": f"{BOOT_SECONDS:g}",
        "idle_seconds": f"{IDLE_SECONDS:g}",
        "token_url": f"{METADATA_API}/instance/service-accounts/default/token",
        "resource_url": f"{location}/queuedResources/{tpu.name}",
        "absent_url": f"{location}/queuedResources/jaxfourier-absent-{tpu.owner}",
    }
    lines = [
        "#!/bin/bash",
        *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        Path(__file__).with_name("backstop.sh").read_text("utf-8"),
    ]
    path.write_text("\n".join(lines), "utf-8")


def role_commands(tpu: Tpu) -> list[list[str]]:
    """Return the commands that show the VMs' service account and the project's IAM policy."""
    project = tpu.project or "PROJECT"
    return [
        ["gcloud", "compute", "project-info", "describe", f"--project={project}", "--format=json"],
        ["gcloud", "projects", "get-iam-policy", project, "--format=json"],
    ]


def require_role(tpu: Tpu) -> None:
    """Raise InputError if the VMs' service account has no predefined role that deletes TPUs.

    This is checked before the TPU is requested, since the request may be granted after the launcher
    has died. If the roles cannot be read, only a warning is logged.
    """
    try:
        project, policy = (json.loads(gcloud.call(command)) for command in role_commands(tpu))
        member = f"serviceAccount:{project['defaultServiceAccount']}"
    except (LaunchError, json.JSONDecodeError, KeyError) as error:
        say(
            "Cannot tell yet whether the TPU may delete itself. Until it has started and that is "
            f"checked, it may be left running if this launcher dies. {error}",
            logging.WARNING,
        )
        return
    roles = {
        binding["role"] for binding in policy.get("bindings", []) if member in binding["members"]
    }
    if not roles & _DELETING_ROLES:
        grant = ["gcloud", "projects", "add-iam-policy-binding", str(tpu.project)]
        raise InputError(
            f"The project gives {project['defaultServiceAccount']} no predefined role that deletes "
            "TPUs, so the TPU could not delete itself if this launcher died. Grant one:\n"
            f"  {shlex.join([*grant, f'--member={member}', '--role=roles/tpu.admin'])}\n"
            f"{SKIP_CHECK_HINT}"
        )
