"""Logs the progress of a long pass over the prompts."""

import datetime
import logging
import time

LOG_EVERY_SECONDS = 15

logger = logging.getLogger(__name__)


class Progress:
    """Logs the percentage done and the time left, at most once in `LOG_EVERY_SECONDS`."""

    def __init__(self, label: str, total: int) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._started = self._logged_at = time.monotonic()

    def advance(self, amount: int) -> None:
        self._done += amount
        now = time.monotonic()
        if now - self._logged_at >= LOG_EVERY_SECONDS and self._done < self._total:
            self._logged_at = now
            seconds = (now - self._started) * (self._total - self._done) / self._done
            remaining = datetime.timedelta(seconds=round(seconds))
            logger.info(
                "%s: %.0f%%, %s left", self._label, 100 * self._done / self._total, remaining
            )
