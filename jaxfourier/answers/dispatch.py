"""Works through the questions on several threads, and stops without losing an answer."""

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
    """Calls `answer` once for each question, which saves its own result.

    One question that always fails must not block the rest, so its error is raised at the end.
    Once `thinking` says to stop, no new question is asked, and the replies under way are awaited.
    """
    fatal: list[Exception] = []
    failed: list[QuestionFailed] = []
    in_a_row = 0

    def work(waiting: deque[_Question], done: threading.Event) -> None:
        nonlocal in_a_row
        while not stopping.is_set() and not thinking.should_stop:
            try:
                question = waiting.popleft()
            except IndexError:
                break
            try:
                answer(question)
                in_a_row = 0
            except QuestionFailed as error:
                failed.append(error)
                in_a_row += 1
                if in_a_row >= FAILURES_IN_A_ROW:
                    fatal.append(error)
                    stopping.set()
            except Exception as error:
                fatal.append(error)
                stopping.set()
        done.set()

    def groups() -> Iterator[deque[_Question]]:
        # The first goes alone, so that a wrong key or a rejected parameter costs one request.
        # So do the next, for as long as every reply has ended inside its reasoning.
        left = deque(questions)
        while left and not stopping.is_set() and not thinking.should_stop:
            if len(left) == len(questions) or (thinking.unfinished and not thinking.finished):
                yield deque([left.popleft()])
            else:
                yield left

    for waiting in groups():
        workers: list[threading.Event] = []
        try:
            for _ in range(min(concurrency, len(waiting))):
                workers.append(done := threading.Event())
                # An executor's threads would keep the process alive while a server hangs.
                threading.Thread(target=work, args=(waiting, done), daemon=True).start()
            for done in workers:
                while not stopping.is_set() and not done.wait(0.1):
                    pass
        except KeyboardInterrupt:
            stopping.set()
            logger.info("Waiting for the replies under way. Ctrl-C again gives them up.")
            raise
        finally:
            deadline = time.monotonic() + GRACE_SECONDS
            for done in workers:
                done.wait(max(0, deadline - time.monotonic()))
    if errors := fatal or failed:
        raise errors[0]
