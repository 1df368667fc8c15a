"""Few-shot analyses and greedy decoding, against PyTorch on whole prompts."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import tokenizers
import torch

import jaxfourier
from jaxfourier import InputError
from jaxfourier.inference import batching, decoding
from jaxfourier.inference.decoders import CachedDecoder
from jaxfourier.inference.subject import model_of
from tests.support import NUMBER_IDS, fourier_rows, save_tiny, tiny_tokenizer

ASKED = {"task": {"max_operand": 30, "suffix": "="}, "limit": 33, "shots": 2}


def with_bos(tokenizer):
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    return tokenizer


def splitting_digits():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tiny_tokenizer()
    tokenizer.model = tokenizers.models.BPE({at: n for n, at in enumerate(alphabet)}, [])
    return with_bos(tokenizer)


def whole_prompts(tokenizer, subject, task, texts):
    """Each text after the first two problems of the training split."""

    def piece(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    start = [tokenizer.token_to_id("<s>")]
    shots = jaxfourier.examples(subject, task=task, split="train", limit=ASKED["shots"])
    for shot, answer in zip(*shots, strict=True):
        start += piece(shot) + piece(str(answer)) + piece("\n")
    return [torch.tensor([start + piece(text)]) for text in texts]


def ask(model, out, **options):
    """The reply to each prompt, and whether it was cut off."""
    out.unlink(missing_ok=True)
    jaxfourier.ask(model, out, **options)
    lines = map(json.loads, out.read_text().splitlines())
    return {line["prompt"]: (line["answer"], line["truncated"]) for line in lines}


class Endpoint(BaseHTTPRequestHandler):
    """Records each prompt, and replies with 1."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.prompts.append(request["prompt"])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"choices": [{"text": "1", "finish_reason": "stop"}]}')

    def log_message(self, *_):
        pass


@pytest.fixture
def sent(tmp_path):
    """Asks a server on loopback. Returns the questions, and the texts that the server was sent."""
    with HTTPServer(("127.0.0.1", 0), Endpoint) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"

        def ask_server(**options):
            server.prompts = []
            options |= {"endpoint": url, "completions": True, "concurrency": 1}
            return list(ask("model", tmp_path / "answers.jsonl", **options)), server.prompts

        yield ask_server
        server.shutdown()


@pytest.mark.parametrize(
    ("family", "config", "position"),
    # The window reaches into the examples, but not through them.
    [("mistral", {"head_dim": 12, "sliding_window": 11}, "all"), ("gptj", {}, "answer")],
    ids=["mistral", "gptj"],
)
def test_few_shot_analyses_match_pytorch(tmp_path, monkeypatch, family, config, position):
    tokenizer = with_bos(tiny_tokenizer())
    model = save_tiny(tmp_path, family, tokenizer, **config).requires_grad_(False)
    subject = jaxfourier.load(tmp_path)
    texts, answers = jaxfourier.examples(subject, task=ASKED["task"], limit=ASKED["limit"])
    prompts = whole_prompts(tokenizer, subject, ASKED["task"], texts)
    truths = torch.from_numpy(answers)

    def number_logits():
        return torch.stack([model(prompt).logits[0, -1, NUMBER_IDS] for prompt in prompts])

    def loss():
        return pytest.approx(
            float(torch.nn.functional.cross_entropy(number_logits(), truths)), abs=1e-5
        )

    readings, read = [], decoding.read_preamble
    monkeypatch.setattr(decoding, "read_preamble", lambda *at: readings.append(at) or read(*at))
    monkeypatch.setattr(batching, "_MAX_BATCH_TOKENS", 60)  # Several batches.
    only = ["errors", "lens", "spectra", "heads"]
    found = jaxfourier.analyze(subject, only=only, **ASKED)
    [errors], [lens], [spectra], _ = (found[name]["arms"][0]["seeds"] for name in only)
    assert len(readings) == 2  # For all analyses, and for the swapped operands.
    assert found["errors"]["arms"][0]["shots"] == 2
    assert errors["loss"] == loss()
    misses = (number_logits().argmax(dim=1) - truths).abs()
    assert lens["within_10"][-1] == pytest.approx((misses <= 10).double().mean())

    head = model.lm_head.weight[NUMBER_IDS].numpy().astype(np.float64)
    blocks, written = getattr(model.base_model, "h", None) or model.base_model.layers, []
    with blocks[1].mlp.register_forward_hook(lambda _, __, out: written.append(out[0, -1])):
        number_logits()
    coefficients = fourier_rows(80) @ head[:80] @ np.array(written).T
    expected = np.linalg.norm(coefficients, axis=0).mean(axis=-1)
    np.testing.assert_allclose(spectra["magnitude"][1][1], expected, rtol=1e-4)

    projector = torch.tensor(np.array(jaxfourier.fourier.projector(head, [8]), np.float32))
    places = slice(None) if position == "all" else -1

    def project(_module, _inputs, out):
        out[:, places] = out[:, places] @ projector

    for block in blocks:
        block.mlp.register_forward_hook(project)
    filters = {"bands": ["10"], "sites": ["mlp"], "position": position, "controls": 1}
    _, row = jaxfourier.ablate(subject, **filters, **ASKED)["rows"]
    assert row["loss"] == loss()


@pytest.mark.parametrize(("family", "offset"), [("llama", 0), ("gemma", 1)])
def test_the_folded_head_of_an_rms_norm_is_not_centred(tmp_path, family, offset):
    model = save_tiny(tmp_path, family, head_dim=8).requires_grad_(False)
    expected = model.lm_head.weight[NUMBER_IDS] * (offset + model.model.norm.weight)
    folded = model_of(jaxfourier.load(tmp_path)).unembedding("folded")
    np.testing.assert_allclose(folded, expected, atol=1e-6)


def test_examples_come_from_the_training_split_and_are_never_asked(sent):
    task = {"max_operand": 8}
    train, _ = sent(task=task, split="train", limit=3)
    assert all(text.endswith(" Answer: ") for text in train)
    shots = "".join(f"{text}{sum(map(int, re.findall('[0-9]+', text)))}\n" for text in train)
    for split in ("train", "test"):
        questions, texts = sent(task=task, split=split, shots=3)
        assert texts == [shots + question for question in questions] != []
        assert not set(train) & set(questions)
    [question], _ = sent(task="smoke", shots=1, limit=1)
    assert question.endswith(". Answer: ")


@pytest.mark.parametrize(
    ("shots", "message"), [(-1, "shots must be"), (5, "Use fewer shots"), (200, "training split")]
)
def test_refuses_shots_that_cannot_work(tiny_gpt2, shots, message):
    with pytest.raises(InputError, match=message):
        jaxfourier.analyze(tiny_gpt2, only=["errors"], task={"max_operand": 12}, shots=shots)


def test_suppressed_tokens_and_an_exported_runs_answer_length(tmp_path):
    tokenizer = tiny_tokenizer()
    model = save_tiny(tmp_path, "gpt2", tokenizer)
    asked = {"task": {"templates": ["{a}+{b}"], "suffix": "=", "max_operand": 9}, "limit": 4}
    texts, _ = jaxfourier.examples(jaxfourier.load(tmp_path), **asked)
    prompts = torch.tensor([tokenizer.encode(text).ids for text in texts])
    likeliest = model(prompts).logits[:, -1].argmax(dim=-1).tolist()
    allowed = set(NUMBER_IDS) - set(likeliest)
    suppressed = sorted(set(range(tokenizer.get_vocab_size())) - allowed)
    model.generation_config.update(suppress_tokens=suppressed, max_new_tokens=2)
    model.generation_config.save_pretrained(tmp_path)
    expected = tokenizer.decode_batch(model.generate(prompts)[:, -2:].tolist())

    def replies(max_tokens):
        found = ask(tmp_path, tmp_path / "answers.jsonl", max_tokens=max_tokens, **asked)
        return [found[text] for text in texts]

    assert replies(2) == [(text, True) for text in expected]
    config = json.loads((tmp_path / "config.json").read_text()) | {"trained_by_jaxfourier": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert replies(100) == [(text, False) for text in expected]  # 100 is beyond the context.
    assert all(truncated for _, truncated in replies(1))


def test_greedy_decoding_matches_pytorch_where_digits_are_split(tmp_path, monkeypatch):
    tokenizer = splitting_digits()
    model = save_tiny(tmp_path, "gpt_neox", tokenizer, max_position_embeddings=128)
    end, newline = tokenizer.token_to_id("<s>"), tokenizer.token_to_id("Ċ")
    with torch.no_grad():  # Makes both ways of stopping common.
        model.gpt_neox.embed_in.weight *= 20  # The next token then follows from the last.
        model.get_output_embeddings().weight[[end, newline]] *= 2
    model.save_pretrained(tmp_path)
    task = {"max_operand": 30, "templates": ["{a}+{b}", "Sum {b},{a}"], "suffix": "="}
    subject, out = jaxfourier.load(tmp_path), tmp_path / "answers.jsonl"
    found = ask(subject, out, max_tokens=6, **ASKED | {"task": task})
    assert len(found) == ASKED["limit"]

    expected, endings = {}, set()
    for question, prompt in zip(found, whole_prompts(tokenizer, subject, task, found), strict=True):
        written = []
        while len(written) < 6:
            with torch.no_grad():
                ids = torch.cat([prompt[0], torch.tensor(written, dtype=int)])
                written.append(int(model(ids[None]).logits[0, -1].argmax()))
            text = tokenizer.decode(written)
            if has_ended := written[-1] == end or "\n" in text:
                break
        expected[question] = text.split("\n")[0].strip(), not has_ended
        endings.add(written[-1] if has_ended else None)
    assert found == expected
    assert endings == {end, newline, None}

    # Without examples, a line break before any text does not end the answer.
    script = iter([newline, tokenizer.token_to_id("7"), newline])
    monkeypatch.setattr(CachedDecoder, "next_tokens", lambda *_: [next(script)] * 2)
    assert list(ask(subject, out, task=task, limit=1, max_tokens=6).values()) == [("7", False)]

    with pytest.raises(InputError, match="Lower --shots or --max-tokens"):
        ask(subject, out, max_tokens=120, **ASKED | {"task": task})
