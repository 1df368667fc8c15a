"""Holds the pairs of a clean and a corrupt prompt that the causal analyses patch between."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.errors import Unanalysable
from jaxfourier.inference.model import Model
from jaxfourier.inference.patching import Patcher, Positions
from jaxfourier.models.context import Site
from jaxfourier.models.sites import stream_sites
from jaxfourier.tasks.dataset import possible_problems, prompt_text
from jaxfourier.tasks.tokenizer import PADDING, Prompts

MAX_PAIRS = 128
MIN_OPERANDS = 10
FITTED_PROMPTS = 512

States = dict[Site, Float[np.ndarray, "prompts width"]]


class OperandStates(NamedTuple):
    """Samples of the residual stream at the operand in which the pairs differ."""

    states: States
    values: Int[np.ndarray, " prompts"]
    """The operand in each sample."""
    rows: Int[np.ndarray, " pairs"]
    """The sample that belongs to each clean prompt."""


class Effect(NamedTuple):
    """What a patch does to the corrupt prompts' logits, as a mean over the pairs."""

    rise: float
    """The rise of the clean answer's logit, relative to the mean logit of all possible answers."""
    difference: float
    """The rise of the clean answer's logit over the corrupt answer's, or NaN without those."""


class Counterfactuals:
    """Pairs of a clean and a corrupt prompt of the same length. Subclasses choose the pairs."""

    def __init__(
        self,
        model: Model,
        eval_set: EvalSet,
        clean: Prompts,
        corrupt: Prompts,
        answers: Int[np.ndarray, " pairs"],
        corrupt_answers: Int[np.ndarray, " pairs"] | None,
    ) -> None:
        self.model = model
        self.clean, self.corrupt = clean, corrupt
        self.answers, self.corrupt_answers = answers, corrupt_answers
        self.is_sum = eval_set.operation.is_sum
        self.positions = (clean != corrupt).argmax(axis=1)
        """The first position at which each pair differs."""
        self.patcher = Patcher(model, len(clean), eval_set.preamble)

    def __len__(self) -> int:
        return len(self.answers)

    @cached_property
    def operand(self) -> OperandStates:
        raise NotImplementedError

    def other_problems(self, random: np.random.RandomState) -> tuple[Prompts, np.ndarray]:
        """Return prompts that are not patched and their answers, to fit a state's model on."""
        raise NotImplementedError

    def rise(
        self, site: Site, position: Positions, states: np.ndarray, progress: Progress
    ) -> float:
        return self.effect(site, position, states, progress).rise

    def effect(
        self, site: Site, position: Positions, states: np.ndarray, progress: Progress
    ) -> Effect:
        """Patch the states into the corrupt prompts, and return what that does."""
        patched = self._margins(self.patcher.logits(self.corrupt, site, position, states))
        progress.advance(1)
        return Effect(*(patched - self._corrupt_margins).tolist())

    def whole_effect(self) -> Effect:
        """Return the effect of going from the corrupt prompts to the clean ones."""
        clean = self._margins(self.patcher.logits(self.clean, Site("embed"), 0, None))
        return Effect(*(clean - self._corrupt_margins).tolist())

    @cached_property
    def _corrupt_margins(self) -> Float[np.ndarray, " 2"]:
        return self._margins(self.patcher.logits(self.corrupt, Site("embed"), 0, None))

    def _margins(self, logits: Float[np.ndarray, "pairs numbers"]) -> Float[np.ndarray, " 2"]:
        """Return the clean answers' mean logit, less that of all answers and of the corrupt."""
        rows, difference = np.arange(len(self)), np.nan
        clean = logits[rows, self.answers].astype(np.float64)
        if self.corrupt_answers is not None:
            has_answer = self.corrupt_answers != PADDING
            difference = (clean - logits[rows, self.corrupt_answers])[has_answer].mean()
        return np.array([clean.mean() - logits.mean(dtype=np.float64), difference])


class TaskPairs(Counterfactuals):
    """Pairs from a built-in task of two operands, all in its last template.

    The clean prompt's operands come from the split. The corrupt prompt has another first operand
    and another answer. "First" refers to the order in the text of the prompt.
    """

    def __init__(self, model: Model, eval_set: EvalSet) -> None:
        assert eval_set.pair_task
        self.model = model
        self._task = eval_set.pair_task
        self._preamble = eval_set.preamble
        self._template = prompt_text(self._task, -1, "{a}", "{b}")
        self._first_column = int(self._template.index("{b}") < self._template.index("{a}"))
        pairs, answers = possible_problems(self._task, model.tokenizer)
        if self._task.order != "ascending":  # A pair of equal operands is its own mirror image.
            pairs, indices = np.unique(pairs, axis=0, return_index=True)
            answers = answers[indices]
        self._find_operands(pairs)
        is_usable = np.isin(pairs[:, self._first_column], self._operands)
        self._all_pairs, self._all_answers = pairs[is_usable], answers[is_usable]

        self._clean_rows, corrupt_rows = self._draw(eval_set)
        if not len(corrupt_rows):
            raise Unanalysable("no prompt has a counterpart with another first operand and answer.")
        super().__init__(
            model,
            eval_set,
            clean=self._encode(self._all_pairs[self._clean_rows]),
            corrupt=self._encode(self._all_pairs[corrupt_rows]),
            answers=self._all_answers[self._clean_rows],
            corrupt_answers=self._all_answers[corrupt_rows],
        )

    def other_problems(self, random: np.random.RandomState) -> tuple[Prompts, np.ndarray]:
        others = np.setdiff1d(np.arange(len(self._all_pairs)), self._clean_rows)
        chosen = random.permutation(others)[:FITTED_PROMPTS]
        return self._encode(self._all_pairs[chosen]), self._all_answers[chosen]

    @cached_property
    def operand(self) -> OperandStates:
        """One sample for each value. Attention is causal, so later tokens do not affect it."""
        sites = stream_sites(self.model.config)
        states = self.patcher.states(self._operand_prompts, sites, int(self.positions[0]))
        clean_values = self._all_pairs[self._clean_rows, self._first_column]
        return OperandStates(states, self._operands, np.searchsorted(self._operands, clean_values))

    def _encode(self, pairs: Int[np.ndarray, "pairs 2"]) -> Prompts:
        texts = [prompt_text(self._task, -1, a, b) for a, b in pairs.tolist()]
        return self.model.tokenizer.encode(texts, self.model.config.context, len(self._preamble))

    def _find_operands(self, pairs: Int[np.ndarray, "pairs 2"]) -> None:
        """Find the values of the first operand that are one token, at one position."""
        values = np.unique(pairs[:, self._first_column])
        trial_pairs = np.tile(pairs[0], (len(values), 1))
        trial_pairs[:, self._first_column] = values
        prompts = self._encode(trial_pairs)
        lengths = (prompts != PADDING).sum(axis=1)
        is_one_token = lengths == lengths.min()
        self._operands = values[is_one_token]
        self._operand_prompts = prompts[is_one_token, : lengths.min()]
        [varying] = np.nonzero((self._operand_prompts != self._operand_prompts[0]).any(axis=0))
        if len(self._operands) < MIN_OPERANDS or len(varying) != 1:
            raise Unanalysable(
                f"the first operand of {self._template!r:.80} must stand once, and be one token "
                f"for {MIN_OPERANDS} values or more."
            )

    def _draw(self, eval_set: EvalSet) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices among all pairs of the clean prompts and of their corrupt partners."""
        random = np.random.RandomState(0)
        clean, corrupt = [], []
        firsts, seconds = (
            self._all_pairs[:, self._first_column],
            self._all_pairs[:, 1 - self._first_column],
        )
        for pair in eval_set.examples.operands:
            [same_second] = np.nonzero(seconds == pair[1 - self._first_column])
            same_pair = same_second[firsts[same_second] == pair[self._first_column]]
            if len(same_pair):
                others = same_second[self._all_answers[same_second] != self._all_answers[same_pair]]
                if len(others):
                    clean.append(same_pair[0])
                    corrupt.append(random.choice(others))
            if len(clean) == MAX_PAIRS:
                break
        return np.array(clean, int), np.array(corrupt, int)
