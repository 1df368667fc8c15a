"""Lists this package's requirements for a worker, pinned to the locally installed versions."""

import re
import tomllib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from jaxfourier.errors import LaunchError

PACKAGE = Path(__file__).parents[1]


def pinned_requirements(extras: Sequence[str]) -> list[str]:
    """Return the requirements of the package and of these extras, at the installed versions."""
    declared = _declared_in_clone() or _declared_in_metadata()
    if missing := [extra for extra in extras if extra not in declared]:
        raise LaunchError(f"This jaxfourier has no extra {missing[0]!r}. Install it again.")
    return [_pinned(requirement) for extra in ("", *extras) for requirement in declared[extra]]


def _declared_in_clone() -> dict[str, list[str]] | None:
    """Return the requirements in a clone's pyproject.toml by extra, or None outside a clone.

    This source is preferred, since the metadata of an editable install may be out of date.
    """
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
    specifier, semicolon, marker = requirement.partition(";")
    name_with_extras = re.split(r"[<>=!~@]", specifier)[0].strip()
    if name_with_extras == "torch":
        # PyTorch only reads files, and the local version may be too old to do so safely.
        return requirement
    try:
        version = metadata.version(name_with_extras.partition("[")[0])
    except metadata.PackageNotFoundError:
        return requirement
    # A local label, such as +cpu, names a build for this machine.
    return f"{name_with_extras}=={version.partition('+')[0]}{semicolon}{marker}"
