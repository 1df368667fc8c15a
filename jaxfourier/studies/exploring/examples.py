"""Chooses the example problems, and reads their logits as waves and their attention patterns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxfourier.analyses.core import needs
from jaxfourier.analyses.core.eval_set import EvalSet
from jaxfourier.analyses.core.observers import require_finite
from jaxfourier.devices import to_host
from jaxfourier.fourier import dft
from jaxfourier.inference import decoding, running
from jaxfourier.inference.batching import batches
from jaxfourier.inference.model import Model
from jaxfourier.inference.subject import encode_prompts
from jaxfourier.models.sites import SiteKey
from jaxfourier.studies.exploring.limits import EXAMPLES, MAX_PATTERN_TOKENS
from jaxfourier.tasks.tokenizer import PADDING, Prompts, padded


@dataclass(frozen=True)
class Example:
    """One example problem."""

    prompt: str
    answer: int | None
    """The right answer's index among the numbers or classes. A user's own prompt has none."""
    tokens: list[str]
    """The text of the last tokens, which the attention patterns cover."""
    hidden_tokens: int
    """How many earlier tokens the attention patterns leave out."""


@dataclass(frozen=True)
class Waves:
    """The examples' logits as sums of waves.

    The logit of n is the sum over k of `cosine[k]` cos(θ) + `sine[k]` sin(θ), where θ is
    2πkn / `size`. That holds for n below `size`.
    """

    size: int
    first_high_component: int
    cosine: Float[np.ndarray, "examples components"]
    sine: Float[np.ndarray, "examples components"]
    magnitude: Float[np.ndarray, "examples components"]
    """The magnitude in the orthonormal basis, as every other spectrum has it."""


def choose_examples(
    model: Model, eval_set: EvalSet, own_prompts: Sequence[str]
) -> tuple[list[Example], Prompts]:
    """Return the user's prompts and then the first of the split, with their token ids."""
    preamble, chosen = eval_set.preamble, eval_set.examples.take(slice(EXAMPLES))
    own_ids = list(encode_prompts(model, own_prompts, len(preamble))) if own_prompts else []
    ids = [row[row != PADDING].tolist() for row in (*own_ids, *chosen.prompts)]
    if eval_set.place is None:
        texts = eval_set.problems.texts(chosen.rows)
    else:  # These prompts end with the answer's earlier tokens.
        texts = [model.tokenizer.decode(row) for row in ids[len(own_prompts) :]]
    answers = [None] * len(own_prompts) + chosen.answers.tolist()
    examples = []
    for text, answer, row in zip([*own_prompts, *texts], answers, ids, strict=True):
        shown = [*preamble, *row][-MAX_PATTERN_TOKENS:]
        tokens = [model.tokenizer.decode([token], True) for token in shown]
        examples.append(Example(text, answer, tokens, len(preamble) + len(row) - len(shown)))
    return examples, padded(ids)


def logits_of(
    model: Model, eval_set: EvalSet, prompts: Prompts
) -> Float[np.ndarray, "examples numbers"] | None:
    """Return the logits of the numbers or classes, or None if the answers have no order."""
    if needs.ordered_answers(eval_set):
        return None
    logits = np.empty((len(prompts), len(model.number_classes)), np.float32)
    preamble = decoding.read_preamble(model, eval_set.preamble)
    for batch in batches(model, prompts, "prefill"):
        completion = decoding.complete(model, decoding.prefill(model, batch, preamble=preamble))
        require_finite(model, completion)
        logits[batch.indices] = to_host(completion.number_logits)[: len(batch.indices)]
    return logits


def waves_of(model: Model, logits: Float[np.ndarray, "examples numbers"]) -> Waves:
    """Split the logits into waves. Only the default basis is orthonormal, so that is used."""
    basis = model.basis()
    cosine, sine = map(np.asarray, dft(logits[:, : basis.size].astype(np.float64)))
    # The constant and period 2 have no sine, so their cosines are normalised differently.
    has_sine = 2 * basis.components % basis.size > 0
    scale = np.sqrt((1 + has_sine) / basis.size)
    magnitude = np.hypot(cosine, sine)
    return Waves(basis.size, basis.first_high_component, cosine * scale, sine * scale, magnitude)


def patterns_of(
    model: Model, eval_set: EvalSet, prompts: Prompts, heads: Sequence[tuple[int, int]]
) -> list[Float[np.ndarray, "heads query key"]]:
    """Return the attention patterns of each example, over its last tokens."""
    keys: list[SiteKey] = [("attn_pattern", layer, head) for layer, head in heads]
    patterns = []
    # One at a time, since few-shot examples can make a pattern large.
    for row in padded([[*eval_set.preamble, *row[row != PADDING].tolist()] for row in prompts]):
        shown = min(MAX_PATTERN_TOKENS, int((row != PADDING).sum()))
        cache = running.run(model, row[None], keys, {}).cache
        patterns.append(np.stack([cache[key][0, -shown:, -shown:] for key in keys]))
    return patterns
