"""Asks the questions on several threads, and stops in a way that loses no answer."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from jaxfourier.answers.endpoint import QuestionFailed
from jaxfourier.answers.reasoning import ThinkingTally

FAILURES_IN_A_ROW = 5
GRACE_SECONDS = 30

logger = logging.getLogger(__name__)
_Question = TypeVar("_Question")


def dispatch(
    questions: Sequence[_Question],
    answer: Callable[[_Question], None],
    concurrency: int,
    stopping: threading.Event,
    thinking: ThinkingTally,
) -> None:
    """Call `answer` once for each question. `answer` must save its own result.

    A question that always fails must not block the others, so its error is raised at the end. Once
    `thinking` says to stop, no new question is asked, and the replies that are still in progress
    are awaited.
    """
    fatal_errors: list[Exception] = []
    failures: list[QuestionFailed] = []
    consecutive_failures = 0

    def work(queue: deque[_Question], done: threading.Event) -> None:
        nonlocal consecutive_failures
        while not stopping.is_set() and not thinking.should_stop:
            try:
                question = queue.popleft()
            except IndexError:
                break
            try:
                answer(question)
                consecutive_failures = 0
            except QuestionFailed as error:
                failures.append(error)
                consecutive_failures += 1
                if consecutive_failures >= FAILURES_IN_A_ROW:
                    fatal_errors.append(error)
                    stopping.set()
            except Exception as error:
                fatal_errors.append(error)
                stopping.set()
        done.set()

    def groups() -> Iterator[deque[_Question]]:
        # The first question is asked alone, so that a wrong key or a rejected parameter costs one
        # request. So are the next ones, as long as every reply has ended inside its reasoning.
        remaining = deque(questions)
        while remaining and not stopping.is_set() and not thinking.should_stop:
            if len(remaining) == len(questions) or (thinking.unfinished and not thinking.finished):
                yield deque([remaining.popleft()])
            else:
                yield remaining

    for queue in groups():
        done_events: list[threading.Event] = []
        try:
            for _ in range(min(concurrency, len(queue))):
                done_events.append(done := threading.Event())
                # An executor's threads would keep the process alive while a server hangs.
                threading.Thread(target=work, args=(queue, done), daemon=True).start()
            for done in done_events:
                while not stopping.is_set() and not done.wait(0.1):
                    pass
        except KeyboardInterrupt:
            stopping.set()
            logger.info("Waiting for the replies under way. Ctrl-C again gives them up.")
            raise
        finally:
            deadline = time.monotonic() + GRACE_SECONDS
            for done in done_events:
                done.wait(max(0, deadline - time.monotonic()))
    if errors := fatal_errors or failures:
        raise errors[0]
