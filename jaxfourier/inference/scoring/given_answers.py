"""Checks the answers that a user gives to `Subject.gradients`, and chooses how they are scored."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxfourier.errors import InputError, listed, require_choice, require_count
from jaxfourier.inference.model import Model
from jaxfourier.inference.scoring.log_probability import ScoredAnswers, scored_answers
from jaxfourier.tasks.answer_formats import AnyText, SeveralTokens
from jaxfourier.tasks.files.columns import PLAIN_NUMBER
from jaxfourier.tasks.tokenizer import PADDING, Prompts

SCORES = ("logit", "log_probability")


def checked_answers(
    model: Model, prompts: Prompts, answers: Any, place: int | None, score: str | None
) -> Int[np.ndarray, " prompts"] | ScoredAnswers:
    """Return each answer's row of the output layer, or the answers for a log-probability."""
    if place is not None:
        require_count("place", place, 0)
    if score is not None:
        require_choice("score", score, SCORES)
    given = listed(answers.tolist() if hasattr(answers, "tolist") else answers)
    rows = [_output_row(model, answer) for answer in given]
    if len(rows) != len(prompts):
        raise InputError(f"There are {len(prompts)} prompts, and {len(rows)} answers.")
    if score != "log_probability" and None not in rows and not place:
        return np.array(rows, np.int32)
    if score == "logit":
        cause = (
            f"the answer {given[rows.index(None)]!r:.80} has several"
            if None in rows
            else f"such answers have no place {place}"
        )
        raise InputError(f'score="logit" is for answers of one token, and {cause}.')
    if model.modulus:
        raise InputError(
            f"{model.name} computes modulo {model.modulus}, so a gradient is that of one number's "
            "logit. Leave out place and score."
        )
    scored = scored_answers(model, *_format_and_values(model, given), place)
    if not scored.is_scored.all():
        raise InputError(
            f"The answer {given[scored.is_scored.argmin()]!r:.80} has no token to score at place "
            f"{place}. Places count a number's tokens from its lowest, and a text's from its "
            "first, which is 0."
        )
    lengths = (prompts != PADDING).sum(axis=1) + (scored.forced != PADDING).sum(axis=1)
    if lengths.max() > model.config.context:
        raise InputError(
            f"The answer {given[lengths.argmax()]!r:.80} and its prompt take {lengths.max()} "
            f"tokens, and the model's context has {model.config.context}."
        )
    return scored


def _output_row(model: Model, answer: Any) -> int | None:
    """Return the row of the output layer that gives this answer, or None if it takes several."""
    tokenizer = model.tokenizer
    if isinstance(answer, str) and tokenizer.is_autoregressive:
        if not (ids := tokenizer.encode_piece(answer)):
            raise InputError(f"The answer {answer!r:.80} has no tokens.")
        return ids[0] if len(ids) == 1 else None
    if not _is_number(answer):
        kinds = "a whole number or a text" if tokenizer.is_autoregressive else "a whole number"
        raise InputError(f"An answer of {model.name} must be {kinds}; got {answer!r:.80}.")
    number, largest = int(answer), len(tokenizer.number_ids) - 1
    trained_format = model.answer_format
    if model.modulus or (trained_format and not trained_format.has_several_tokens):
        require_count("An answer", number, 0, largest)
    return int(model.number_classes[number]) if 0 <= number <= largest else None


def _is_number(answer: Any) -> bool:
    if isinstance(answer, str):
        return bool(PLAIN_NUMBER.fullmatch(answer))
    return isinstance(answer, Integral) and not isinstance(answer, bool)


def _format_and_values(model: Model, answers: Sequence[Any]) -> tuple[SeveralTokens, list[Any]]:
    """Return the format in which the model writes these answers, and them as numbers or texts."""
    tokenizer, trained_format = model.tokenizer, model.answer_format
    if isinstance(trained_format, AnyText):
        return trained_format, list(map(str, answers))
    # Nothing is generated, so these formats need no room for that.
    unused: dict[str, Any] = {"reverse": False, "most_tokens": 0, "end_id": tokenizer.end_id}
    if not all(map(_is_number, answers)):
        return AnyText(tokenizer, np.zeros(0, np.int32), **unused), list(map(str, answers))
    if isinstance(trained_format, SeveralTokens):
        return trained_format, list(map(int, answers))
    return SeveralTokens(tokenizer, tokenizer.answer_ids, **unused), list(map(int, answers))
