"""Our side of the analyses' cases, by default on GPT-2-small. Tokenizing is not timed."""

from collections.abc import Callable

import jaxfourier
from jaxfourier.analyses.causal.ablation import ablation_table
from jaxfourier.analyses.causal.filters import FilterSettings
from jaxfourier.analyses.core.eval_set import EvalSet, PromptRequest
from jaxfourier.analyses.core.observers import observe
from jaxfourier.analyses.spectral.module_spectra import ModuleObserver
from jaxfourier.inference.model import Model
from jaxfourier.inference.subject import model_of
from jaxfourier.models.hf.families.gpt2 import SMALLEST
from scripts.benchmarks.race import Turn

READING = "raw", "default"


def asked(split: str, limit: int | None, model: Model | None = None) -> tuple[Model, EvalSet]:
    model = model or model_of(jaxfourier.load(SMALLEST))
    return model, PromptRequest(split=split, limit=limit).eval_set_for(model)


def spectra(
    split: str = "test", limit: int | None = None, model: Model | None = None
) -> Callable[[], Turn]:
    model, questions = asked(split, limit, model)

    def turn() -> Turn:
        observer = ModuleObserver(model, *READING)
        observe(model, questions, [observer])
        return Turn(1, observer.result().magnitude)

    return turn


def ablation(limit: int) -> Callable[[], Turn]:
    (model, questions), settings = asked("test", limit), FilterSettings()

    def turn() -> Turn:
        rows = ablation_table(model, questions, settings, *READING).rows
        losses = [row.loss for row in rows if not row.degenerate]
        return Turn(1 + (len(losses) - 1) * (1 + settings.controls), losses)

    return turn


def neurons(limit: int, with_gradients: bool) -> Callable[[], Turn]:
    """Through the public calls, so here tokenizing is timed."""
    subject = jaxfourier.load(SMALLEST)
    prompts, answers = jaxfourier.examples(subject, limit=limit)

    def turn() -> Turn:
        if with_gradients:
            found = subject.gradients(prompts, answers, ["neurons"])
        else:
            out = subject.run(prompts, ["neurons"])
            found, _ = out.cache, out.number_logits
        return Turn(1, abs(found["neurons"][:, :, -1]).sum(axis=(1, 2)))

    return turn
