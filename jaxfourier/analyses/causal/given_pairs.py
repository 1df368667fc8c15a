"""Makes the pairs of a clean and a corrupt prompt from problems that are not a task's pairs."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from jaxtyping import Int, Shaped

from jaxfourier.analyses.causal.counterfactuals import (
    FITTED_PROMPTS,
    MAX_LONG_PAIRS,
    MAX_PAIRS,
    MIN_OPERANDS,
    Counterfactuals,
    OperandStates,
)
from jaxfourier.analyses.causal.operands import differing_number, number_starts, numbers_so_far
from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.errors import InputError, Unanalysable
from jaxfourier.inference.model import Model
from jaxfourier.tasks.answer_formats import AnyText, class_indices
from jaxfourier.tasks.dataset import encode_texts
from jaxfourier.tasks.files.columns import PLAIN_NUMBER
from jaxfourier.tasks.partners import with_partners
from jaxfourier.tasks.problems import Problems
from jaxfourier.tasks.tokenizer import PADDING, Prompts

# Without a column of partners, they are searched for among this many problems.
_SEARCHED_CLEAN, _SEARCHED_CORRUPT = 1_000, 20_000

Rows = Int[np.ndarray, " pairs"]


class GivenPairs(Counterfactuals):
    """Pairs from the column corrupt_prompt.

    Without that column, a problem's partner is another problem that differs from it in one token,
    in a column of whole numbers, and in its answer. With answers of several tokens, it may differ
    in all the tokens of one number.
    """

    def __init__(self, model: Model, eval_set: EvalSet) -> None:
        self._eval_set = eval_set
        self._examples = examples = eval_set.scored_examples
        problems = eval_set.problems.take(examples.rows)
        most_pairs = MAX_PAIRS if eval_set.place is None else MAX_LONG_PAIRS
        if eval_set.task:
            problems = with_partners(
                problems.take(slice(2 * MAX_PAIRS)), eval_set.task, model.tokenizer
            )
        if problems.corrupt_prompt_column is None:
            # At one place, the partners' answers must differ in the token at that place.
            compared = examples if eval_set.scored_place is None else eval_set.examples
            searched = replace(eval_set, examples=replace(examples, answers=compared.answers))
            self._rows, partners = partners_within(searched, most_pairs)
            corrupt, corrupt_answers = examples.prompts[partners], examples.answers[partners]
        else:
            # The user's limit asks for that many pairs. Otherwise a sample is enough.
            count = eval_set.limit if eval_set.limit and not eval_set.task else most_pairs
            rows = np.flatnonzero([text is not None for text in problems.corrupt_prompts or []])
            if not len(rows):
                raise Unanalysable(f"no problem of {problems.name} has a corrupt_prompt.")
            corrupt = encode_corrupt(
                model, len(eval_set.preamble), problems.take(rows), examples.prompts[rows]
            )
            self._rows, corrupt = rows[:count], corrupt[:count]
            corrupt_answers = _corrupt_answers(eval_set, problems.take(self._rows))
        width = (corrupt != PADDING).sum(axis=1).max()
        clean, corrupt = examples.prompts[self._rows, :width], corrupt[:, :width]
        super().__init__(
            model,
            eval_set,
            clean=clean,
            corrupt=corrupt,
            answers=examples.answers[self._rows],
            corrupt_answers=corrupt_answers,
        )

    def other_problems(self, random: np.random.RandomState) -> tuple[Prompts, np.ndarray]:
        examples = self._examples
        others = np.setdiff1d(np.arange(len(examples)), self._rows)
        chosen = examples.take(random.permutation(others)[:FITTED_PROMPTS])
        return chosen.prompts, chosen.answers

    @cached_property
    def operand(self) -> list[OperandStates]:
        columns = [
            column[self._examples.rows[self._rows]]
            for column in self._eval_set.problems.whole_variables.values()
        ]
        tokenizer, rows = self.model.tokenizer, np.arange(len(self))
        if (spans := differing_number(tokenizer, self.clean, self.corrupt)) is not None:
            numbers = numbers_so_far(tokenizer, self.clean, spans)
            is_column = any((column == numbers[:, 0]).all() for column in columns)
            if spans.shape[1] > 1 and is_column and len(set(numbers[:, 0])) >= MIN_OPERANDS:
                return self._operand_states(self.clean, spans, numbers, rows)
        values = self._values_of_one_token(columns)
        return self._operand_states(self.clean, self.positions[:, None], values[:, None], rows)

    def _values_of_one_token(self, columns: list[np.ndarray]) -> Shaped[np.ndarray, " pairs"]:
        """Return the column of whole numbers that the one differing token of each pair writes."""
        tokens = self.clean[np.arange(len(self)), self.positions].tolist()
        differ_in_one_token = ((self.clean != self.corrupt).sum(axis=1) == 1).all()
        for values in columns:
            counts = {len({*items}) for items in (tokens, values, zip(tokens, values, strict=True))}
            if differ_in_one_token and len(counts) == 1 and min(counts) >= MIN_OPERANDS:
                return values
        raise Unanalysable(
            f"it needs a numeric column with {MIN_OPERANDS} values or more. That number must be "
            "all in which each prompt differs from its corrupt partner, either in digits or as one "
            "token."
        )


def encode_corrupt(model: Model, preamble: int, paired: Problems, clean: Prompts) -> Prompts:
    """Encode the corrupt prompts, and check that each lines up with its clean prompt."""
    texts = [text or "" for text in paired.corrupt_prompts or []]
    try:
        corrupt = encode_texts(paired, texts, model.tokenizer, model.config.context, preamble)
    except InputError as error:
        raise Unanalysable(str(error)) from error
    clean_lengths, lengths = ((ids != PADDING).sum(axis=1) for ids in (clean, corrupt))
    if (index := _first_in_file(paired, clean_lengths != lengths)) is not None:
        raise Unanalysable(
            f"{paired.where(index)} has a prompt of {clean_lengths[index]} tokens and a "
            f"corrupt_prompt of {lengths[index]}. Patching needs the same length in both."
        )
    if (
        index := _first_in_file(paired, (clean[:, : corrupt.shape[1]] == corrupt).all(axis=1))
    ) is not None:
        raise Unanalysable(f"{paired.where(index)} has its prompt as its corrupt_prompt too.")
    return corrupt


def _corrupt_answers(eval_set: EvalSet, paired: Problems) -> Shaped[np.ndarray, " pairs"] | None:
    texts = paired.corrupt_answers
    if texts is None or not any(texts):
        return None
    if isinstance(eval_set.answer_format, AnyText):
        return np.array([text or None for text in texts], object)
    if eval_set.answer_format.has_several_tokens:
        is_faulty = np.array([bool(text and not PLAIN_NUMBER.fullmatch(text)) for text in texts])
        if (index := _first_in_file(paired, is_faulty)) is not None:
            raise Unanalysable(
                f"{paired.where(index)} has the corrupt_answer {texts[index]!r:.80}, which "
                "is not a whole number like the answers."
            )
        return np.array([int(text) if text else None for text in texts], object)
    classes = class_indices(eval_set.answer_format, [text or "" for text in texts])
    if (
        index := _first_in_file(paired, (classes == PADDING) & np.array(list(map(bool, texts))))
    ) is not None:
        raise Unanalysable(
            f"{paired.where(index)} has the corrupt_answer {texts[index]!r:.80}, which "
            "is not one token of the same kind as the answers."
        )
    return classes


def _first_in_file(problems: Problems, is_faulty: np.ndarray) -> int | None:
    """Return the index of the faulty problem that comes first in the user's data, if any."""
    faulty = np.flatnonzero(is_faulty)
    order = np.argsort(problems.origins.numbers[faulty]) if problems.origins else slice(None)
    return int(faulty[order][0]) if len(faulty) else None


def partners_within(eval_set: EvalSet, count: int = MAX_PAIRS) -> tuple[Rows, Rows]:
    """Return the indices of some problems, and of another problem for each to be patched into."""
    numeric = eval_set.problems.whole_variables
    if not numeric:
        raise Unanalysable(
            "it needs a column corrupt_prompt, or a numeric column whose value is in the prompt."
        )
    name = "a" if "a" in numeric else next(iter(numeric))
    examples = eval_set.examples.take(slice(_SEARCHED_CORRUPT))
    values, lengths = numeric[name][examples.rows], (examples.prompts != PADDING).sum(axis=1)
    random = np.random.RandomState(0)
    clean, corrupt = [], []
    searched = examples.prompts[:_SEARCHED_CLEAN]
    # Partners differ in one part of the prompt: a token, or with long answers a whole number.
    parts = np.broadcast_to(np.arange(searched.shape[1]), searched.shape)
    if eval_set.place is not None:
        parts = number_starts(eval_set.answer_format.encoding, searched)
    for index, prompt in enumerate(searched):
        differs = examples.prompts != prompt
        first, last = differs.argmax(axis=1), -1 - differs[:, ::-1].argmax(axis=1)
        is_partner = differs.any(axis=1) & (parts[index, first] == parts[index, last])
        is_partner &= lengths == lengths[index]
        is_partner &= (values != values[index]) & (examples.answers != examples.answers[index])
        if is_partner.any():
            clean.append(index)
            corrupt.append(random.choice(np.flatnonzero(is_partner)))
        if len(clean) == count:
            break
    if not clean:
        raise Unanalysable(
            f"it needs a column corrupt_prompt, since no two prompts differ only in their {name}."
        )
    return np.array(clean), np.array(corrupt)
