"""The ways in which a one-layer model's tensors may be laid out, under TransformerLens's names."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxfourier.models.weights import EMBEDDING, HEAD, HEAD_BIAS

Shapes = Mapping[str, tuple[int, ...]]
Layout = dict[str, tuple[str, ...]]
"""The axes of each stored tensor."""


class Stored(NamedTuple):
    """Tensors that are always laid out alike."""

    names: dict[str, str]
    """From each key to ours."""
    ours: str
    """The axes in our order. Those of the heads are then joined."""
    nanda: str
    transformer_lens: str
    others: tuple[str, ...] = ()


def _vector(key: str, name: str, axes: str, *others: str) -> Stored:
    return Stored({key: name}, axes, axes, axes, others)


def _of_attention(prefix: str, ending: str) -> dict[str, str]:
    parts = {"Q": "query", "K": "key", "V": "value"}.items()
    return {
        f"blocks.0.attn.{prefix}_{key}": f"blocks.0.attention.{it}.{ending}" for key, it in parts
    }


def _matrix(key: str, name: str, ours: str, nanda: str, transformer_lens: str) -> Stored:
    return Stored({key: name}, ours, nanda, transformer_lens, (ours, " ".join(ours.split()[::-1])))


WEIGHTS = (
    _matrix("embed.W_E", EMBEDDING, "tokens width", "width tokens", "tokens width"),
    _vector("pos_embed.W_pos", "positions", "positions width", "width positions"),
    Stored(
        _of_attention("W", "weight"),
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
    *(_vector(*names, "heads head_width", "inner") for names in _of_attention("b", "bias").items()),
    _vector("blocks.0.attn.b_O", "blocks.0.attention.output.bias", "width"),
    _vector("unembed.b_U", HEAD_BIAS, "classes"),
)
KEYS = {key: stored for stored in (*WEIGHTS, *BIASES) for key in stored.names}


def published_layouts(shapes: Shapes) -> list[Layout]:
    """That of Nanda et al., and that of TransformerLens."""
    keys = [key for key in KEYS if key in shapes]
    return [
        {key: tuple(getattr(KEYS[key], authors).split()) for key in keys}
        for authors in ("nanda", "transformer_lens")
    ]


def fitting_layouts(shapes: Shapes) -> Iterator[Layout]:
    """Every one that the shapes allow. Square matrices give several."""
    choices = []
    for stored in (*WEIGHTS, *BIASES):
        if keys := [key for key in stored.names if key in shapes]:
            forms = dict.fromkeys((stored.nanda, stored.transformer_lens, *stored.others))
            axes = [form.split() for form in forms if len(form.split()) == len(shapes[keys[0]])]
            choices.append([dict.fromkeys(keys, tuple(each)) for each in axes])
    for parts in itertools.product(*choices):
        layout = {key: axes for part in parts for key, axes in part.items()}
        if not mismatches(layout, shapes):
            yield layout


def axis_sizes(layout: Layout, shapes: Shapes) -> dict[str, int]:
    """As the first tensor that has each axis gives it."""
    sizes: dict[str, int] = {}
    for key, axes in layout.items():
        if len(axes) == len(shapes[key]):
            sizes = dict(zip(axes, shapes[key], strict=True)) | sizes
    return sizes | {"inner": sizes["heads"] * sizes["head_width"]} if "heads" in sizes else sizes


def mismatches(layout: Layout, shapes: Shapes) -> list[str]:
    sizes, problems = axis_sizes(layout, shapes), []
    for key, axes in layout.items():
        if 0 in shapes[key] or shapes[key] != tuple(map(sizes.get, axes)):
            wanted = ", ".join(f"{axis} {sizes.get(axis, '')}".strip() for axis in axes)
            problems.append(f"{key} has shape {shapes[key]}, not ({wanted})")
    if not problems and sizes.get("tokens", 0) - sizes.get("classes", 0) not in (0, 1):
        problems.append("its head has neither a column for each token, nor one for each but =")
    return problems


def as_ours(key: str, axes: tuple[str, ...], tensor: np.ndarray) -> np.ndarray:
    order = KEYS[key].ours.split()
    if len(order) < 2 or "bias" in KEYS[key].names[key]:
        return tensor.ravel()
    tensor = tensor.transpose([axes.index(axis) for axis in order if axis in axes])
    flat = (len(tensor), -1) if order[0] == "width" else (-1, tensor.shape[-1])
    return np.ascontiguousarray(tensor.reshape(flat))
