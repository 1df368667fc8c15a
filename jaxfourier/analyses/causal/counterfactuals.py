"""Holds the pairs of a clean and a corrupt prompt that the causal analyses patch between."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxfourier.analyses.causal.operands import from_place
from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.progress import Progress
from jaxfourier.errors import InputError, Unanalysable
from jaxfourier.inference.model import Model
from jaxfourier.inference.patching import Patcher, Positions
from jaxfourier.inference.scoring.log_probability import ScoredAnswers, scored_answers
from jaxfourier.models.context import Site
from jaxfourier.models.sites import stream_sites
from jaxfourier.tasks.answer_formats import SeveralTokens
from jaxfourier.tasks.dataset import possible_problems, prompt_text
from jaxfourier.tasks.tokenizer import PADDING, Prompts

MAX_PAIRS = 128
# With answers of several tokens, each pass is about twice as long.
MAX_LONG_PAIRS = 64
MIN_OPERANDS = 10
FITTED_PROMPTS = 512
NO_PATCH = Site("embed"), 0, None
"""The site, the position and the states that make a `Patcher` run the prompts as they are."""

States = dict[Site, Float[np.ndarray, "prompts width"]]


class OperandStates(NamedTuple):
    """Samples of the residual stream at one token of the operand in which the pairs differ."""

    states: States
    values: Shaped[np.ndarray, " prompts"]
    """The number that each sample has read of its operand, up to and including this token."""
    rows: Int[np.ndarray, " pairs"]
    """The sample that belongs to each clean prompt."""
    positions: Int[np.ndarray, " pairs"]
    """The token's position in each pair, or PADDING if that pair's operand is too short."""


class Effect(NamedTuple):
    """What a patch does to the corrupt prompts' scores, as a mean over the pairs."""

    rise: float
    """The rise of the clean answer's score. For an answer of one token, that is its logit relative
    to the mean logit of all possible answers. For a longer one, it is a log-probability."""
    difference: float
    """The rise of the clean answer's score over the corrupt answer's, or NaN without those."""


class Counterfactuals:
    """Pairs of a clean and a corrupt prompt of the same length. Subclasses choose the pairs.

    An answer of one token is given by its class, and a missing corrupt one is PADDING. A longer
    answer is given as a number or a text, and a missing corrupt one is None.
    """

    def __init__(
        self,
        model: Model,
        eval_set: EvalSet,
        clean: Prompts,
        corrupt: Prompts,
        answers: Shaped[np.ndarray, " pairs"],
        corrupt_answers: Shaped[np.ndarray, " pairs"] | None,
    ) -> None:
        self.model = model
        self.clean, self.corrupt = clean, corrupt
        self.answers, self.corrupt_answers = answers, corrupt_answers
        self.is_sum = eval_set.operation.is_sum
        self.score, self.place = eval_set.score, eval_set.scored_place
        answer_format = eval_set.answer_format
        self.long_format = answer_format if isinstance(answer_format, SeveralTokens) else None
        """The format of the answers, if they have several tokens."""
        self.positions = (clean != corrupt).argmax(axis=1)
        """The first position at which each pair differs."""
        self._preamble = eval_set.preamble
        self.patcher = Patcher(model, len(clean), eval_set.preamble)

    def __len__(self) -> int:
        return len(self.answers)

    @cached_property
    def operand(self) -> list[OperandStates]:
        """The samples at each token of the operand, starting from its last token."""
        raise NotImplementedError

    def other_problems(self, random: np.random.RandomState) -> tuple[Prompts, np.ndarray]:
        """Return prompts that are not patched and their answers, to fit a state's model on."""
        raise NotImplementedError

    def scored(self, answers: Sequence[Any]) -> ScoredAnswers:
        """Prepare to score one answer of several tokens for each pair."""
        assert self.long_format
        try:
            scored = scored_answers(self.model, self.long_format, answers, self.place)
        except InputError as error:
            raise Unanalysable(str(error)) from error
        lengths = len(self._preamble) + (np.c_[self.clean, scored.forced] != PADDING).sum(axis=1)
        if lengths.max() > self.model.config.context:
            raise Unanalysable(
                f"the answer {answers[lengths.argmax()]!r:.80} and its prompt take {lengths.max()} "
                f"tokens, and the model's context has {self.model.config.context}."
            )
        return scored

    def rise(
        self, site: Site, position: Positions, states: np.ndarray, progress: Progress
    ) -> float:
        """Return the `rise` of `effect`. For long answers, that saves one of two passes."""
        if not self.long_format:
            return self.effect(site, position, states, progress).rise
        patched = self._clean_scores(self.corrupt, site, position, states)
        progress.advance(1)
        return float((patched - self._unpatched_clean_scores).mean())

    def effect(
        self, site: Site, position: Positions, states: np.ndarray, progress: Progress
    ) -> Effect:
        """Patch the states into the corrupt prompts, and return what that does."""
        patched = self._margins(self.corrupt, site, position, states)
        progress.advance(1)
        return Effect(*(patched - self._corrupt_margins).tolist())

    def whole_effect(self) -> Effect:
        """Return the effect of going from the corrupt prompts to the clean ones."""
        return Effect(*(self._margins(self.clean, *NO_PATCH) - self._corrupt_margins).tolist())

    def _operand_states(
        self,
        prompts: Prompts,
        spans: Int[np.ndarray, "prompts tokens"],
        numbers: Shaped[np.ndarray, "prompts tokens"],
        rows: Int[np.ndarray, " pairs"],
    ) -> list[OperandStates]:
        """Sample the residual stream at each token of the prompts' operands.

        Args:
            prompts: The samples.
            spans, numbers: What `differing_number` and `numbers_so_far` give for them.
            rows: The sample that belongs to each clean prompt.
        """
        tokenizer = self.model.tokenizer
        states = self.patcher.states(prompts, stream_sites(self.model.config), spans.clip(0))
        tokens = []
        for index, positions in enumerate(spans.T):
            has_token = positions != PADDING
            values = numbers[has_token, index]
            if not tokenizer.is_autoregressive:  # One token holds every place.
                values = from_place(tokenizer, values, self.place)
            token_states = {site: state[has_token, index] for site, state in states.items()}
            samples = (has_token.cumsum() - 1).clip(0)[rows]
            tokens.append(OperandStates(token_states, values, samples, positions[rows]))
        return tokens

    @cached_property
    def _corrupt_margins(self) -> Float[np.ndarray, " 2"]:
        return self._margins(self.corrupt, *NO_PATCH)

    def _margins(
        self, prompts: Prompts, site: Site, position: Positions, states: np.ndarray | None
    ) -> Float[np.ndarray, " 2"]:
        """Return the clean answers' mean score, and how far it is above the corrupt answers'."""
        difference = np.nan
        if self.long_format:
            clean = self._clean_scores(prompts, site, position, states)
            if (answers := self._scored_corrupt) is not None:
                patcher = self._corrupt_answers_patcher
                corrupt = patcher.log_probabilities(prompts, answers, site, position, states)
                difference = (clean - corrupt)[answers.is_scored].mean()
            return np.array([clean.mean(), difference])
        logits, rows = self.patcher.logits(prompts, site, position, states), np.arange(len(self))
        clean = logits[rows, self.answers].astype(np.float64)
        if self.corrupt_answers is not None:
            has_answer = self.corrupt_answers != PADDING
            difference = (clean - logits[rows, self.corrupt_answers])[has_answer].mean()
        return np.array([clean.mean() - logits.mean(dtype=np.float64), difference])

    def _clean_scores(
        self, prompts: Prompts, site: Site, position: Positions, states: np.ndarray | None
    ) -> Float[np.ndarray, " pairs"]:
        scores = self.patcher.log_probabilities(prompts, self._scored_clean, site, position, states)
        return scores.astype(np.float64)

    @cached_property
    def _unpatched_clean_scores(self) -> Float[np.ndarray, " pairs"]:
        return self._clean_scores(self.corrupt, *NO_PATCH)

    @cached_property
    def _scored_clean(self) -> ScoredAnswers:
        return self.scored(self.answers.tolist())

    @cached_property
    def _scored_corrupt(self) -> ScoredAnswers | None:
        if self.corrupt_answers is None:
            return None
        is_missing = np.equal(self.corrupt_answers, np.array(None))
        scored = self.scored(np.where(is_missing, self.answers, self.corrupt_answers).tolist())
        scored = scored._replace(classes=np.where(is_missing[:, None], PADDING, scored.classes))
        return scored if scored.is_scored.any() else None

    @cached_property
    def _corrupt_answers_patcher(self) -> Patcher:
        """A patcher keeps the states of its latest sequences, so other answers need another."""
        return Patcher(self.model, len(self), self._preamble)


class TaskPairs(Counterfactuals):
    """Pairs from a built-in task of two operands and one-token answers, in its last template.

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
    def operand(self) -> list[OperandStates]:
        """One sample for each value. Attention is causal, so later tokens do not affect it."""
        sites = stream_sites(self.model.config)
        states = self.patcher.states(self._operand_prompts, sites, int(self.positions[0]))
        clean_values = self._all_pairs[self._clean_rows, self._first_column]
        rows = np.searchsorted(self._operands, clean_values)
        return [OperandStates(states, self._operands, rows, self.positions)]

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
