"""Tells a reasoning model's thinking from its answer, and notices when it never gets to one."""

import re
import threading

UNFINISHED_BEFORE_STOP = 5
_UNFINISHED_FOR_EACH_FINISHED = 4

_THINK = r"(?:\w+:)?(?:think|thinking|thought|reasoning|scratchpad)"
_STARTS = re.compile(
    rf"<\|?{_THINK}\|?>|\[{_THINK}\]|◁think▷|<\|(?:begin|start)_(?:of_)?{_THINK}\|>"
    r"|<\|channel\|?>(?:analysis|thought)",
    re.IGNORECASE,
)
_ENDS = re.compile(
    rf"<\|?/{_THINK}\|?>|\[/{_THINK}\]|◁/think▷|<\|end_(?:of_)?{_THINK}\|>"
    r"|<\|channel\|>final<\|message\|>|<channel\|>",
    re.IGNORECASE,
)


def without_reasoning(text: str) -> str:
    # The opening tag may be missing, because a chat template can put it into the prompt.
    return _STARTS.split(_ENDS.split(text)[-1])[0]


def unclosed_tag(text: str) -> str:
    """Return the tag of the reasoning that is still open at the end of `text`, or else ""."""
    return match[0] if (match := _STARTS.search(_ENDS.split(text)[-1])) else ""


def has_reasoning(text: str) -> bool:
    """Return whether `text` holds reasoning. An empty pair of tags does not count."""
    *closed, rest = _ENDS.split(text)
    return any(_STARTS.split(part)[-1].strip() for part in closed) or bool(_STARTS.search(rest))


class ThinkingTally:
    """Counts the replies that the token limit cut off before their reasoning ended.

    Any thread may add to it.
    """

    def __init__(self) -> None:
        self.unfinished = 0
        self.finished = 0
        self._counting = threading.Lock()

    def add(self, is_unfinished: bool) -> None:
        with self._counting:
            self.unfinished += is_unfinished
            self.finished += not is_unfinished

    @property
    def should_stop(self) -> bool:
        """Whether several replies, and nearly all so far, are unfinished."""
        is_nearly_all = self.unfinished > _UNFINISHED_FOR_EACH_FINISHED * self.finished
        return is_nearly_all and self.unfinished >= UNFINISHED_BEFORE_STOP
