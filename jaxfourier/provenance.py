"""Records which code and which command made a result, and when."""

import datetime
import hashlib
import json
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from jaxfourier.version import __version__

_PACKAGE = Path(__file__).parent


def provenance() -> dict[str, Any]:
    """Return the command, date, version and commit. In a script, the command is the script's."""
    program, *arguments = sys.argv or [""]
    is_package_main = Path(program).parent == _PACKAGE  # As with python -m.
    words = ["jaxfourier" if is_package_main else os.path.basename(program), *arguments]
    return {
        "command": shlex.join(words).encode(errors="replace").decode(),
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "version": __version__,
        "commit": _commit(),
    }


@cache
def code_digest() -> str:
    """Return a hash of the package's source. Unlike the version, it changes with every edit."""
    digest = hashlib.sha256()
    for path in sorted([*_PACKAGE.rglob("*.py"), *_PACKAGE.rglob("*.jinja")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@cache
def _commit() -> str | None:
    """Return the commit of the clone that this code runs from, or that pip installed by git URL."""
    with suppress(OSError, subprocess.SubprocessError):
        if (_PACKAGE.parent / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            completed = subprocess.run(command, cwd=_PACKAGE, capture_output=True, timeout=10)
            return completed.stdout.decode().strip() or None
    with suppress(metadata.PackageNotFoundError, KeyError):
        origin = metadata.distribution("jaxfourier").read_text("direct_url.json")
        return json.loads(origin or "{}")["vcs_info"]["commit_id"]
    return None
