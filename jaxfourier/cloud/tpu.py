"""Describes the requested TPU, and builds the gcloud commands that act on it."""

import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from jaxfourier.cloud.capacity import Capacity
from jaxfourier.errors import InputError, require_count

OWNER_LABEL = "jaxfourier-launch"
SERVING_TYPES = ("v5litepod-1", "v5litepod-4", "v5litepod-8")
_GENERATIONS_WITHOUT_FLEX_START = ("v2", "v3", "v4")
_RUNTIMES = {
    "v2": "tpu-ubuntu2204-base",
    "v3": "tpu-ubuntu2204-base",
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}


@dataclass(frozen=True)
class Tpu:
    """A request for one TPU. Its methods return gcloud commands, and do not run them."""

    name: str
    zone: str
    project: str | None
    accelerator_type: str
    runtime_version: str
    capacity: Capacity
    expiry_hours: int
    # Distinguishes this launch's resource from another of the same name.
    owner: str = field(default_factory=lambda: secrets.token_hex(8))

    def create(self, startup_script: Path) -> list[str]:
        return self._command(
            ["queued-resources", "create", self.name],
            f"--node-id={self.name}",
            f"--accelerator-type={self.accelerator_type}",
            f"--runtime-version={self.runtime_version}",
            f"--labels={OWNER_LABEL}={self.owner}",
            f"--valid-until-duration={self.expiry_hours}h",
            f"--metadata-from-file=startup-script={startup_script}",
            *self.capacity.flags,
            alpha=self.capacity.needs_alpha,
        )

    def describe(self) -> list[str]:
        return self._command(["queued-resources", "describe", self.name], "--format=json")

    def describe_node(self) -> list[str]:
        return self._command(["tpu-vm", "describe", self.name], "--format=json")

    def delete(self) -> list[str]:
        return self._command(["queued-resources", "delete", self.name], "--force")

    def scp(self, local: str, remote: str) -> list[str]:
        return self._command(["tpu-vm", "scp", local, f"{self.name}:{remote}"], "--worker=all")

    def ssh(self, script: str, worker: int | str = "all") -> list[str]:
        action = ["tpu-vm", "ssh", self.name]
        return self._command(action, f"--worker={worker}", f"--command={script}")

    def _command(self, action: list[str], *flags: str, alpha: bool = False) -> list[str]:
        location_flags = [
            f"--zone={self.zone}",
            *([f"--project={self.project}"] if self.project else []),
        ]
        program = ["gcloud", "alpha"] if alpha else ["gcloud"]
        return [*program, "compute", "tpus", *action, *location_flags, "--quiet", *flags]


def request_tpu(
    devices: str,
    name: str,
    zone: str,
    project: str | None,
    runtime_version: str | None,
    capacity: Capacity,
    expiry_hours: int,
) -> Tpu:
    """Validate the options that describe a TPU, and return the request. Nothing is sent."""
    devices = str(devices).lower()
    require_count("expiry_hours", expiry_hours, 1)
    if re.match(r"tpu\d", devices):
        raise InputError(
            f"Google offers {devices:.80} only through Compute Engine and GKE, and launch uses "
            "queued resources, which end at v6e. Make the VMs there, and run `jaxfourier sweep` "
            "on each."
        )
    _require_match("devices", devices, r"v\d[a-z]*-[1-9]\d*", "a TPU type, such as v6e-8 or v4-32")
    _require_match(
        "name",
        name,
        r"[a-z]([a-z0-9-]{0,58}[a-z0-9])?",
        "up to 60 lower-case letters, digits and inner hyphens, with a letter first",
    )
    _require_match("zone", zone, r"[a-z]+-[a-z]+\d+-[a-z0-9]+", "a zone, such as us-east5-b")
    if project is not None:
        _require_match(
            "project", project, r"[a-z0-9][a-z0-9.:-]*", "a project's ID, such as my-lab"
        )
    generation, size = devices.split("-")
    generation = "v5litepod" if generation == "v5e" else generation
    if capacity.flex_start and generation in _GENERATIONS_WITHOUT_FLEX_START:
        raise InputError(
            f"Google offers no flex-start capacity for {devices}. Choose a newer TPU, such as "
            "v5e or v6e, or leave out --flex-start."
        )
    if runtime_version is None and generation not in _RUNTIMES:
        raise InputError(
            f"No runtime is known for {devices}. Choose from v2, v3, v4, v5e, v5p and v6e, "
            "or give --runtime-version."
        )
    runtime = _RUNTIMES[generation] if runtime_version is None else runtime_version
    _require_match("runtime version", runtime, r"\w[\w.-]*", "a name such as v2-alpha-tpuv6e")
    return Tpu(name, zone, project, f"{generation}-{size}", runtime, capacity, expiry_hours)


def _require_match(label: str, value: object, pattern: str, expected: str) -> None:
    if not isinstance(value, str) or not re.fullmatch(pattern, value, re.ASCII):
        raise InputError(f"The {label} must be {expected}; got {value!r:.80}.")
