"""Models and embeddings whose weights a test chooses."""

import json

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from flax import nnx

from jaxfourier import Subject, Transformer


def save_tokenizer(folder, bare, spaced):
    """Token n is the number n, and token `bare` + n is " n". Returns the number of tokens."""
    pieces = [*map(str, range(bare)), *(f"Ġ{n}" for n in range(spaced)), "Total", "Ġof", "Ġand"]
    pieces += ["Ġ+", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    ids = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], ignore_merges=True))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": "gpt2", "vocab_size": len(ids), "bos_token_id": None}
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": None}))
    return len(ids)


def save_embedding(folder, bare, spaced=None):
    """A model folder with only the numbers' rows, which are all that `embeddings` reads."""
    spaced = bare[:0] if spaced is None else spaced
    save_tokenizer(folder, len(bare), len(spaced))
    rows = np.concatenate([bare, spaced]).astype(np.float32)
    safetensors.numpy.save_file({"wte.weight": rows}, folder / "model.safetensors")
    return folder


def _unfilled(config):
    model = nnx.eval_shape(lambda: Transformer(config, rngs=nnx.Rngs(0)))
    parameters = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return model, {".".join(map(str, path)): parameter for path, parameter in parameters}


def blank_weights(config):
    """Every gain is 1, and every other weight is 0."""
    return {
        name: np.full(parameter.shape, name.endswith(".gain"), np.float32)
        for name, parameter in _unfilled(config)[1].items()
    }


def subject_with(config, weights, tokenizer):
    model, parameters = _unfilled(config)
    for name, parameter in parameters.items():
        parameter.set_value(jnp.asarray(weights[name]))
    return Subject.from_model(model, tokenizer, name="planted")
