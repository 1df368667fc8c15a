"""The record of what a model's earlier weights were trained on."""

import json
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field
from typing_extensions import TypedDict

from jaxfourier.config.settings import TaskSettings
from jaxfourier.tasks.tokenizer import Tokenizer


class Ancestor(TypedDict):
    """An arm that some of a model's weights come from. Run folders and exports store this."""

    name: str
    task: dict[str, Any]
    numbers: Annotated[int, Field(ge=1, le=1_000_000)]
    """The size of the arm's number space, which decides what pairs its task may hold."""


def ancestor_of(name: str, task: TaskSettings, tokenizer: Tokenizer) -> Ancestor:
    table = task.model_dump(exclude_none=True)
    return Ancestor(name=name, task=table, numbers=len(tokenizer.number_ids))


def task_of_ancestor(ancestor: Ancestor) -> TaskSettings:
    # A task without an order stores none, and its other keys give that default again.
    return TaskSettings.model_validate(ancestor["task"])


def distinct(ancestors: Iterable[Ancestor]) -> list[Ancestor]:
    """Keep the first ancestor of each task. Along a chain of runs, the list would keep doubling."""
    first_by_task: dict[tuple[str, int], Ancestor] = {}
    for ancestor in ancestors:
        first_by_task.setdefault(identity(ancestor), ancestor)
    return list(first_by_task.values())


def identity(ancestor: Ancestor) -> tuple[str, int]:
    return json.dumps(ancestor["task"], sort_keys=True), ancestor["numbers"]
