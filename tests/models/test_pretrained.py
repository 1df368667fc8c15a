import json
import shutil
from unittest.mock import Mock

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GPT2LMHeadModel

import jaxfourier
from jaxfourier import InputError
from jaxfourier.models.hf import repository
from jaxfourier.models.hf.pretrained import FAMILIES, Pretrained
from jaxfourier.models.hf.repository import Repository
from jaxfourier.models.weights import count_parameters
from tests.support import GPT2, save_tiny_gpt2

IDS = [[3, 1, 4, 1, 5]]
WTE = "transformer.wte.weight"


@pytest.fixture
def folder(tiny_gpt2, tmp_path):
    return shutil.copytree(tiny_gpt2, tmp_path / "model")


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


@pytest.mark.download
def test_reads_the_older_tokenizer_files(tmp_path):
    for name in ("config.json", "vocab.json", "merges.txt"):
        shutil.copy(Repository(GPT2).find(name), tmp_path)
    prompts = ["What is the sum of 15 and 93? Ünïcode"]
    old, new = Pretrained(str(tmp_path)).tokenizer, Pretrained(GPT2).tokenizer
    np.testing.assert_array_equal(old.encode(prompts, 99), new.encode(prompts, 99))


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
    ],
    ids=str,
)
def test_the_larger_sizes_have_their_published_parameter_counts(family, content, parameters):
    assert count_parameters(FAMILIES[family].config(**content).decoder()) == parameters


@pytest.mark.parametrize(
    "change",
    [
        lambda t: {key.removeprefix("transformer."): value for key, value in t.items()},
        lambda t: t | {f"transformer.h.1.attn.{n}": torch.ones(1) for n in ("bias", "masked_bias")},
        lambda t: t | {"lm_head.weight": t[WTE]},
        lambda t: {"lm_head.weight" if key == WTE else key: value for key, value in t.items()},
    ],
    ids=["no prefix", "mask buffers", "head stored", "only the head stored"],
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
        (lambda t: t | {"lm_head.weight": t[WTE] + 1}, r"lm_head\.weight differs"),
        (lambda t: t | {WTE: t[WTE].to(torch.int8)}, "stored as I8"),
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


def test_never_reads_a_pickle(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"(?s)Pickled weights.*--revision.*save_pretrained"):
        jaxfourier.load(folder)


def test_a_gated_model_says_how_to_get_in(monkeypatch):
    def gated(*_, **__):
        raise GatedRepoError("401", response=Mock())

    monkeypatch.setattr(repository, "hf_hub_download", gated)
    with pytest.raises(InputError, match=r"is gated.*hf auth login"):
        jaxfourier.load("someone/gated")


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
