"""Tiny Hugging Face models built offline, and small studies on them."""

import copy

import numpy as np
import tokenizers
import tomli_w
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from jaxfourier.study import parse_study
from jaxfourier.training.arms import prepare_arms
from jaxfourier.training.outlines import outline_arms

GPT2 = "openai-community/gpt2"
NUMBERS = 81


def tiny_tokenizer():
    """Ids are shuffled, so that no test can pass by taking a number for its id."""
    words = "Total Add Calculate What Put Ġof Ġand Ġtogether Ġ+ Ġis Ġthe Ġsum"
    pieces = [*map(str, range(NUMBERS)), *(f"Ġ{n}" for n in range(41)), *words.split()]
    pieces = sorted({*pieces, *tokenizers.pre_tokenizers.ByteLevel.alphabet()})
    ids = np.random.default_rng(0).permutation(len(pieces)).tolist()
    model = tokenizers.models.BPE(dict(zip(pieces, ids, strict=True)), [], ignore_merges=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


NUMBER_IDS = list(map(tiny_tokenizer().token_to_id, map(str, range(NUMBERS))))


def fourier_rows(size, basis="default"):
    """The cosines and sines as (2, components, points), from NumPy's FFT."""
    waves = np.fft.rfft(np.eye(size), axis=0) * np.sqrt(2 / size)
    waves[0] /= np.sqrt(2)
    if basis == "paper":
        waves = np.column_stack([waves, waves[:, 0]])
    else:
        waves[-1] /= np.sqrt(2)
    return np.stack([waves.real, -waves.imag])


def save_tiny_gpt2(folder, **config):
    """Biases and gains are random too, so that a swapped or skipped one shows."""
    tokenizer = tiny_tokenizer()
    shape = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 24}
    off = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}
    specials = {"bos_token_id": None, "eos_token_id": None}
    settings = GPT2Config(vocab_size=tokenizer.get_vocab_size(), **shape | off | specials | config)
    settings._attn_implementation = "eager"
    torch.manual_seed(0)
    model = GPT2LMHeadModel(settings).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1.0 if "ln_" in name and name.endswith("weight") else 0.0, 0.2)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


def study_table(base, **changes):
    """Keyword arguments update the tables of the same name, and replace other keys."""
    table = {
        "seeds": [0],
        "task": {"max_operand": 12},
        "model": {"base": str(base), "weights": "pretrained"},
        "train": {"epochs": 2, "batch_size": 16, "lr": 1e-2, "head": "numbers"},
    }
    for key, value in copy.deepcopy(changes).items():
        table[key] = table.get(key, {}) | value if isinstance(value, dict) else value
    return table


def write_study(path, base, **changes):
    path.write_text(tomli_w.dumps(study_table(base, **changes)))
    return path


def prepare(base, **changes):
    [arm] = prepare_arms(outline_arms(parse_study(study_table(base, **changes)).arms))
    return arm


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def dot_products(jaxpr):
    """Every matrix product in a jaxpr and in those nested in it."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield equation
        for value in equation.params.values():
            for branch in value if isinstance(value, tuple) else [value]:
                inner = getattr(branch, "jaxpr", branch)
                if hasattr(inner, "eqns"):
                    yield from dot_products(inner)
