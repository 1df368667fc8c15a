"""Which rows an arm's embedding edits must reach: all that its task uses."""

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
    """The first N of each form, as in a transform, and on to the last that the task uses."""
    if task.number_tokens:  # Any of them may be a piece of a longer number.
        forms = number_forms(tokenizer, len(tokenizer.spaced_number_ids))
        forms |= {} if tied_head else {UNTIED_HEAD: forms["bare"]}
        is_read = np.isin(forms.get("spaced", []), dataset.token_ids).any()
        return EditScope(forms, [] if is_read else ["spaced"])
    forms = number_forms(tokenizer, max(task.max_operand + 1, MIN_COUNT))
    examples, read = dataset.joined(), dataset.token_ids
    _require_whole_operands(task, examples, forms)
    used = {form: np.flatnonzero(np.isin(ids, read)) for form, ids in forms.items()}
    if tied_head:
        used["bare"] = np.union1d(used["bare"], examples.answers)
    else:
        forms[UNTIED_HEAD], used[UNTIED_HEAD] = forms["bare"], examples.answers
    tokens = {
        form: ids[: max(basis_for(len(ids)).size, used[form].max(initial=0) + 1)]
        for form, ids in forms.items()
    }
    return EditScope(tokens, [form for form in forms if not len(used[form])])


def number_forms(tokenizer: Tokenizer, most_spaced: int) -> dict[str, Int[np.ndarray, " _numbers"]]:
    bare, spaced = tokenizer.number_ids, tokenizer.spaced_number_ids[:most_spaced]
    has_spaced = len(spaced) >= MIN_COUNT and spaced[0] != bare[0]
    return {"bare": bare, "spaced": spaced} if has_spaced else {"bare": bare}


def _require_whole_operands(
    task: TaskSettings, examples: Examples, forms: dict[str, Int[np.ndarray, " _numbers"]]
) -> None:
    numbers = np.full(examples.prompts.max() + 2, -1)  # The last is the padding's.
    for ids in forms.values():
        is_read = ids <= examples.prompts.max()
        numbers[ids[is_read]] = np.flatnonzero(is_read)
    spelt = numbers[examples.prompts]
    for operands in examples.operands.T:
        if len(missed := np.flatnonzero((spelt != operands[:, None]).all(axis=1))):
            place = missed[operands[missed].argmin()]
            a, b = examples.operands[place].tolist()
            prompt = prompt_text(task, int(examples.templates[place]), a, b)
            raise InputError(
                f"embedding.edits cannot reach the operand {operands[place]} of {prompt!r:.80}, "
                "which is not one of the number tokens. Lower task.max_operand, or change "
                "task.templates."
            )
