"""The command-line interface. It parses the arguments, and prints results as text or JSON."""

import logging
import signal
import sys

from jaxfourier.cli.commands import app


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since a live progress bar replaces sys.stderr.
        print(record.getMessage(), file=sys.stderr)


def main() -> None:
    logger = logging.getLogger("jaxfourier")
    logger.handlers = [_StderrHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs the errors that it raises.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A preemption acts like Ctrl-C.
    app(prog_name="jaxfourier")
