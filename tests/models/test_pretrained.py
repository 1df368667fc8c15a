import json
import shutil
import sys
from http.server import BaseHTTPRequestHandler

import huggingface_hub.constants
import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GPT2LMHeadModel

import jaxfourier
from jaxfourier import InputError
from jaxfourier.models.hf import repository
from jaxfourier.models.hf.families.table import transformer_config
from jaxfourier.models.hf.repository import Repository
from jaxfourier.models.hf.resolving import resolved_content
from jaxfourier.models.weights import count_parameters
from tests.support import GPT2, save_tiny_gpt2, serving_as_hub

IDS = [[3, 1, 4, 1, 5]]
WTE = "transformer.wte.weight"


@pytest.fixture
def folder(tiny_gpt2, tmp_path):
    return shutil.copytree(tiny_gpt2, tmp_path / "model")


class Hub(BaseHTTPRequestHandler):
    """Serves the `files` of someone/model at main, and hangs up wherever `faults` says so."""

    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        fault = hub.faults.pop(0) if hub.faults else None
        if fault == "hang up":
            return
        content = hub.files.get(self.path.removeprefix("/someone/model/resolve/main/"))
        status, headers = hub.refusal
        if content is not None:
            status, headers = 200, {"ETag": f'"{len(content)}"', "X-Repo-Commit": "0" * 40}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content or "")}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if content and self.command == "GET":
            self.wfile.write(content[:1] if fault == "cut" else content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_as_hub(Hub, tmp_path, monkeypatch) as hub:
        hub.files = {"config.json": b"{}", "shard": b"weights"}
        hub.requests, hub.faults, hub.refusal = [], [], (404, {})
        yield hub


def rewrite(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    copies = {key: value.clone() for key, value in tensors.items()}
    save_file(copies, folder / "model.safetensors")


@pytest.mark.download
def test_real_gpt2_matches_pytorch():
    prompts = ["Put together 15 and 93. Answer: ", "Calculate 2 + 3.", "Put together 15 and 7."]
    model, tokenizer = GPT2LMHeadModel.from_pretrained(GPT2), AutoTokenizer.from_pretrained(GPT2)
    subject = jaxfourier.load(GPT2)
    ids = [tokenizer.encode(prompt) for prompt in prompts]
    assert [subject.encode(prompt) for prompt in prompts] == ids
    with torch.no_grad():
        expected = [model(torch.tensor([each])).logits.numpy() for each in ids]
    np.testing.assert_allclose(subject.logits(ids[:1]), expected[0], atol=1e-3, rtol=0)
    numbers = tokenizer.convert_tokens_to_ids([str(n) for n in range(521)])
    last = [logits[0, -1, numbers] for logits in expected]
    np.testing.assert_allclose(subject.number_logits(prompts), last, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "content", "parameters"),
    [
        ("gpt2", {"n_embd": 1024, "n_layer": 24, "n_head": 16}, 354_823_168),
        ("gpt2", {"n_embd": 1280, "n_layer": 36, "n_head": 20}, 774_030_080),
        ("gpt2", {"n_embd": 1600, "n_layer": 48, "n_head": 25}, 1_557_611_200),
        ("gptj", {}, 6_050_882_784),
        (
            "phi",
            {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 32},
            2_779_683_840,
        ),
        ("llama", {}, 6_738_415_616),
        ("mistral", {}, 7_241_732_096),
        ("phi3", {}, 3_821_079_552),
        ("gemma", {}, 8_537_680_896),
    ],
    ids=str,
)
def test_the_larger_sizes_have_their_published_parameter_counts(family, content, parameters):
    config = transformer_config("", resolved_content("", {"model_type": family} | content))
    assert count_parameters(config) == parameters


@pytest.mark.parametrize(
    "change",
    [
        lambda t: {key.removeprefix("transformer."): value for key, value in t.items()},
        lambda t: t | {f"transformer.h.1.attn.{n}": torch.ones(1) for n in ("bias", "masked_bias")},
        lambda t: t | {"lm_head.weight": t[WTE]},
        lambda t: {"lm_head.weight" if key == WTE else key: value for key, value in t.items()},
        lambda t: {f"module._orig_mod.{key}": value for key, value in t.items()},
    ],
    ids=["no prefix", "mask buffers", "head stored", "only the head stored", "wrapped"],
)
def test_every_spelling_of_the_keys_gives_the_same_model(folder, tiny_gpt2, change):
    rewrite(folder, change)
    expected = jaxfourier.load(tiny_gpt2).logits(IDS)
    np.testing.assert_array_equal(jaxfourier.load(folder).logits(IDS), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_reads_16_bit_shards_and_names_a_missing_one(tmp_path, dtype):
    model = save_tiny_gpt2(tmp_path / "whole").to(dtype)
    model.save_pretrained(tmp_path / "shards", max_shard_size="8KB")
    with torch.no_grad():
        expected = model.float()(torch.tensor(IDS)).logits
    logits = jaxfourier.load(tmp_path / "shards").logits(IDS)
    np.testing.assert_allclose(logits, expected, atol=1e-5, rtol=0)

    shard = sorted((tmp_path / "shards").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(InputError, match=shard.name):
        jaxfourier.load(tmp_path / "shards")


def test_a_cached_sharded_model_loads_offline(tmp_path, monkeypatch):
    cached, commit = tmp_path / "models--someone--sharded", "0" * 40
    model = save_tiny_gpt2(tmp_path / "whole")
    model.save_pretrained(cached / "snapshots" / commit, max_shard_size="8KB")
    for name, text in (("refs/main", commit), (f".no_exist/{commit}/model.safetensors", "")):
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    expected = jaxfourier.load(tmp_path / "whole").logits(IDS)
    np.testing.assert_array_equal(jaxfourier.load("someone/sharded").logits(IDS), expected)


def test_reports_all_key_problems_at_once(folder):
    def change(tensors):
        del tensors["transformer.h.0.attn.c_attn.bias"]
        extra = {"extra.attn.bias": torch.ones(1), "wte.weight": tensors[WTE]}
        return tensors | extra | {"transformer.ln_f.bias": torch.ones(3)}

    rewrite(folder, change)
    with pytest.raises(InputError) as error:
        jaxfourier.load(folder)
    for problem in (
        "missing key h.0.attn.c_attn.bias",
        "unknown key extra.attn.bias",
        "unknown key wte.weight",
        "ln_f.bias has shape (3,), not (16,)",
    ):
        assert problem in str(error.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: t | {"lm_head.weight": t[WTE] + 1},
            r"lm_head\.weight differs.*tie_word_embeddings",
        ),
        (lambda t: t | {WTE: t[WTE].to(torch.int8)}, "stored as I8"),
        (lambda t: t | {"transformer.h.0.mlp.c_fc.qweight": t[WTE]}, "is quantised"),
        (lambda t: t | {"h.0.attn.c_attn.lora_A.default.weight": t[WTE]}, "merge_and_unload"),
        (lambda t: t | {f"module.{WTE}": t[WTE]}, "one weight twice"),
        (lambda t: t | {WTE: t[WTE] / 0}, "NaN or infinity"),
    ],
)
def test_refuses_unusable_values(folder, change, message):
    rewrite(folder, change)
    with pytest.raises(InputError, match=message):
        jaxfourier.load(folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("activation_function", "mish"),
        ("add_cross_attention", True),
        ("n_layer", 10**9),
        ("n_head", 3),
        ("n_embd", "wide"),
        ("model_type", "mamba"),
    ],
)
def test_refuses_a_config_flag_by_name(folder, key, value):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {key: value}))
    with pytest.raises(InputError, match=key):
        jaxfourier.load(folder)


@pytest.mark.parametrize("kept", [0, 5, 500, -1])
def test_refuses_a_truncated_file(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"model\.safetensors is truncated"):
        jaxfourier.load(folder)


@pytest.mark.parametrize(
    ("name", "wrapped"),
    [
        ("pytorch_model.bin", lambda weights: weights),
        ("ckpt.pt", lambda weights: {"model": weights, "optimizer": {"state": {}}, "step": 3}),
        ("last.pth", lambda weights: {key: it.bfloat16() for key, it in weights.items()}),
    ],
)
def test_reads_pytorchs_own_files(folder, monkeypatch, name, wrapped):
    dtype = "bfloat16" if name == "last.pth" else "float32"

    def read():
        return jax.device_get(dict(jaxfourier.load(folder, dtype=dtype).weights))

    expected = read()
    weights = load_file(folder / "model.safetensors")
    torch.save(wrapped(weights), folder / name, _use_new_zipfile_serialization=name != "ckpt.pt")
    torch.save({}, folder / "optimizer.pt")
    (folder / "model.safetensors").unlink()
    np.testing.assert_equal(read(), expected)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=r"needs PyTorch.*\[torch\]"):
        jaxfourier.load(folder / name)


def test_never_unpickles_more_than_tensors(folder):
    class Payload:
        def __reduce__(self):
            return shutil.copy, (str(folder / "config.json"), str(folder / "ran"))

    (folder / "model.safetensors").unlink()
    torch.save({"model": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"more than tensors \(shutil\.copy\)"):
        jaxfourier.load(folder)
    assert not (folder / "ran").exists()


def test_an_adapter_is_refused_with_the_way_to_merge_it(folder):
    (folder / "adapter_config.json").write_text("{}")
    for _ in ("beside whole weights", "alone"):
        with pytest.raises(InputError, match=r"(?s)an adapter.*merge_and_unload"):
            jaxfourier.load(folder)
        (folder / "config.json").unlink(missing_ok=True)


def test_a_gated_model_says_how_to_get_in(hub):
    hub.refusal = 401, {"X-Error-Code": "GatedRepo"}
    with pytest.raises(InputError, match=r"is gated.*hf auth login"):
        jaxfourier.load("someone/gated")


@pytest.mark.parametrize(
    "refusal", [(404, {"X-Error-Code": "RevisionNotFound"}), (404, {}), (403, {})], ids=str
)
def test_a_missing_revision_is_named(hub, refusal):
    hub.refusal = refusal
    with pytest.raises(InputError, match=r"^someone/model has no revision 'step1'"):
        jaxfourier.load("someone/model", revision="step1")


def test_a_mirror_that_gives_no_reason_has_the_missing_part_found(hub):
    with pytest.raises(InputError, match="unavailable model 'someone/other'"):
        Repository("someone/other", "step1").config()
    assert Repository("someone/model").find("tokenizer.json") is None
    hub.refusal = 403, {}
    assert Repository("someone/model").find("tokenizer_config.json", optional=True) is None
    with pytest.raises(InputError, match=r"403 for tokenizer\.json of someone/model"):
        Repository("someone/model").find("tokenizer.json")


def test_without_a_network_the_cache_serves_and_the_rest_fails_after_two_tries(hub):
    assert Repository("someone/model").config() == {}
    repository._require_answer.cache_clear()  # As in a new process.
    hub.faults = ["hang up"] * 99
    assert Repository("someone/model").config() == {}
    hub.requests.clear()
    with pytest.raises(InputError, match=r"revision 'step1' is not cached.*Check the network"):
        Repository("someone/model", "step1").config()
    assert len(hub.requests) == 2


def test_a_download_that_has_begun_outlasts_a_hiccup(hub):
    Repository("someone/model").config()
    hub.faults = ["hang up", "hang up", None, "cut"]
    assert Repository("someone/model").find("shard").read_bytes() == b"weights"
    assert not hub.faults


def test_an_unsupported_family_says_what_works(folder):
    (folder / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InputError, match=r"'bert'. Supported: gpt2 .*llama.*jaxfourier embeddings"):
        jaxfourier.load(folder)


def test_refuses_a_dtype_that_the_weights_overflow(folder):
    rewrite(folder, lambda tensors: tensors | {WTE: tensors[WTE] * 1e6})
    with pytest.raises(InputError, match="beyond the range of float16"):
        jaxfourier.load(folder, dtype="float16")


def test_logits_need_no_tokenizer(folder):
    (folder / "tokenizer.json").unlink()
    subject = jaxfourier.load(folder)
    assert subject.logits(IDS).shape[:2] == (1, 5)
    with pytest.raises(InputError, match=r"no tokenizer\.json"):
        subject.number_logits(["Total of 1 and 2."])
