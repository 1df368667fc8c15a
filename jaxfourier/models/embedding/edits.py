"""Edits of the number tokens' embedding rows, before training starts. EDITS is their table."""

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
"""Beside "bare" and "spaced": the bare tokens' rows in a head of their own."""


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
    """As the edits before this one have left them."""
    start: Rows
    arrays: Mapping[str, np.ndarray]
    random: np.random.RandomState
    reaches_all: bool


@dataclass(frozen=True)
class EditScope:
    """The rows that an arm's edits change."""

    tokens: Mapping[str, Int[np.ndarray, " _numbers"]]
    """By their form. Entry n is the token of n."""
    unused: Collection[str] = ()
    """The forms of which the task reads no row."""
    reaches_all: bool = True
    """False for an arm that was begun when edits stopped at the first N, and a shuffle could leave
    a row in place. Its further seeds must start like the others."""


def _filter(given: EditInput) -> tuple[Rows, float]:
    """The first N rows are filtered together, and any after those as the end of the last N."""
    rows, size = given.rows, basis_for(len(given.rows)).size
    removed, part = sorted(_removed(given.edit, size)), np.empty_like(rows)
    for window in (slice(-size, None), slice(size)):
        part[window] = keep_frequencies(rows[window], removed)
    return rows - part, float(np.square(part).sum() / (_energy(rows) or 1))


def _shuffle(given: EditInput) -> tuple[Rows, float]:
    places = np.arange(len(given.rows))
    order = given.random.permutation(places)
    while given.reaches_all and (order == places).any():
        order = given.random.permutation(places)
    return given.rows[order], 0.0


def _match_norms(given: EditInput) -> tuple[Rows, float]:
    norms, wanted = (np.linalg.norm(rows, axis=1)[:, None] for rows in (given.rows, given.start))
    wanted = np.sqrt(np.square(norms).mean()) if given.edit.match_norms == "equal" else wanted
    return given.rows * wanted / np.where(norms > 0, norms, 1), 0.0


def _sinusoids(given: EditInput) -> tuple[Rows, float]:
    angles = 2 * np.pi * np.arange(len(given.rows))[:, None] / np.array(given.edit.sinusoids)
    waves = np.hstack([np.cos(angles), np.sin(angles)])
    mixing = given.random.standard_normal((waves.shape[1], given.rows.shape[1]))
    return given.rows.mean(axis=0) + (waves - waves.mean(axis=0)) @ mixing, 1.0


def _array(given: EditInput) -> tuple[Rows, float]:
    return given.arrays[str(given.edit.array)][: len(given.rows)], 1.0


# By the edit's key. Each gives the new rows, and the share of the energy that it removed.
EDITS: dict[str, Callable[[EditInput], tuple[Rows, float]]] = {
    "remove": _filter,
    "keep": _filter,
    "shuffle": _shuffle,
    "match_norms": _match_norms,
    "sinusoids": _sinusoids,
    "array": _array,
}


def read_array(name: str, count: int, width: int) -> Float[np.ndarray, "_count width"]:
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
    """Refuses what it can without the embedding."""
    if edits and edits[0].match_norms == "start" and scope.reaches_all:
        raise InputError(f"embedding.edits, {edits[0]}: it goes after the edits that it corrects.")
    for edit in edits:
        require_choice("embedding edit", edit.action, EDITS)
        forms = _forms(edit, scope)
        if set(forms) <= set(scope.unused):
            raise InputError(
                f"embedding.edits, {edit}: no prompt of the task has a {edit.tokens} number token, "
                "so this would change nothing. Leave out tokens."
            )
        for form in forms:
            with _with_edit_name(edit, form):
                removed = _removed(edit, basis_for(len(scope.tokens[form])).size)
                is_idle = EDITS[edit.action] is _filter and not removed
                if is_idle and scope.reaches_all and form not in scope.unused:
                    raise InputError("it removes no component, so it would change nothing.")


def apply_edits(
    weights: Weights,
    scope: EditScope,
    edits: Sequence[EmbeddingEdit],
    arrays: Mapping[str, np.ndarray],
    seed: int,
) -> tuple[Weights, list[EditEffect]]:
    """`weights` has the whole embedding, and the whole head if that is in the scope."""
    names = {form: HEAD if form == UNTIED_HEAD else EMBEDDING for form in scope.tokens}
    start = {form: weights[names[form]][ids].astype(float) for form, ids in scope.tokens.items()}
    current, effects = dict(start), []
    for number, edit in enumerate(edits):
        for form in _forms(edit, scope):
            # All forms draw the same, so that they share the directions of their sinusoids.
            random = np.random.RandomState([seed, 3, number])
            with _with_edit_name(edit, form):
                given = EditInput(
                    edit, current[form], start[form], arrays, random, scope.reaches_all
                )
                rows, removed = EDITS[edit.action](given)
                if edit.restore_norm and not edit.match_norms:
                    rows = _as_spread_as(current[form], rows)
            current[form] = rows
            if form not in scope.unused:
                effects.append(EditEffect(str(edit), form, removed))
    edited = {name: weights[name].copy() for name in set(names.values())}
    for form, rows in current.items():
        edited[names[form]][scope.tokens[form]] = rows
    return weights | edited, effects


def _forms(edit: EmbeddingEdit, scope: EditScope) -> list[str]:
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


def _removed(edit: EmbeddingEdit, size: int) -> set[int]:
    if edit.keep:
        return set(range(1, size // 2 + 1)) - _components(edit.keep, size)
    return _components(edit.remove, size) - _components(edit.sparing, size)


def _components(band: Band | None, size: int) -> set[int]:
    if band is None:
        return set()
    text = band if isinstance(band, str) else ",".join(map(str, band))
    return set(parse_band(text, size, high_band_start(size)).removed)


def _as_spread_as(before: Rows, rows: Rows) -> Rows:
    """With the same mean row and energy, the rows have the same norm together."""
    if _energy(rows) <= 1e-20 * np.square(rows).sum():
        raise InputError("it leaves all numbers alike, so no norm can be restored.")
    centred = rows - rows.mean(axis=0)
    return before.mean(axis=0) + centred * np.sqrt(_energy(before) / _energy(rows))


def _energy(rows: Rows) -> float:
    return float(np.square(rows - rows.mean(axis=0)).sum())
