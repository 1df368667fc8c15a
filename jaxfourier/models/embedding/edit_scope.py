"""Finds the rows that an arm's embedding edits must change, which are all that its task uses."""

import numpy as np
from jaxtyping import Int

from jaxfourier.config.settings import TaskSettings
from jaxfourier.errors import InputError
from jaxfourier.fourier.basis import MIN_COUNT, basis_for
from jaxfourier.models.embedding.edits import UNTIED_HEAD, EditScope
from jaxfourier.tasks.dataset import Dataset, Examples, prompt_text
from jaxfourier.tasks.tokenizer import Tokenizer


def edit_scope(
    task: TaskSettings, dataset: Dataset, tokenizer: Tokenizer, tied_head: bool
) -> EditScope:
    """Return the number tokens whose rows the edits change, for each form of number token.

    For each form, these are the first N numbers, where N is the length of its Fourier transform,
    and any further numbers up to the largest that the task uses. If a number may take several
    tokens, all number tokens are included.
    """
    # Any number token may be a piece of a longer number, or stand anywhere in a file's prompts.
    if task.number_tokens or task.files:
        forms = number_forms(tokenizer, len(tokenizer.spaced_number_ids))
        if not tied_head:
            forms[UNTIED_HEAD] = forms["bare"]
        uses_spaced = np.isin(forms.get("spaced", []), dataset.token_ids).any()
        return EditScope(forms, unused=[] if uses_spaced else ["spaced"])
    forms = number_forms(tokenizer, max(task.max_operand + 1, MIN_COUNT))
    examples = dataset.joined()
    task_token_ids = dataset.token_ids
    _require_whole_operands(task, examples, forms)
    used_numbers = {
        form: np.flatnonzero(np.isin(ids, task_token_ids)) for form, ids in forms.items()
    }
    if tied_head:
        used_numbers["bare"] = np.union1d(used_numbers["bare"], examples.answers)
    else:
        forms[UNTIED_HEAD] = forms["bare"]
        used_numbers[UNTIED_HEAD] = examples.answers
    tokens = {
        form: ids[: max(basis_for(len(ids)).size, used_numbers[form].max(initial=0) + 1)]
        for form, ids in forms.items()
    }
    return EditScope(tokens, unused=[form for form in forms if not len(used_numbers[form])])


def number_forms(tokenizer: Tokenizer, most_spaced: int) -> dict[str, Int[np.ndarray, " _numbers"]]:
    """Return the ids of the bare number tokens, and of up to `most_spaced` spaced ones.

    The spaced form is left out if it has too few tokens for a transform, or is the same as the bare
    form.
    """
    bare, spaced = tokenizer.number_ids, tokenizer.spaced_number_ids[:most_spaced]
    has_spaced = len(spaced) >= MIN_COUNT and spaced[0] != bare[0]
    return {"bare": bare, "spaced": spaced} if has_spaced else {"bare": bare}


def _require_whole_operands(
    task: TaskSettings, examples: Examples, forms: dict[str, Int[np.ndarray, " _numbers"]]
) -> None:
    numbers = np.full(examples.prompts.max() + 2, -1)  # The last entry is for padding.
    for ids in forms.values():
        in_range = ids <= examples.prompts.max()
        numbers[ids[in_range]] = np.flatnonzero(in_range)
    prompt_numbers = numbers[examples.prompts]
    for operands in examples.operands.T:
        if len(missed := np.flatnonzero((prompt_numbers != operands[:, None]).all(axis=1))):
            example_index = missed[operands[missed].argmin()]
            template = int(examples.templates[example_index])
            prompt = prompt_text(task, template, *examples.operands[example_index].tolist())
            raise InputError(
                f"embedding.edits cannot reach the operand {operands[example_index]} of "
                f"{prompt!r:.80}, which is not one of the number tokens. Lower task.max_operand, "
                "or change task.templates."
            )
