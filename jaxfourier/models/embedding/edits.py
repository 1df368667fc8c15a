"""Edits the embedding rows of the number tokens before training. `EDITS` lists the edits."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jaxfourier.config.settings import Band, EmbeddingEdit
from jaxfourier.errors import InputError, require_choice
from jaxfourier.fourier.bands import parse_band
from jaxfourier.fourier.basis import basis_for, high_band_start
from jaxfourier.fourier.circle import keep_frequencies
from jaxfourier.models.weights import EMBEDDING, HEAD, Weights

Rows = Float[np.ndarray, "numbers width"]

MAX_ARRAY_BYTES = 2**30
UNTIED_HEAD = "head"
"""A third form besides "bare" and "spaced": the bare tokens' rows in an untied output layer."""


@dataclass(frozen=True)
class EditEffect:
    edit: str
    tokens: str
    energy_removed: float
    """The share of the rows' squared distance from their mean, before the norm is restored."""


@dataclass(frozen=True)
class EditInput:
    edit: EmbeddingEdit
    rows: Rows
    """The rows after all earlier edits."""
    start: Rows
    """The rows before any edit."""
    arrays: Mapping[str, np.ndarray]
    random: np.random.RandomState
    reaches_all: bool


@dataclass(frozen=True)
class EditScope:
    """The rows that an arm's edits change."""

    tokens: Mapping[str, Int[np.ndarray, " _numbers"]]
    """The token ids of each form. Entry n is the token of the number n."""
    unused: Collection[str] = ()
    """The forms that the task never uses."""
    reaches_all: bool = True
    """False for an arm that was started under the older rules for edits.

    Under those rules, edits changed only the first N rows, and a shuffle could leave a row in
    place. New seeds of such an arm must start in the same way as its existing ones.
    """


def _filter(inputs: EditInput) -> tuple[Rows, float]:
    """Remove Fourier components from the rows.

    The first N rows are filtered together, where N is the length of the transform. Any later rows
    take their values from a transform of the last N rows.
    """
    rows = inputs.rows
    size = basis_for(len(rows)).size
    components = sorted(_removed_components(inputs.edit, size))
    removed_part = np.empty_like(rows)
    for window in (slice(-size, None), slice(size)):
        removed_part[window] = keep_frequencies(rows[window], components)
    return rows - removed_part, float(np.square(removed_part).sum() / (_energy(rows) or 1))


def _shuffle(inputs: EditInput) -> tuple[Rows, float]:
    indices = np.arange(len(inputs.rows))
    order = inputs.random.permutation(indices)
    while inputs.reaches_all and (order == indices).any():
        order = inputs.random.permutation(indices)
    return inputs.rows[order], 0.0


def _match_norms(inputs: EditInput) -> tuple[Rows, float]:
    norms, target_norms = (
        np.linalg.norm(rows, axis=1)[:, None] for rows in (inputs.rows, inputs.start)
    )
    target_norms = (
        np.sqrt(np.square(norms).mean()) if inputs.edit.match_norms == "equal" else target_norms
    )
    return inputs.rows * target_norms / np.where(norms > 0, norms, 1), 0.0


def _sinusoids(inputs: EditInput) -> tuple[Rows, float]:
    angles = 2 * np.pi * np.arange(len(inputs.rows))[:, None] / np.array(inputs.edit.sinusoids)
    waves = np.hstack([np.cos(angles), np.sin(angles)])
    mixing = inputs.random.standard_normal((waves.shape[1], inputs.rows.shape[1]))
    return inputs.rows.mean(axis=0) + (waves - waves.mean(axis=0)) @ mixing, 1.0


def _array(inputs: EditInput) -> tuple[Rows, float]:
    return inputs.arrays[str(inputs.edit.array)][: len(inputs.rows)], 1.0


# The function for each edit's key. It returns the new rows, and the share of the energy removed.
EDITS: dict[str, Callable[[EditInput], tuple[Rows, float]]] = {
    "remove": _filter,
    "keep": _filter,
    "shuffle": _shuffle,
    "match_norms": _match_norms,
    "sinusoids": _sinusoids,
    "array": _array,
}


def read_array(name: str, count: int, width: int) -> Float[np.ndarray, "_count width"]:
    """Read the first `count` rows of a .npy file, and check their shape and values."""
    path = os.path.expanduser(name)
    try:
        if os.path.getsize(path) > MAX_ARRAY_BYTES:
            raise ValueError(f"it is over {MAX_ARRAY_BYTES:,} bytes")
        array = np.lib.format.open_memmap(path, mode="r")  # It refuses pickled objects.
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"cannot read the array {name} ({reason}). Save it with numpy.save, as floats."
        ) from error
    if array.ndim != 2 or len(array) < count or array.shape[1] != width:
        raise InputError(
            f"the array {name} has shape {array.shape}. It needs a row of width {width} for each "
            f"number from 0 to at least {count - 1}."
        )
    if array.dtype.kind not in "fiub" or not np.isfinite(array[:count]).all():
        raise InputError(f"the array {name} must hold finite real numbers.")
    return np.array(array[:count], np.float64)


def check_edits(edits: Sequence[EmbeddingEdit], scope: EditScope) -> None:
    """Raise an InputError for any invalid edit that can be detected without the embedding."""
    if edits and edits[0].match_norms == "start" and scope.reaches_all:
        raise InputError(f"embedding.edits, {edits[0]}: it goes after the edits that it corrects.")
    for edit in edits:
        require_choice("embedding edit", edit.action, EDITS)
        forms = _edited_forms(edit, scope)
        if set(forms) <= set(scope.unused):
            raise InputError(
                f"embedding.edits, {edit}: no prompt of the task has a {edit.tokens} number token, "
                "so this would change nothing. Leave out tokens."
            )
        for form in forms:
            with _with_edit_name(edit, form):
                removed = _removed_components(edit, basis_for(len(scope.tokens[form])).size)
                removes_nothing = EDITS[edit.action] is _filter and not removed
                if removes_nothing and scope.reaches_all and form not in scope.unused:
                    raise InputError("it removes no component, so it would change nothing.")


def apply_edits(
    weights: Weights,
    scope: EditScope,
    edits: Sequence[EmbeddingEdit],
    arrays: Mapping[str, np.ndarray],
    seed: int,
) -> tuple[Weights, list[EditEffect]]:
    """Apply the edits in order. Return the edited weights, and the effect of each edit.

    `weights` must hold the whole embedding, and the whole output layer if that is in the scope.
    """
    weight_names = {form: HEAD if form == UNTIED_HEAD else EMBEDDING for form in scope.tokens}
    start = {
        form: weights[weight_names[form]][ids].astype(float) for form, ids in scope.tokens.items()
    }
    current = dict(start)
    effects = []
    for edit_index, edit in enumerate(edits):
        for form in _edited_forms(edit, scope):
            # Every form gets the same random numbers, so their sinusoids have the same directions.
            random = np.random.RandomState([seed, 3, edit_index])
            with _with_edit_name(edit, form):
                inputs = EditInput(
                    edit=edit,
                    rows=current[form],
                    start=start[form],
                    arrays=arrays,
                    random=random,
                    reaches_all=scope.reaches_all,
                )
                rows, energy_removed = EDITS[edit.action](inputs)
                if edit.restore_norm and not edit.match_norms:
                    rows = _restore_norm(current[form], rows)
            current[form] = rows
            if form not in scope.unused:
                effects.append(EditEffect(str(edit), form, energy_removed))
    edited = {name: weights[name].copy() for name in set(weight_names.values())}
    for form, rows in current.items():
        edited[weight_names[form]][scope.tokens[form]] = rows
    return weights | edited, effects


def _edited_forms(edit: EmbeddingEdit, scope: EditScope) -> list[str]:
    if edit.tokens not in ("both", *scope.tokens):
        raise InputError(f"embedding.edits: there are no {edit.tokens} number tokens to edit.")
    kinds = {form: "bare" if form == UNTIED_HEAD else form for form in scope.tokens}
    return [form for form, kind in kinds.items() if edit.tokens in ("both", kind)]


@contextmanager
def _with_edit_name(edit: EmbeddingEdit, form: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"embedding.edits, {edit} on the {form} tokens: {error}") from error


def _removed_components(edit: EmbeddingEdit, size: int) -> set[int]:
    if edit.keep:
        return set(range(1, size // 2 + 1)) - _components(edit.keep, size)
    return _components(edit.remove, size) - _components(edit.sparing, size)


def _components(band: Band | None, size: int) -> set[int]:
    if band is None:
        return set()
    text = band if isinstance(band, str) else ",".join(map(str, band))
    return set(parse_band(text, size, high_band_start(size)).removed)


def _restore_norm(before: Rows, rows: Rows) -> Rows:
    """Give `rows` the mean row and the energy of `before`, and therefore its total norm."""
    if _energy(rows) <= 1e-20 * np.square(rows).sum():
        raise InputError("it leaves all numbers alike, so no norm can be restored.")
    centred = rows - rows.mean(axis=0)
    return before.mean(axis=0) + centred * np.sqrt(_energy(before) / _energy(rows))


def _energy(rows: Rows) -> float:
    return float(np.square(rows - rows.mean(axis=0)).sum())
