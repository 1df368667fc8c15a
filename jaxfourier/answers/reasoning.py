"""Separates a model's reasoning from its answer, and counts replies that reach no answer."""

import re
import threading

UNFINISHED_BEFORE_STOP = 5
_UNFINISHED_FOR_EACH_FINISHED = 4

_THINK = r"(?:\w+:)?(?:think|thinking|thought|reasoning|scratchpad)"
_OPENING_TAG = re.compile(
    rf"<\|?{_THINK}\|?>|\[{_THINK}\]|◁think▷|<\|(?:begin|start)_(?:of_)?{_THINK}\|>"
    r"|<\|channel\|?>(?:analysis|thought)",
    re.IGNORECASE,
)
_CLOSING_TAG = re.compile(
    rf"<\|?/{_THINK}\|?>|\[/{_THINK}\]|◁/think▷|<\|end_(?:of_)?{_THINK}\|>"
    r"|<\|channel\|>final<\|message\|>|<channel\|>",
    re.IGNORECASE,
)


def without_reasoning(text: str) -> str:
    """Return the text after the last block of reasoning, up to any block that is still open."""
    # The opening tag may be missing, because a chat template can put it into the prompt.
    return _OPENING_TAG.split(_CLOSING_TAG.split(text)[-1])[0]


def unclosed_tag(text: str) -> str:
    """Return the tag of the reasoning that is still open at the end of `text`, or else ""."""
    return match[0] if (match := _OPENING_TAG.search(_CLOSING_TAG.split(text)[-1])) else ""


def has_reasoning(text: str) -> bool:
    """Return whether `text` holds reasoning. An empty pair of tags does not count."""
    *closed_blocks, rest = _CLOSING_TAG.split(text)
    return any(_OPENING_TAG.split(block)[-1].strip() for block in closed_blocks) or bool(
        _OPENING_TAG.search(rest)
    )


class ThinkingTally:
    """Counts the replies that the token limit cut off before their reasoning ended.

    It is safe to call `add` from any thread.
    """

    def __init__(self) -> None:
        self.unfinished = 0
        self.finished = 0
        self._lock = threading.Lock()

    def add(self, is_unfinished: bool) -> None:
        with self._lock:
            self.unfinished += is_unfinished
            self.finished += not is_unfinished

    @property
    def should_stop(self) -> bool:
        """Whether several replies, and nearly all so far, are unfinished."""
        is_nearly_all = self.unfinished > _UNFINISHED_FOR_EACH_FINISHED * self.finished
        return is_nearly_all and self.unfinished >= UNFINISHED_BEFORE_STOP
