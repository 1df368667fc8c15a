"""What a worker installs: this package's requirements, at the versions installed here."""

import re
import tomllib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from jaxfourier.errors import LaunchError

PACKAGE = Path(__file__).parents[1]


def pinned_requirements(extras: Sequence[str]) -> list[str]:
    declared = _declared_in_clone() or _declared_in_metadata()
    if missing := [extra for extra in extras if extra not in declared]:
        raise LaunchError(f"This jaxfourier has no extra {missing[0]!r}. Install it again.")
    return [_pinned(requirement) for extra in ("", *extras) for requirement in declared[extra]]


def _declared_in_clone() -> dict[str, list[str]] | None:
    """Preferred, since an editable install's metadata is as old as the install."""
    try:
        project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text("utf-8"))["project"]
    except (OSError, KeyError, tomllib.TOMLDecodeError):
        return None
    if project.get("name") != "jaxfourier":
        return None
    return {"": project["dependencies"], **project["optional-dependencies"]}


def _declared_in_metadata() -> dict[str, list[str]]:
    declared: dict[str, list[str]] = {"": []}
    for line in metadata.requires("jaxfourier") or ():
        requirement, *extra = re.split(r"\s*(?:;|\band)\s*extra == ['\"]([\w.-]+)['\"]$", line)
        declared.setdefault(extra[0] if extra else "", []).append(requirement)
    return declared


def _pinned(requirement: str) -> str:
    wanted, semicolon, marker = requirement.partition(";")
    name_with_extras = re.split(r"[<>=!~@]", wanted)[0].strip()
    if name_with_extras == "torch":
        return requirement  # It only reads files, and the one here may be too old to do so safely.
    try:
        version = metadata.version(name_with_extras.partition("[")[0])
    except metadata.PackageNotFoundError:
        return requirement
    # A local label, such as +cpu, names a build for this machine.
    return f"{name_with_extras}=={version.partition('+')[0]}{semicolon}{marker}"
