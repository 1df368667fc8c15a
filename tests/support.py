"""Tiny Hugging Face models built offline, small studies on them, and readers of their runs."""

import copy
import json
import shutil
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import huggingface_hub
import numpy as np
import orbax.checkpoint as ocp
import tokenizers
import tomli_w
import torch
import transformers
from typer.testing import CliRunner

import jaxfourier
from jaxfourier.cli.commands import app
from jaxfourier.config.study import parse_study
from jaxfourier.models.context import BlockContext, Hooks, Site
from jaxfourier.models.hf import repository
from jaxfourier.models.weights import bind
from jaxfourier.training.setup.arm_spec import arm_specs
from jaxfourier.training.step.batches import training_batches

GPT2 = "openai-community/gpt2"
NUMBERS = 81
SPLITS = ("train", "validation", "test")
SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant_with_warmup"}
_GPT_SHAPE = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 24}
_ROPE_SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 24,
    "max_position_embeddings": 64,
}
TINY_SHAPES = {
    "gpt2": _GPT_SHAPE | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gptj": _GPT_SHAPE | {"rotary_dim": 4, "n_positions": 64},
    "phi": _ROPE_SHAPE,
    "gpt_neox": _ROPE_SHAPE,
    **{
        family: _ROPE_SHAPE | {"num_key_value_heads": 2, "pad_token_id": None}
        for family in ("llama", "mistral", "qwen2", "qwen3", "olmo2", "phi3", "gemma")
    },
}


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


def digit_tokenizer():
    """The tiny tokenizer, with a token for each digit of a number."""
    tokenizer, parts = tiny_tokenizer(), tokenizers.pre_tokenizers
    tokenizer.pre_tokenizer = parts.Sequence([parts.Digits(True), tokenizer.pre_tokenizer])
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


def save_tiny(folder, family, tokenizer=None, **config):
    """Biases and gains are random too, so that a swapped or skipped one shows."""
    tokenizer = tokenizer or tiny_tokenizer()
    common = {"use_cache": False, "bos_token_id": None, "eos_token_id": None}
    settings = transformers.AutoConfig.for_model(
        family, vocab_size=tokenizer.get_vocab_size(), **TINY_SHAPES[family] | common | config
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_gain = weight.ndim == 1 and name.endswith("weight")
            weight.normal_(float(is_gain and family != "gemma"), 0.2)  # Gemma adds the 1 itself.
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return model.eval()


def save_tiny_gpt2(folder, **config):
    return save_tiny(folder, "gpt2", **config)


def study_table(base, **changes):
    """Keyword arguments update the tables of the same name, and replace other keys."""
    table = {
        "format": 1,  # So a task has only a <= b by default. The preset smoke has both orders.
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


def task_data(task, split="train", **model):
    """One split of a task, for the built-in model unless `model` names another base."""
    defaults = {"templates": None, "max_operand": None}  # In place of the preset's own.
    overrides = {"task": defaults | task, "model": {"context": 64} | model, "arms": {"main": {}}}
    return jaxfourier.dataset("smoke", split, overrides=overrides)


def task_splits(task, **model):
    return [task_data(task, split, **model) for split in SPLITS]


def invoke(*arguments):
    """Run the command line in this process."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def prepare(base, **changes):
    [arm] = arm_specs(parse_study(study_table(base, **changes)).arms)
    return arm


def batches_on_host(arm, order, microbatches=1):
    """Training batches from NumPy, where a sweep packs them on the device."""
    shape = arm.loader.batch_shape(microbatches, arm.step_config.dropout > 0)
    return training_batches(shape, arm.loader.sequences, order, np.arange(microbatches))


def train_in_pytorch(model, arm):
    """The plain way: the whole embedding, and each prompt alone through every layer."""
    settings, examples = arm.settings.train, arm.loader.dataset.train
    model.get_input_embeddings().requires_grad_(not arm.settings.embedding.frozen)
    optimizer = torch.optim.AdamW(
        model.parameters(), settings.lr, tuple(settings.betas), settings.eps, settings.weight_decay
    )
    schedule = transformers.get_scheduler(
        SCHEDULES[settings.schedule], optimizer, settings.warmup_steps, arm.total_steps
    )
    number_ids = torch.from_numpy(arm.base.tokenizer.number_ids).long()
    losses = []
    for chosen in arm.loader.order(0, 0, arm.total_steps):
        chosen = chosen[chosen >= 0]
        prompts = [torch.from_numpy(row[row >= 0]).long() for row in examples.prompts[chosen]]
        logits = torch.stack([model(prompt[None]).logits[0, -1] for prompt in prompts])
        answers = torch.from_numpy(examples.answers[chosen]).long()
        if settings.head == "numbers":
            loss = torch.nn.functional.cross_entropy(logits[:, number_ids], answers)
        else:
            loss = torch.nn.functional.cross_entropy(logits, number_ids[answers])
        loss.backward()
        if settings.clip_norm:
            # By hand: PyTorch's own clipping adds 1e-6 to the norm.
            gradients = [each.grad for each in model.parameters() if each.grad is not None]
            norm = torch.nn.utils.get_total_norm(gradients)
            assert norm > settings.clip_norm
            for gradient in gradients:
                gradient *= settings.clip_norm / norm
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def plain_transformer(config, weights, rows, answers_only, capture=(), functions=None):
    """Block after block in one trace: the last stream, its logits, and what was captured."""
    decoder, captured = bind(config, weights), {}
    stream = decoder.embed(BlockContext(rows, hooks=Hooks((), functions or {})))
    for layer, block in enumerate(decoder.blocks):
        hooks, is_last = Hooks(capture), layer == config.layers - 1
        stream = block(stream, BlockContext(rows, layer, answers_only and is_last, hooks=hooks))
        captured |= {Site(name, layer): value for name, value in hooks.captured.items()}
    return stream, decoder.logits(stream), captured


def hub_settings(port, folder):
    """What HF_ENDPOINT and HF_HOME set in huggingface_hub.constants on import."""
    url = f"http://127.0.0.1:{port}"
    return {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(folder / "cache"),
        "HF_HUB_OFFLINE": False,
    }


@contextmanager
def serving_as_hub(handler, folder, monkeypatch):
    """A server on loopback, which the Hugging Face client then takes for the hub."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as hub:
        for name, value in hub_settings(hub.server_port, folder).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        repository._require_answer.cache_clear()
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def read_log(run, name="metrics"):
    """The lines of a log in a run's ARM/seed-N folder."""
    return list(map(json.loads, (run / f"{name}.jsonl").read_text("utf-8").splitlines()))


def saved_steps(run):
    names = {path.name for path in (run / "checkpoints").glob("*")}
    return sorted(int(at) for at in names if at.isdecimal() and f"{at}.incomplete" not in names)


def read_checkpoint(run, step):
    """Its weights, optimizer and position, read by Orbax alone."""
    options = ocp.CheckpointManagerOptions(read_only=True)
    with ocp.CheckpointManager(run / "checkpoints", options=options) as manager:
        return dict(manager.restore(step).items())


def rewind(run, step):
    """Leave a finished run as if it had been killed after its checkpoint of this step."""
    (run / "outcome.json").unlink()
    for later in saved_steps(run):
        if later > step:
            shutil.rmtree(run / f"checkpoints/{later}")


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
