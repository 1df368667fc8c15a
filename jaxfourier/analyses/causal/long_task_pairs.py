"""Makes the pairs of a clean and a corrupt prompt for a task with answers of several tokens."""

from collections import Counter
from dataclasses import replace
from functools import cached_property

import numpy as np

from jaxfourier.analyses.causal.counterfactuals import (
    FITTED_PROMPTS,
    MAX_LONG_PAIRS,
    MIN_OPERANDS,
    Counterfactuals,
    OperandStates,
)
from jaxfourier.analyses.causal.operands import (
    differing_number,
    from_place,
    layouts,
    numbers_so_far,
)
from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.config.settings import OPERAND_NAMES
from jaxfourier.errors import InputError, Unanalysable
from jaxfourier.inference.model import Model
from jaxfourier.tasks.dataset import (
    Examples,
    encode_problems,
    possible_problems,
    templates_of,
    worded_problems,
)
from jaxfourier.tasks.partners import with_partners
from jaxfourier.tasks.problems import Problems
from jaxfourier.tasks.table import Pairs
from jaxfourier.tasks.tokenizer import Prompts

# Problems of the right layout are searched for among this many of the split, and of the task.
_SEARCHED_CLEAN, _SEARCHED_OTHERS = 4_096, 16_384
_ENOUGH_PAIRS = 32


class LongTaskPairs(Counterfactuals):
    """Pairs in a built-in task's last template, whose operands have the same numbers of tokens.

    So a position means the same in every pair. The clean prompt's operands come from the split. The
    corrupt prompt has another first operand, and another answer or another token at the scored
    place. "First" refers to the order in the text of the prompt.
    """

    def __init__(self, model: Model, eval_set: EvalSet) -> None:
        assert eval_set.task
        self.model, self._eval_set, self._task = model, eval_set, eval_set.task
        self._template = templates_of(self._task)[-1]
        fields = [f"{{{name}}}" for name in OPERAND_NAMES[: self._task.operands]]
        self._first_column = int(np.argmin([self._template.index(field) for field in fields]))

        asked = eval_set.scored_examples.take(slice(_SEARCHED_CLEAN))
        if eval_set.scored_place:  # A shorter operand would reach that place only by a carry.
            firsts = asked.operands[:, self._first_column]
            rows = np.flatnonzero(from_place(model.tokenizer, firsts, eval_set.scored_place))
            asked = asked.take(rows) if len(rows) else asked
        problems = self._worded(asked.operands, asked.answers)
        problem_layouts = layouts(model.tokenizer, self._encode(problems).prompts)
        counts = Counter(problem_layouts)
        # The longest layout that has enough problems, or else the commonest.
        self._layout = max(counts, key=lambda key: (min(counts[key], _ENOUGH_PAIRS), len(key)))
        rows = np.flatnonzero([layout == self._layout for layout in problem_layouts])
        problems = problems.take(rows[: 2 * MAX_LONG_PAIRS])

        self._clean, corrupt = self._with_partners(problems)
        super().__init__(
            model,
            eval_set,
            clean=self._clean.prompts,
            corrupt=corrupt.prompts,
            answers=self._clean.answers,
            corrupt_answers=corrupt.answers,
        )

    def other_problems(self, random: np.random.RandomState) -> tuple[Prompts, np.ndarray]:
        chosen = self._others.take(random.permutation(len(self._others)))
        return chosen.prompts, chosen.answers

    @cached_property
    def operand(self) -> list[OperandStates]:
        """One sample for each value. Attention is causal, so later tokens do not affect it."""
        tokenizer, samples = self.model.tokenizer, (self._clean, self._others)
        operands = np.concatenate([part.operands[:, self._first_column] for part in samples])
        values, firsts, rows = np.unique(operands, return_index=True, return_inverse=True)
        prompts = np.concatenate([part.prompts for part in samples])[firsts]
        spans = differing_number(tokenizer, self.clean, self.corrupt)
        if spans is not None and len(values) >= MIN_OPERANDS:
            spans = np.tile(spans[0], (len(values), 1))
            numbers = numbers_so_far(tokenizer, prompts, spans)
            if (numbers[:, 0] == values).all():
                return self._operand_states(prompts, spans, numbers, rows[: len(self)])
        raise Unanalysable(
            f"the first operand of {self._template!r:.80} must stand once, apart from other "
            f"digits, and have {MIN_OPERANDS} values or more with the same number of tokens."
        )

    @cached_property
    def _others(self) -> Examples:
        """Other problems of the task that have the layout of the pairs."""
        operands, answers = possible_problems(self._task, self.model.tokenizer)
        rows = np.random.RandomState(0).permutation(len(answers))[:_SEARCHED_OTHERS]
        seen = set(map(tuple, self._clean.operands.tolist()))
        found: list[int] = []
        for part in np.split(rows, range(_SEARCHED_CLEAN, len(rows), _SEARCHED_CLEAN)):
            prompts = self._encode(self._worded(operands[part], answers[part])).prompts
            for row, layout in zip(part, layouts(self.model.tokenizer, prompts), strict=True):
                if layout == self._layout and (problem := tuple(operands[row])) not in seen:
                    seen.add(problem)
                    found.append(row)
            if len(found) >= FITTED_PROMPTS:
                break
        if not (found := found[:FITTED_PROMPTS]):
            return self._clean.take(slice(0))
        return self._encode(self._worded(operands[found], answers[found]))

    def _with_partners(self, problems: Problems) -> tuple[Examples, Examples]:
        """Return the problems that have a corrupt partner, and those partners."""
        problems = with_partners(problems, self._task, self.model.tokenizer, self._first_column)
        rows = np.flatnonzero([text is not None for text in problems.corrupt_prompts or []])
        if len(rows):
            problems = problems.take(rows)
            answers = np.array([int(text or "") for text in problems.corrupt_answers or []], object)
            partners = replace(
                problems, prompt_column=problems.corrupt_prompt_column, answer_column=answers
            )
            clean, corrupt = self._encode(problems), self._encode(partners)
            rows = np.arange(len(clean))
            if (place := self._eval_set.scored_place) is not None:
                at_place = (
                    part.at_place(self._eval_set.answer_format, place) for part in (clean, corrupt)
                )
                own, other = (dict(zip(part.rows, part.answers, strict=True)) for part in at_place)
                rows = np.array([row for row in other if other[row] != own[row]], int)
        if not len(rows):
            raise Unanalysable(
                "no prompt has a counterpart with as many tokens, another first operand and "
                "another answer."
            )
        return clean.take(rows[:MAX_LONG_PAIRS]), corrupt.take(rows[:MAX_LONG_PAIRS])

    def _worded(self, operands: Pairs, answers: np.ndarray) -> Problems:
        return worded_problems(self._task, operands, answers, np.full(len(answers), -1))

    def _encode(self, problems: Problems) -> Examples:
        context, preamble = self.model.config.context, len(self._eval_set.preamble)
        try:
            return encode_problems(problems, self._eval_set.answer_format, context, preamble)
        except InputError as error:  # The split's own prompts fit, so other analyses still apply.
            raise Unanalysable(str(error)) from error
