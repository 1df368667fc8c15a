"""Pairs of prompts that differ in their first operand alone, for the causal analyses."""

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
    """All in the task's last template. A clean prompt's pair comes from the split."""

    def __init__(self, model: Model, eval_set: EvalSet) -> None:
        self.model, self.task, self._preamble = model, eval_set.task, eval_set.preamble
        self.example = prompt_text(self.task, -1, "{a}", "{b}")
        self._first = int(self.example.index("{b}") < self.example.index("{a}"))
        pairs, answers = possible_problems(self.task, model.tokenizer)
        if self.task.order != "ascending":  # A pair of equal operands is its own mirror image.
            pairs, places = np.unique(pairs, axis=0, return_index=True)
            answers = answers[places]
        self._find_operands(pairs)
        is_usable = np.isin(pairs[:, self._first], self.operands)
        self.all_pairs, self.all_answers = pairs[is_usable], answers[is_usable]

        clean, corrupt = self._draw(eval_set)
        if not len(clean):
            raise Unanalysable("no prompt has a counterpart with another first operand and answer.")
        self.pairs, self.answers = self.all_pairs[clean], self.all_answers[clean]
        self.operand_rows = np.searchsorted(self.operands, self.pairs[:, self._first])
        self.clean, self.corrupt = self.encode(self.pairs), self.encode(self.all_pairs[corrupt])
        self.patcher = Patcher(model, len(clean), self._preamble)

    def __len__(self) -> int:
        return len(self.answers)

    def encode(self, pairs: Int[np.ndarray, "pairs 2"]) -> Prompts:
        texts = [prompt_text(self.task, -1, a, b) for a, b in pairs.tolist()]
        return self.model.tokenizer.encode(texts, self.model.config.context, len(self._preamble))

    @cached_property
    def operand_states(self) -> States:
        """A row for each of `operands`. Nothing later in a prompt bears on them."""
        return self.patcher.states(self._by_operand, stream_sites(self.model.config), self.position)

    def rise(
        self, site: Site, position: Positions, states: np.ndarray, progress: Progress
    ) -> float:
        """Of the clean answer's logit over the numbers' mean, with these in the corrupt prompts."""
        patched = self._lead(self.patcher.logits(self.corrupt, site, position, states))
        progress.advance(1)
        return patched - self._corrupt_lead

    @cached_property
    def _corrupt_lead(self) -> float:
        return self._lead(self.patcher.logits(self.corrupt, Site("embed"), 0, None))

    def _lead(self, logits: Float[np.ndarray, "pairs numbers"]) -> float:
        right = logits[np.arange(len(self)), self.answers]
        return float(right.mean(dtype=np.float64) - logits.mean(dtype=np.float64))

    def _find_operands(self, pairs: Int[np.ndarray, "pairs 2"]) -> None:
        values = np.unique(pairs[:, self._first])
        probes = np.tile(pairs[0], (len(values), 1))
        probes[:, self._first] = values
        prompts = self.encode(probes)
        lengths = (prompts != PADDING).sum(axis=1)
        is_one_token = lengths == lengths.min()
        self.operands = values[is_one_token]
        self._by_operand = prompts[is_one_token, : lengths.min()]
        [varying] = np.nonzero((self._by_operand != self._by_operand[0]).any(axis=0))
        if len(self.operands) < MIN_OPERANDS or len(varying) != 1:
            raise Unanalysable(
                f"the first operand of {self.example!r:.80} must stand once, and be one token for "
                f"{MIN_OPERANDS} values or more."
            )
        self.position = int(varying[0])

    def _draw(self, eval_set: EvalSet) -> tuple[np.ndarray, np.ndarray]:
        """Places in `all_pairs`."""
        random, clean, corrupt = np.random.RandomState(0), [], []
        firsts, seconds = self.all_pairs[:, self._first], self.all_pairs[:, 1 - self._first]
        for pair in eval_set.examples.operands:
            [alike] = np.nonzero(seconds == pair[1 - self._first])
            own = alike[firsts[alike] == pair[self._first]]
            if len(own) and len(others := alike[self.all_answers[alike] != self.all_answers[own]]):
                clean.append(own[0])
                corrupt.append(random.choice(others))
            if len(clean) == MAX_PAIRS:
                break
        return np.array(clean, int), np.array(corrupt, int)
