"""Handles Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


def handling(handler: Any, numbers: Iterable[int] = (signal.SIGINT, signal.SIGTERM)) -> ExitStack:
    """Install a handler for these signals. Closing the result restores the earlier handlers.

    Only the main thread can set handlers, so this does nothing in any other thread.
    """
    stack = ExitStack()
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            previous_handler = signal.signal(number, handler) or signal.SIG_DFL
            stack.callback(signal.signal, number, previous_handler)
    return stack


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that returns whether a signal has asked the program to stop.

    A second signal has its usual effect.
    """
    requested = threading.Event()

    def request(*_: object) -> None:
        requested.set()
        handlers.close()

    handlers = ExitStack()
    with handlers:
        handlers.enter_context(handling(request))
        yield requested.is_set
