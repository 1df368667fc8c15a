"""Builds pairs of prompts that differ only in their first operand, for the causal analyses."""

from functools import cached_property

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

States = dict[Site, Float[np.ndarray, "prompts width"]]


class Counterfactuals:
    """Pairs of a clean and a corrupt prompt, all in the task's last template.

    The clean prompt's operands come from the split. The corrupt prompt has another first operand
    and another answer. "First" refers to the order in the text of the prompt.
    """

    def __init__(self, model: Model, eval_set: EvalSet) -> None:
        self.model = model
        self.task = eval_set.task
        self._preamble = eval_set.preamble
        self.example = prompt_text(self.task, -1, "{a}", "{b}")
        self._first_column = int(self.example.index("{b}") < self.example.index("{a}"))
        pairs, answers = possible_problems(self.task, model.tokenizer)
        if self.task.order != "ascending":  # A pair of equal operands is its own mirror image.
            pairs, indices = np.unique(pairs, axis=0, return_index=True)
            answers = answers[indices]
        self._find_operands(pairs)
        is_usable = np.isin(pairs[:, self._first_column], self.operands)
        self.all_pairs, self.all_answers = pairs[is_usable], answers[is_usable]

        clean, corrupt = self._draw(eval_set)
        if not len(clean):
            raise Unanalysable("no prompt has a counterpart with another first operand and answer.")
        self.pairs, self.answers = self.all_pairs[clean], self.all_answers[clean]
        self.operand_rows = np.searchsorted(self.operands, self.pairs[:, self._first_column])
        self.clean, self.corrupt = self.encode(self.pairs), self.encode(self.all_pairs[corrupt])
        self.patcher = Patcher(model, len(clean), self._preamble)

    def __len__(self) -> int:
        return len(self.answers)

    def encode(self, pairs: Int[np.ndarray, "pairs 2"]) -> Prompts:
        texts = [prompt_text(self.task, -1, a, b) for a, b in pairs.tolist()]
        return self.model.tokenizer.encode(texts, self.model.config.context, len(self._preamble))

    @cached_property
    def operand_states(self) -> States:
        """The residual stream at the first operand, with a row for each value in `operands`.

        Attention is causal, so the later tokens of a prompt do not affect it.
        """
        return self.patcher.states(
            self._operand_prompts, stream_sites(self.model.config), self.position
        )

    def rise(
        self, site: Site, position: Positions, states: np.ndarray, progress: Progress
    ) -> float:
        """Patch the states into the corrupt prompts, and return the rise of the clean logit.

        The clean answer's logit is measured relative to the mean of the number logits.
        """
        patched = self._logit_margin(self.patcher.logits(self.corrupt, site, position, states))
        progress.advance(1)
        return patched - self._corrupt_margin

    @cached_property
    def _corrupt_margin(self) -> float:
        return self._logit_margin(self.patcher.logits(self.corrupt, Site("embed"), 0, None))

    def _logit_margin(self, logits: Float[np.ndarray, "pairs numbers"]) -> float:
        """Return the mean logit of the clean answers, minus the mean of all number logits."""
        clean_logits = logits[np.arange(len(self)), self.answers]
        return float(clean_logits.mean(dtype=np.float64) - logits.mean(dtype=np.float64))

    def _find_operands(self, pairs: Int[np.ndarray, "pairs 2"]) -> None:
        """Find the values of the first operand that are one token, and that token's position."""
        values = np.unique(pairs[:, self._first_column])
        trial_pairs = np.tile(pairs[0], (len(values), 1))
        trial_pairs[:, self._first_column] = values
        prompts = self.encode(trial_pairs)
        lengths = (prompts != PADDING).sum(axis=1)
        is_one_token = lengths == lengths.min()
        self.operands = values[is_one_token]
        self._operand_prompts = prompts[is_one_token, : lengths.min()]
        [varying] = np.nonzero((self._operand_prompts != self._operand_prompts[0]).any(axis=0))
        if len(self.operands) < MIN_OPERANDS or len(varying) != 1:
            raise Unanalysable(
                f"the first operand of {self.example!r:.80} must stand once, and be one token for "
                f"{MIN_OPERANDS} values or more."
            )
        self.position = int(varying[0])

    def _draw(self, eval_set: EvalSet) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices in `all_pairs` of the clean prompts and of their corrupt partners."""
        random = np.random.RandomState(0)
        clean, corrupt = [], []
        firsts, seconds = (
            self.all_pairs[:, self._first_column],
            self.all_pairs[:, 1 - self._first_column],
        )
        for pair in eval_set.examples.operands:
            [same_second] = np.nonzero(seconds == pair[1 - self._first_column])
            same_pair = same_second[firsts[same_second] == pair[self._first_column]]
            if len(same_pair):
                others = same_second[self.all_answers[same_second] != self.all_answers[same_pair]]
                if len(others):
                    clean.append(same_pair[0])
                    corrupt.append(random.choice(others))
            if len(clean) == MAX_PAIRS:
                break
        return np.array(clean, int), np.array(corrupt, int)
