"""Makes the pairs of a clean and a corrupt prompt from problems that are not a task's pairs."""

from functools import cached_property

import numpy as np
from jaxtyping import Int

from jaxfourier.analyses.causal.counterfactuals import (
    FITTED_PROMPTS,
    MAX_PAIRS,
    MIN_OPERANDS,
    Counterfactuals,
    OperandStates,
)
from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.errors import InputError, Unanalysable
from jaxfourier.inference.model import Model
from jaxfourier.models.sites import stream_sites
from jaxfourier.tasks.answer_formats import class_indices
from jaxfourier.tasks.dataset import encode_texts
from jaxfourier.tasks.partners import with_partners
from jaxfourier.tasks.problems import Problems
from jaxfourier.tasks.tokenizer import PADDING, Prompts

# Without a column of partners, they are searched for among this many problems.
_SEARCHED_CLEAN, _SEARCHED_CORRUPT = 1_000, 20_000

Rows = Int[np.ndarray, " pairs"]


class GivenPairs(Counterfactuals):
    """Pairs from the column corrupt_prompt.

    Without that column, a problem's partner is another problem that differs from it in one token,
    in a column of whole numbers, and in its answer.
    """

    def __init__(self, model: Model, eval_set: EvalSet) -> None:
        self._eval_set = eval_set
        problems, examples = eval_set.problems, eval_set.examples
        if eval_set.task:
            problems = with_partners(
                problems.take(slice(2 * MAX_PAIRS)), eval_set.task, model.tokenizer
            )
        if problems.corrupt_prompt_column is None:
            self._rows, partners = _partners_within(eval_set)
            corrupt, corrupt_answers = examples.prompts[partners], examples.answers[partners]
        else:
            # The user's limit asks for that many pairs. Otherwise a sample is enough.
            count = eval_set.limit if eval_set.limit and not eval_set.task else MAX_PAIRS
            rows = np.flatnonzero([text is not None for text in problems.corrupt_prompts or []])
            if not len(rows):
                raise Unanalysable(f"no problem of {problems.name} has a corrupt_prompt.")
            corrupt = _encode_corrupt(model, eval_set, problems.take(rows), examples.prompts[rows])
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
        examples = self._eval_set.examples
        others = np.setdiff1d(np.arange(len(examples)), self._rows)
        chosen = examples.take(random.permutation(others)[:FITTED_PROMPTS])
        return chosen.prompts, chosen.answers

    @cached_property
    def operand(self) -> OperandStates:
        values = self._operand_values()
        states = self.patcher.states(self.clean, stream_sites(self.model.config), self.positions)
        return OperandStates(states, values, rows=np.arange(len(self)))

    def _operand_values(self) -> Int[np.ndarray, " pairs"]:
        """Return the column of whole numbers that the one differing token of each pair writes."""
        tokens = self.clean[np.arange(len(self)), self.positions].tolist()
        differ_in_one_token = ((self.clean != self.corrupt).sum(axis=1) == 1).all()
        for column in self._eval_set.problems.whole_variables.values():
            values = column[self._rows]
            counts = {len({*items}) for items in (tokens, values, zip(tokens, values, strict=True))}
            is_usable = len(counts) == 1 and min(counts) >= MIN_OPERANDS and values.dtype != object
            if differ_in_one_token and is_usable:
                return values
        raise Unanalysable(
            f"it needs a numeric column with {MIN_OPERANDS} values or more. That number must be "
            "the one token in which each prompt differs from its corrupt partner."
        )


def _encode_corrupt(model: Model, eval_set: EvalSet, paired: Problems, clean: Prompts) -> Prompts:
    """Encode the corrupt prompts, and check that each lines up with its clean prompt."""
    texts = [text or "" for text in paired.corrupt_prompts or []]
    context, preamble = model.config.context, len(eval_set.preamble)
    try:
        corrupt = encode_texts(paired, texts, model.tokenizer, context, preamble)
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


def _corrupt_answers(eval_set: EvalSet, paired: Problems) -> Int[np.ndarray, " pairs"] | None:
    texts = paired.corrupt_answers
    if texts is None or not any(texts):
        return None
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


def _partners_within(eval_set: EvalSet) -> tuple[Rows, Rows]:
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
    for index, prompt in enumerate(examples.prompts[:_SEARCHED_CLEAN]):
        is_partner = ((examples.prompts != prompt).sum(axis=1) == 1) & (lengths == lengths[index])
        is_partner &= (values != values[index]) & (examples.answers != examples.answers[index])
        if is_partner.any():
            clean.append(index)
            corrupt.append(random.choice(np.flatnonzero(is_partner)))
        if len(clean) == MAX_PAIRS:
            break
    if not clean:
        raise Unanalysable(
            f"it needs a column corrupt_prompt, since no two prompts differ only in their {name}."
        )
    return np.array(clean), np.array(corrupt)
