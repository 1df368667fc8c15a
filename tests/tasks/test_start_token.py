"""A template that starts with the text of the token that its tokenizer puts first anyway."""

import json

import numpy as np
import pytest
from tokenizers import processors

import jaxfourier
from jaxfourier.config.settings import TaskSettings
from jaxfourier.tasks.encodings.table import encoding_for
from jaxfourier.tasks.tokenizer import Tokenizer
from tests.support import save_tiny, tiny_tokenizer, write_study


def with_start_token():
    backend = tiny_tokenizer()
    backend.add_special_tokens(["<s>"])
    start = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    return backend


@pytest.mark.parametrize("number_tokens", [None, 1])
@pytest.mark.parametrize("preamble", [0, 5])
def test_it_gives_the_same_prompt_as_without(number_tokens, preamble):
    plain = Tokenizer("tiny", with_start_token())
    tokenizer = encoding_for(TaskSettings(number_tokens=number_tokens), plain)
    written, bare = tokenizer.encode(["<s>1 + 2", "1 + 2"], 32, preamble)
    np.testing.assert_array_equal(written, bare)
    assert np.isin(bare, plain.start_ids).sum() == (preamble == 0)


def test_an_arm_that_was_begun_with_two_keeps_them(tmp_path, monkeypatch, caplog):
    save_tiny(tmp_path / "base", "gpt2", with_start_token())
    changes = {"task": {"templates": ["<s>{a} + {b}"]}, "train": {"schedule": "constant"}}
    study, out = write_study(tmp_path / "s.toml", tmp_path / "base", **changes), tmp_path / "out"
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(Tokenizer, "start_ids", [])
        jaxfourier.sweep(study, out, report=False)
    manifest = json.loads((out / "manifest.json").read_text())
    del manifest["arms"]["main"]["doubles_start"]
    (out / "manifest.json").write_text(json.dumps(manifest))

    [run] = jaxfourier.sweep(study, out, overrides={"train.epochs": 3}, report=False)["runs"]
    assert run["step"] == 15 and "with two start tokens" in caplog.text
    subject = jaxfourier.load(out)
    first, second, *_ = subject.encode(jaxfourier.examples(subject)[0][0])
    assert first == second
