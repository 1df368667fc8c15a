"""Creates one queued resource, waits for it, monitors its state and deletes it."""

import json
import shlex
import time
from functools import partial
from pathlib import Path
from typing import Any

from jaxfourier.cloud import gcloud
from jaxfourier.cloud.terminal import say
from jaxfourier.cloud.tpu import OWNER_LABEL, Tpu
from jaxfourier.errors import InputError, LaunchError

POLL_SECONDS = 10.0
DELETE_SECONDS = 1800.0
_GONE = "GONE"
_LOST_STATES = (_GONE, "SUSPENDING", "SUSPENDED", "FAILED", "DELETING")
_UNDELETABLE_STATES = ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING")
# The resource can stay ACTIVE in all of these. The last is a value of the node's health.
_LOST_NODE_STATES = (
    *(_GONE, "DELETING", "PREEMPTED", "TERMINATED", "STOPPING", "STOPPED", "RESTARTING"),
    *("REPAIRING", "REIMAGING", "HIDING", "HIDDEN", "UNHIDING", "UNKNOWN", "UNHEALTHY_MAINTENANCE"),
)
_BOOTING_NODE_STATES = ("CREATING", "STARTING")


class ResourceLost(Exception):
    """The TPU was preempted, failed, vanished or is under repair, and must be created again."""


class QueuedResource:
    def __init__(self, tpu: Tpu) -> None:
        self.tpu = tpu
        self._requested = False  # Whether the resource may exist.
        self._confirmed = False  # Whether gcloud reported that it created the resource.

    def require_free_name(self) -> None:
        # Few retries, since the first call is where a missing login shows.
        if self._describe(self.tpu.describe(), retries=2) is not None:
            raise InputError(
                f"The queued resource {self.tpu.name} already exists in {self.tpu.zone}, and "
                "another launch may be using it. Choose another --name, or delete it:\n"
                f"  {shlex.join(self.tpu.delete())}"
            )

    def create(self, startup_script: Path) -> None:
        say(f"Requesting {self.tpu.accelerator_type} in {self.tpu.zone} as {self.tpu.name}.")
        self._requested = True
        try:
            gcloud.call(self.tpu.create(startup_script))
            self._confirmed = True
        except LaunchError:
            if self._state()[0] == _GONE:  # Otherwise only gcloud's response was lost.
                raise

    def wait_until_active(self) -> None:
        shown_state = None
        while (state := self.require_alive()) != "ACTIVE":
            if state != shown_state:
                say(f"{self.tpu.name} is {state}.")
                shown_state = state
            time.sleep(POLL_SECONDS)

    def require_alive(self) -> str:
        """Return the TPU's state, or raise ResourceLost if the TPU can no longer be used."""
        state, reason = self._state()
        if state in _LOST_STATES:
            raise ResourceLost(f"{self.tpu.name} is {state}{f' ({reason})' if reason else ''}.")
        return self._require_node() if state == "ACTIVE" else state

    def _require_node(self) -> str:
        node = self._describe(self.tpu.describe_node()) or {"state": _GONE}
        for condition in (node.get("state"), node.get("health")):
            if condition in _LOST_NODE_STATES:
                raise ResourceLost(f"The node of {self.tpu.name} is {condition}.")
        return node["state"] if node.get("state") in _BOOTING_NODE_STATES else "ACTIVE"

    def delete(self) -> None:
        """Delete the resource if this launch created it.

        If that fails, the error gives the command with which the user can delete it.
        """
        if not self._requested:
            return
        say(f"Deleting {self.tpu.name}. This can take minutes; Ctrl-C does not stop it.")
        deadline = time.monotonic() + DELETE_SECONDS
        try:
            gcloud.retried(lambda: self._delete_when_possible(deadline))
        except LaunchError as error:
            raise LaunchError(
                f"{error}\nTHE TPU {self.tpu.name} WAS NOT DELETED, AND MAY STILL COST MONEY. "
                f"Delete it with:\n  {shlex.join(self.tpu.delete())}"
            ) from error
        finally:
            self._requested = self._confirmed = False

    def _delete_when_possible(self, deadline: float) -> None:
        shown_state = None
        while (state := self._state_for_deletion()) in _UNDELETABLE_STATES:
            if time.monotonic() > deadline:
                break
            if state != shown_state:
                say(f"Waiting, since a resource cannot be deleted while it is {state}.")
                shown_state = state
            time.sleep(POLL_SECONDS)
        if state != _GONE:
            gcloud.call(self.tpu.delete(), DELETE_SECONDS)

    def _state_for_deletion(self) -> str:
        try:
            return self._state(retries=1)[0]
        except LaunchError:
            if self._confirmed:  # Deleting may work where describing does not.
                return "STATE_UNSPECIFIED"
            raise

    def _state(self, retries: int | None = None) -> tuple[str, str]:
        """Return the state of this launch's resource, and the reason if it failed."""
        description = self._describe(self.tpu.describe(), retries)
        if description is None or not self._belongs_to_launch(description):
            self._confirmed = False
            return _GONE, ""
        state = description.get("state", {})
        reason = state.get("failedData", {}).get("error", {}).get("message", "")
        return state.get("state", "STATE_UNSPECIFIED"), reason

    def _belongs_to_launch(self, description: dict[str, Any]) -> bool:
        [node_spec, *_] = description.get("tpu", {}).get("nodeSpec") or [{}]
        owner = node_spec.get("node", {}).get("labels", {}).get(OWNER_LABEL)
        return self._confirmed if owner is None else owner == self.tpu.owner

    def _describe(self, command: list[str], retries: int | None = None) -> dict[str, Any] | None:
        return gcloud.retried(partial(self._describe_once, command), retries=retries)

    def _describe_once(self, command: list[str]) -> dict[str, Any] | None:
        try:
            return json.loads(gcloud.call(command))
        except json.JSONDecodeError as error:
            raise LaunchError(f"gcloud did not describe {self.tpu.name} in JSON.") from error
        except LaunchError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise
