"""Logs messages and handles signals, so that neither can prevent the deletion of a TPU."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from jaxfourier.signals import handling

logger = logging.getLogger(__name__)


def say(message: str, level: int = logging.INFO) -> None:
    """Log a message, and ignore any failure to write it."""
    with suppress(OSError):  # The terminal or the pipe may have closed.
        logger.log(level, "%s", message)


@dataclass
class StopSignals:
    """A signal handler that raises KeyboardInterrupt for the first signal only.

    While `held` is true, a signal is recorded in `received` and nothing is raised.
    """

    held: bool = False
    received: bool = False

    def handle(self, *_: object) -> None:
        self.received = True
        if not self.held:
            self.held = True
            raise KeyboardInterrupt

    @contextmanager
    def postponed(self) -> Iterator[None]:
        """Delay the effect of any signal until the block has ended."""
        self.held = True
        yield  # An error here ends the launch, so signals stay held and cannot hide it.
        self.held = False
        if self.received:
            self.handle()


@contextmanager
def stop_signals() -> Iterator[StopSignals]:
    """Handle SIGINT, SIGTERM and SIGHUP inside the block, except those that are ignored."""
    signals = StopSignals()
    stop_numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handled = [
        number for number in stop_numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)
    ]
    with handling(signals.handle, handled):  # Under nohup, SIGHUP stays ignored.
        yield signals
