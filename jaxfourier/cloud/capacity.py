"""Describes a TPU's kind of capacity: on demand, Spot, a reservation or flex-start."""

import re
from dataclasses import dataclass

from jaxfourier.errors import InputError, require_count

# Google lets a flex-start TPU run for seven days at most.
LONGEST_RUN_HOURS = 168
_RESERVATION = r"(projects/[a-z0-9][a-z0-9.:-]*/(locations/[a-z0-9-]+/)?reservations/)?[a-z][\w-]*"


@dataclass(frozen=True)
class Capacity:
    """The options of `launch` that choose the capacity. The default is on-demand capacity.

    Raises:
        InputError: If an option is invalid, or the options do not go together.
    """

    spot: bool = False
    reserved: bool = False
    reservation: str | None = None
    calendar_mode: bool = False
    flex_start: bool = False
    max_run_hours: int | None = None

    def __post_init__(self) -> None:
        is_named = self.reservation is not None
        if is_named and not re.fullmatch(_RESERVATION, str(self.reservation), re.ASCII):
            raise InputError(
                "The reservation must be a name such as my-reservation, or "
                f"projects/PROJECT/reservations/NAME; got {self.reservation!r:.80}."
            )
        kinds = {
            "--spot": self.spot,
            "--reservation" if is_named else "--reserved": is_named or self.reserved,
            "--flex-start": self.flex_start,
        }
        if len(chosen := [flag for flag, is_given in kinds.items() if is_given]) > 1:
            raise InputError(
                f"{' and '.join(chosen)} ask for different kinds of capacity. Give one of them."
            )
        if self.calendar_mode and not is_named:
            raise InputError("--calendar-mode needs the reservation's name. Give --reservation.")
        if self.max_run_hours is not None:
            if not self.flex_start:
                raise InputError("--max-run-hours applies only together with --flex-start.")
            require_count("max_run_hours", self.max_run_hours, 1, LONGEST_RUN_HOURS)
        elif self.flex_start:
            object.__setattr__(self, "max_run_hours", LONGEST_RUN_HOURS)

    @property
    def needs_alpha(self) -> bool:
        """Whether only `gcloud alpha` has the flags of this request."""
        return self.flex_start or self.reservation is not None

    @property
    def flags(self) -> list[str]:
        """The flags that `gcloud compute tpus queued-resources create` needs."""
        if self.flex_start:
            return ["--provisioning-model=flex-start", f"--max-run-duration={self.max_run_hours}h"]
        if self.reservation is not None:
            provisioning_flags = (
                ["--provisioning-model=reservation-bound"] if self.calendar_mode else []
            )
            return [f"--reservation={self.reservation}", *provisioning_flags]
        if self.reserved:
            return ["--reserved"]
        return ["--spot"] if self.spot else []
