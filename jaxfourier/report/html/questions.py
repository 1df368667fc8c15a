"""Groups the analyses under the questions that they answer. A page has a fold for each question."""

from collections.abc import Collection
from typing import NamedTuple

# A fold's link is named after its first analysis here, whether or not that one was run.
_QUESTIONS = {
    ("spectra", "heads"): "Which periods do the modules write?",
    ("ablation",): "What does each filter do to the accuracy?",
    ("prompt", "reconstruction"): "How do the periods pick the answer to one prompt?",
    ("errors", "plane", "groups", "places"): "Which problems does the model get wrong?",
    ("lens", "probes", "digits"): "In which layer does the answer appear?",
    ("patching", "helix", "answer-helix", "steering"): (
        "Does the answer change when the activations are edited?"
    ),
    ("neurons",): "Which MLP neurons does the answer need?",
    ("clusters",): "Which numbers have similar embeddings?",
}
# The page has a place of its own for these.
_SHOWN_FIRST = ("embeddings", "circuit")


class Question(NamedTuple):
    """A question, and the analyses that answer it on this page."""

    anchor: str
    text: str
    analyses: list[str]


def by_question(analyses: Collection[str]) -> list[Question]:
    """Return the questions that these analyses answer. One that is not listed gets its own."""
    questions = [
        Question(names[0], text, present)
        for names, text in _QUESTIONS.items()
        if (present := [name for name in names if name in analyses])
    ]
    placed = {*_SHOWN_FIRST, *(name for question in questions for name in question.analyses)}
    return questions + [
        Question(f"analysis-{name}", f"What does the analysis “{name}” find?", [name])
        for name in analyses
        if name not in placed
    ]
