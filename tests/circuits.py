"""One-layer models under the key names of Nanda et al., built by hand; a tiny grokking study."""

import numpy as np
import safetensors.numpy

from jaxfourier.config.study_file import read_study
from jaxfourier.training.setup.arm_spec import arm_specs

TINY_GROKKING = {
    "seeds": [0],
    "task.modulus": 29,
    "task.split.train": 0.8,
    "model.width": 48,
    "train.epochs": 1_500,
    "train.lr": 5e-3,
    "train.weight_decay": 2.0,
    "train.eval_every_steps": 50,
    "train.stop_after_steps": 200,
    "checkpoints.keep_every_steps": 200,
}
PHASES = 12


def prepare_grokking(**changes):
    """Keys are dotted, with __ for the dot."""
    changes = TINY_GROKKING | {key.replace("__", "."): value for key, value in changes.items()}
    [arm] = arm_specs(read_study("grokking", changes).arms)
    return arm


def random_tensors(modulus, width=16, heads=2, neurons=24, std=0.3):
    shapes = {
        "embed.W_E": (width, modulus + 1),
        "unembed.W_U": (width, modulus + 1),
        "pos_embed.W_pos": (3, width),
        **{f"blocks.0.attn.W_{part}": (heads, width // heads, width) for part in "QKV"},
        "blocks.0.attn.W_O": (width, width),
        "blocks.0.mlp.W_in": (neurons, width),
        "blocks.0.mlp.b_in": (neurons,),
        "blocks.0.mlp.W_out": (width, neurons),
        "blocks.0.mlp.b_out": (width,),
    }
    random = np.random.default_rng(0)
    return {key: std * random.normal(size=shape) for key, shape in shapes.items()}


def planted(modulus, gains, harmonic=0.0, logarithms=None, noise=0.003):
    """Attention sums the operands' waves, and `gains[k]` scales the logits of frequency k.

    With `harmonic`, that share of frequencies 2k and 3k is in the embedding, the neurons and W_L.
    """
    tensors = random_tensors(modulus, width=128, heads=4, neurons=PHASES * len(gains), std=noise)
    size = modulus if logarithms is None else modulus - 1
    angles = 2 * np.pi * (np.arange(modulus) if logarithms is None else logarithms) / size
    phases = 2 * np.pi * (np.arange(PHASES) + 0.25) / PHASES
    tensors["blocks.0.attn.W_V"] += np.eye(128).reshape(4, 32, 128)
    tensors["blocks.0.attn.W_O"] += 3 * np.eye(128)
    for index, (k, gain) in enumerate(gains.items()):
        own = slice(PHASES * index, PHASES * (index + 1))
        for multiple, strength in ((1, 1), (2, harmonic), (3, harmonic / 2)):
            read = 6 * index + 2 * (multiple - 1)
            for offset, wave in enumerate((np.cos, np.sin)):
                row = read + offset
                tensors["embed.W_E"][row, :-1] += strength * wave(multiple * k * angles)
                tensors["blocks.0.mlp.W_in"][own, row] += wave(multiple * phases) / multiple
                tensors["blocks.0.mlp.W_out"][64 + row, own] += gain * wave(2 * multiple * phases)
                tensors["unembed.W_U"][64 + row, :-1] += strength * wave(multiple * k * angles)
    return tensors


def subtracting(tensors):
    """Head 0 of a planted model now fetches a, and head 1 fetches b with its sines negated."""
    tensors["pos_embed.W_pos"][:, -3:] += np.eye(3)
    tensors["blocks.0.attn.W_Q"][:2, 0, -1] = 10
    tensors["blocks.0.attn.W_K"][:2, 0, -3:-1] = 10 * np.eye(2)
    tensors["blocks.0.attn.W_V"][1] = np.eye(32, 128) * np.tile([1, -1], 64)
    tensors["blocks.0.attn.W_O"] = np.eye(128, 32) @ (np.eye(32, 128) + np.eye(32, 128, 32))
    return tensors


def save(path, tensors):
    safetensors.numpy.save_file({key: at.astype(np.float32) for key, at in tensors.items()}, path)
    return path


def plain_forward(tensors, mean_attention=False, activation=None, nudge=0):
    """The model on all pairs, straight from the authors' keys and in float64."""
    weights = {
        key.split(".")[-1]: at.astype(np.float32).astype(float) for key, at in tensors.items()
    }
    modulus = weights["W_E"].shape[1] - 1
    tokens = np.stack([*np.indices((modulus, modulus)), np.full((modulus,) * 2, modulus)], axis=-1)
    embedded = weights["W_E"].T[tokens] + weights["W_pos"] + nudge
    q, k, v = (
        np.einsum("abpw,hew->abhpe", embedded, weights[f"W_{part}"], optimize=True)
        for part in "QKV"
    )
    pattern = np.exp(np.einsum("abhe,abhpe->abhp", q[..., -1, :], k) / np.sqrt(k.shape[-1]))
    pattern /= pattern.sum(axis=-1, keepdims=True)
    if mean_attention:
        pattern[:] = pattern.mean(axis=(0, 1))
    mixed = np.einsum("abhp,abhpe->abhe", pattern, v).reshape(modulus, modulus, -1)
    residual = embedded[:, :, -1] + mixed @ weights["W_O"].T
    inputs = residual @ weights["W_in"].T + weights["b_in"]
    neurons = activation(inputs) if activation else np.maximum(inputs, 0)
    skip = residual @ weights["W_U"][:, :-1]
    logits = skip + (neurons @ weights["W_out"].T + weights["b_out"]) @ weights["W_U"][:, :-1]
    parts = {"pattern": pattern, "residual": residual, "inputs": inputs, "neurons": neurons}
    return parts | {"skip": skip, "logits": logits}
