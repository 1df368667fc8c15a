"""Prepares gcloud's ssh key, so that logging in to the workers never asks for a passphrase."""

import os
import shlex
import subprocess
from pathlib import Path

from jaxfourier.errors import InputError, LaunchError

KEY = "~/.ssh/google_compute_engine"


def ssh_environment() -> dict[str, str]:
    """Return the environment in which gcloud can use its key. Create the key if there is none."""
    key = Path(KEY).expanduser()
    public_key = key.with_suffix(".pub")
    if not key.exists() and not public_key.exists():
        key.parent.mkdir(mode=0o700, exist_ok=True)
        _openssh("ssh-keygen", "-q", "-t", "rsa", "-N", "", "-f", key)
    for key_file in (key, public_key):
        if not key_file.is_file():
            raise InputError(
                f"{key_file} is missing. Restore it, or remove {key}* to get a new key."
            )
    unlock_attempt = _openssh("ssh-keygen", "-y", "-P", "", "-f", key)
    if unlock_attempt.returncode == 0:
        # gcloud can copy to several workers without an agent, but not if the agent lacks the key.
        return {name: value for name, value in os.environ.items() if name != "SSH_AUTH_SOCK"}
    fingerprint = _openssh("ssh-keygen", "-l", "-f", public_key).stdout.split()[1:2]
    if not fingerprint or fingerprint[0] not in _openssh("ssh-add", "-l").stdout:
        reason = unlock_attempt.stderr.strip().rpartition("\n")[2]
        raise InputError(
            f"No ssh agent holds gcloud's key, and it does not open without one ({reason}). "
            f'Start an agent if none runs, with eval "$(ssh-agent)", and add the key:\n'
            f"  {shlex.join(['ssh-add', str(key)])}"
        )
    return dict(os.environ)


def _openssh(*command: str | Path) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        raise LaunchError(f"Cannot run {command[0]}: {error.strerror}. Install OpenSSH.") from error
