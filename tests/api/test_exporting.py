import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import jaxfourier
from jaxfourier import InputError, StorageError, storage
from jaxfourier.cli.commands import app
from jaxfourier.runs import exporting
from tests.support import snapshot


@pytest.mark.parametrize(
    ("fixture", "prompt"), [("format-1", "Total of 1 and 2."), ("format-1-modular", "1 2 =")]
)
def test_transformers_gives_a_released_runs_logits(tmp_path, request, fixture, prompt):
    folder = request.config.rootpath / "tests" / "runs" / fixture
    run = min(folder.glob("*/seed-*"))
    result = CliRunner().invoke(app, ["export", str(run), "--out", str(tmp_path), "--json"])
    assert json.loads(result.stdout)["files"] == sorted(at.name for at in tmp_path.iterdir())
    assert json.loads((tmp_path / "config.json").read_text())["trained_by_jaxfourier"]
    subject = jaxfourier.load(run)
    encoded = AutoTokenizer.from_pretrained(tmp_path)(prompt, return_tensors="pt")
    assert encoded.input_ids.tolist() == [subject.encode(prompt)]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tmp_path)(**encoded).logits
    expected = subject.logits(encoded.input_ids)
    np.testing.assert_allclose(logits[:, -1], expected[:, -1], atol=1e-5, rtol=0)


def test_writes_16_bit_shards(tiny_gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "SHARD_BYTES", 8_000)
    written = jaxfourier.export(tiny_gpt2, tmp_path, dtype="bfloat16")["files"]
    assert sum(name.endswith(".safetensors") for name in written) > 2
    exported, source = map(AutoModelForCausalLM.from_pretrained, (tmp_path, tiny_gpt2))
    torch.testing.assert_close(
        exported.state_dict(), source.bfloat16().state_dict(), atol=0, rtol=0
    )


def test_overwrites_nothing_and_leaves_no_half_folder(tiny_gpt2, tmp_path, monkeypatch):
    before = snapshot(tiny_gpt2)
    for taken in (tiny_gpt2, tiny_gpt2 / "config.json"):
        with pytest.raises(InputError, match="not empty"):
            jaxfourier.export(tiny_gpt2, taken)
    assert snapshot(tiny_gpt2) == before

    def fills_up(path, content, write=storage.write_file):
        if path.name == "config.json":
            raise StorageError("No space left")
        write(path, content)

    monkeypatch.setattr(storage, "write_file", fills_up)
    with pytest.raises(StorageError):
        jaxfourier.export(tiny_gpt2, tmp_path)
    assert not list(tmp_path.iterdir())


def test_transformers_generates_the_answer_of_a_run_with_the_numbers_head(smoke, tmp_path):
    jaxfourier.export(smoke, tmp_path)
    subject, tokenizer = jaxfourier.load(smoke), AutoTokenizer.from_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    with torch.no_grad():  # A token that training never saw may outrank every number.
        model.lm_head.bias = torch.nn.Parameter(torch.zeros(model.config.vocab_size))
        model.lm_head.bias[tokenizer.encode("\n")] = 100
    prompt = "Calculate 12 + 3."
    encoded = tokenizer(prompt, return_tensors="pt")
    reply = tokenizer.decode(model.generate(**encoded)[0, encoded.input_ids.shape[1] :])
    assert reply == str(subject.number_logits([prompt]).argmax())
