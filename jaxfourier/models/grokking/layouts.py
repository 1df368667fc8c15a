"""Lists the axis orders in which a file may store the tensors of a one-layer model.

The tensors have the key names of TransformerLens.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxfourier.models.weights import EMBEDDING, HEAD, HEAD_BIAS

Shapes = Mapping[str, tuple[int, ...]]
Layout = dict[str, tuple[str, ...]]
"""The names of the axes of each stored tensor, by the tensor's key."""


class Stored(NamedTuple):
    """A group of tensors that always share one axis order, and the orders that they may have."""

    names: dict[str, str]
    """Maps the key of each stored tensor to our name for the weight."""
    ours: str
    """The axes in our order. The axes of the attention heads are then merged into one."""
    nanda: str
    transformer_lens: str
    others: tuple[str, ...] = ()


def _vector(key: str, name: str, axes: str, *others: str) -> Stored:
    return Stored({key: name}, ours=axes, nanda=axes, transformer_lens=axes, others=others)


def _attention_names(prefix: str, suffix: str) -> dict[str, str]:
    projections = {"Q": "query", "K": "key", "V": "value"}.items()
    return {
        f"blocks.0.attn.{prefix}_{letter}": f"blocks.0.attention.{projection}.{suffix}"
        for letter, projection in projections
    }


def _matrix(key: str, name: str, axes: str, nanda: str, transformer_lens: str) -> Stored:
    transposed = " ".join(axes.split()[::-1])
    return Stored(
        {key: name},
        ours=axes,
        nanda=nanda,
        transformer_lens=transformer_lens,
        others=(axes, transposed),
    )


WEIGHTS = (
    _matrix("embed.W_E", EMBEDDING, "tokens width", "width tokens", "tokens width"),
    _vector("pos_embed.W_pos", "positions", "positions width", "width positions"),
    Stored(
        _attention_names("W", "weight"),
        ours="width heads head_width",
        nanda="heads head_width width",
        transformer_lens="heads width head_width",
    ),
    Stored(
        {"blocks.0.attn.W_O": "blocks.0.attention.output.weight"},
        ours="heads head_width inner width",
        nanda="width inner",
        transformer_lens="heads head_width width",
        others=("inner width", "heads width head_width"),
    ),
    _matrix(
        "blocks.0.mlp.W_in",
        "blocks.0.mlp_input.weight",
        "width neurons",
        "neurons width",
        "width neurons",
    ),
    _matrix(
        "blocks.0.mlp.W_out",
        "blocks.0.mlp_output.weight",
        "neurons width",
        "width neurons",
        "neurons width",
    ),
    _matrix("unembed.W_U", HEAD, "classes width", "width classes", "width classes"),
)
BIASES = (
    _vector("blocks.0.mlp.b_in", "blocks.0.mlp_input.bias", "neurons"),
    _vector("blocks.0.mlp.b_out", "blocks.0.mlp_output.bias", "width"),
    *(
        _vector(*names, "heads head_width", "inner")
        for names in _attention_names("b", "bias").items()
    ),
    _vector("blocks.0.attn.b_O", "blocks.0.attention.output.bias", "width"),
    _vector("unembed.b_U", HEAD_BIAS, "classes"),
)
KEYS = {key: stored for stored in (*WEIGHTS, *BIASES) for key in stored.names}


def published_layouts(shapes: Shapes) -> list[Layout]:
    """Return the layout of Nanda et al. and the layout of TransformerLens."""
    keys = [key for key in KEYS if key in shapes]
    return [
        {key: tuple(getattr(KEYS[key], authors).split()) for key in keys}
        for authors in ("nanda", "transformer_lens")
    ]


def fitting_layouts(shapes: Shapes) -> Iterator[Layout]:
    """Yield every layout that agrees with the shapes. Square matrices allow several."""
    choices = []
    for stored in (*WEIGHTS, *BIASES):
        if keys := [key for key in stored.names if key in shapes]:
            forms = dict.fromkeys((stored.nanda, stored.transformer_lens, *stored.others))
            orders = [form.split() for form in forms if len(form.split()) == len(shapes[keys[0]])]
            choices.append([dict.fromkeys(keys, tuple(order)) for order in orders])
    for group_layouts in itertools.product(*choices):
        layout = {key: axes for group_layout in group_layouts for key, axes in group_layout.items()}
        if not mismatches(layout, shapes):
            yield layout


def axis_sizes(layout: Layout, shapes: Shapes) -> dict[str, int]:
    """Return the size of each axis, taken from the first tensor that has that axis."""
    sizes: dict[str, int] = {}
    for key, axes in layout.items():
        if len(axes) == len(shapes[key]):
            sizes = dict(zip(axes, shapes[key], strict=True)) | sizes
    return sizes | {"inner": sizes["heads"] * sizes["head_width"]} if "heads" in sizes else sizes


def mismatches(layout: Layout, shapes: Shapes) -> list[str]:
    """Return a message for each way in which the shapes disagree with the layout."""
    sizes = axis_sizes(layout, shapes)
    problems = []
    for key, axes in layout.items():
        if 0 in shapes[key] or shapes[key] != tuple(map(sizes.get, axes)):
            wanted = ", ".join(f"{axis} {sizes.get(axis, '')}".strip() for axis in axes)
            problems.append(f"{key} has shape {shapes[key]}, not ({wanted})")
    if not problems and sizes.get("tokens", 0) - sizes.get("classes", 0) not in (0, 1):
        problems.append("its head has neither a column for each token, nor one for each but =")
    return problems


def as_ours(key: str, axes: tuple[str, ...], tensor: np.ndarray) -> np.ndarray:
    """Convert a stored tensor with these axes to the shape of our weight."""
    order = KEYS[key].ours.split()
    if len(order) < 2 or "bias" in KEYS[key].names[key]:
        return tensor.ravel()
    tensor = tensor.transpose([axes.index(axis) for axis in order if axis in axes])
    flat_shape = (len(tensor), -1) if order[0] == "width" else (-1, tensor.shape[-1])
    return np.ascontiguousarray(tensor.reshape(flat_shape))
