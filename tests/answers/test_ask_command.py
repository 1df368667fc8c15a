import _thread
import hashlib
import json
import logging
import re
import shutil
import signal
import socket
import sys
import threading
import time

import numpy as np
import pytest
import safetensors.numpy

import jaxfourier
from jaxfourier.answers import dispatch
from jaxfourier.answers.journal import open_journal
from jaxfourier.api import asking
from jaxfourier.inference.generation import Generation
from tests.answers.stand_in_endpoint import completion, refusal, text_completion
from tests.support import invoke

KEY = "sk-made-up-for-this-test"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "answers.jsonl"


@pytest.fixture
def ask(server, out, tmp_path):
    (study := tmp_path / "small.toml").write_text("[task]\nmax_operand = 30\n")

    def run(*options, model="adder"):
        usual = ["--out", out, "--endpoint", server.url, "--task", study, "--limit", 8, "--json"]
        return invoke("ask", model, *usual, *options)

    return run


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def drop_key(path, key):
    kept = records(path)
    for record in kept:
        del record[key]
    path.write_text("".join(json.dumps(record) + "\n" for record in kept))


def pairs(path):
    return sorted((record["a"], record["b"]) for record in records(path))


def test_answers_are_saved_and_analysed(ask, server, out):
    replies = {1: completion("1000"), 2: completion(None), 3: completion("1", "length")}
    server.respond = lambda request: replies.get(request.number)
    document = json.loads(ask("--shots", 2, "--max-tokens", 9).stdout)
    assert [document[key] for key in ("total", "wrong", "unparsed", "truncated")] == [8, 1, 2, 1]
    body, first = server.requests[0].body, records(out)[0]
    assert (body["model"], body["temperature"], body["max_tokens"]) == ("adder", 0, 9)
    assert [turn["role"] for turn in body["messages"]] == ["user", "assistant"] * 2 + ["user"]
    assert first["prompt"] == body["messages"][-1]["content"]
    assert first["answer"] == str(first["a"] + first["b"])


@pytest.mark.parametrize("by_url", [False, True])
def test_a_base_model_is_asked_in_plain_text(ask, server, out, by_url):
    options = ["--endpoint", f"{server.url}/completions/"] if by_url else ["--completions"]
    assert json.loads(ask("--shots", 2, *options).stdout)["accuracy"] == 1
    request, first = server.requests[0], records(out)[0]
    assert (request.path, request.body["stop"]) == ("/v1/completions", ["\n"])
    *shots, question = request.body["prompt"].split("\n")
    assert (len(shots), question) == (2, first["prompt"])
    for shot in shots:
        a, b, _ = map(int, re.findall(r"\d+", shot))
        assert shot.endswith(f" Answer: {a + b}")
    assert (first["route"], first["endpoint"]) == ("completions", server.url)
    assert "route completions, not chat" in ask("--shots", 2, "--max-tokens", 16).stderr


def test_a_base_models_reply_is_its_first_line(ask, server, out):
    texts = ["\n\n 12\nAdd 3 and 4. Answer: 7", "12"]
    server.respond = lambda request: text_completion(texts[request.number], "length")
    assert ask("--completions", "--limit", 2).exit_code == 0
    assert "stop" not in server.requests[0].body
    replies = [(record["answer"], record["truncated"]) for record in records(out)]
    assert replies == [("12", False), ("12", True)]


@pytest.mark.parametrize(
    ("status", "said", "options", "way_out"),
    [
        (400, "You must provide a chat template", [], "add --completions"),
        (404, "This is not a chat model", [], "add --completions"),
        (422, "Template error: template not found", [], "add --completions"),
        (404, "This is a chat model", ["--completions"], "Leave out --completions"),
    ],
)
def test_the_wrong_route_costs_one_request(ask, server, status, said, options, way_out):
    server.respond = lambda request: refusal(status, said)
    result = ask(*options)
    assert (result.exit_code, len(server.requests)) == (2, 1)
    assert way_out in result.stderr


def test_a_file_without_a_route_resumes_as_a_chat(ask, out):
    ask()
    drop_key(out, "route")
    assert "route chat, not completions" in ask("--completions", "--max-tokens", 256).stderr
    assert json.loads(ask("--limit", 10).stdout)["total"] == 10


def test_requests_overlap_up_to_the_concurrency(ask, server):
    together, under_way, seen = threading.Barrier(3, timeout=30), set(), []

    def respond(request):
        under_way.add(request.number)
        seen.append(len(under_way))
        if request.number:
            together.wait()
        under_way.remove(request.number)

    server.respond = respond
    assert ask("--limit", 7, "--concurrency", 3).exit_code == 0
    assert max(seen) == 3


def test_busy_servers_are_retried_after_the_wait_that_they_name(ask, server, out, caplog):
    caplog.set_level(logging.INFO, "jaxfourier")
    busy = {0: refusal(429, retry_after="0.1"), 1: refusal(500), 4: refusal(503)}
    server.respond = lambda request: busy.get(request.number)
    assert json.loads(ask().stdout)["accuracy"] == 1
    assert (len(server.requests), len(records(out))) == (11, 8)
    assert "Retrying in 0.1 s" in caplog.text


@pytest.mark.parametrize("failure", [refusal(500), refusal(429), (200, b"<html>"), (200, {})])
def test_a_failed_run_resumes_without_asking_twice(ask, server, out, failure):
    server.respond = lambda request: failure if request.number >= 3 else None
    result = ask("--limit", 20, "--concurrency", 1)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "17 of 20 questions" in result.stderr
    assert len({request.pair for request in server.requests}) <= 3 + 5
    saved, server.respond, server.requests = pairs(out), lambda request: None, []
    assert ask("--limit", 20).exit_code == 0
    assert sorted(saved + [request.pair for request in server.requests]) == pairs(out)
    assert len(set(pairs(out))) == len(pairs(out)) == 20


def test_one_bad_question_does_not_block_the_others(ask, server, out):
    server.respond = lambda request: refusal(400, "Filtered") if request.number == 0 else None
    result = ask()
    assert (result.exit_code, len(records(out))) == (1, 7)
    assert "Filtered" in result.stderr


def test_ctrl_c_keeps_the_replies_under_way(ask, server, out, monkeypatch):
    endpoints, real = [], asking.Endpoint
    monkeypatch.setattr(
        asking, "Endpoint", lambda *given: endpoints.append(real(*given)) or endpoints[0]
    )

    def respond(request):
        if request.number == 2:
            _thread.interrupt_main()
            endpoints[0].stopping.wait(30)

    server.respond = respond
    # A background job starts with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert ask("--concurrency", 1).exit_code == 75
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(records(out)) == len(server.requests) == 3


@pytest.mark.parametrize(("cut", "asked"), [(1, 2), (30, 3)])
def test_a_torn_line_is_mended_and_a_larger_limit_extends(ask, server, out, cut, asked):
    ask()
    out.write_bytes(out.read_bytes()[:-cut])
    server.requests.clear()
    assert json.loads(ask("--limit", 10).stdout)["total"] == len(set(pairs(out))) == 10
    assert len(server.requests) == asked


def test_another_setup_is_refused(ask, server, out):
    ask()
    before = out.read_bytes()
    for options, message in [
        (["--shots", 1], "shots 0, not 1"),
        (["--task", "multiplication"], "task addition, not multiplication"),
        (["--task", "addition"], "other questions"),
        (["--split", "validation"], "split test"),
        (["--max-tokens", 5], "max_tokens 256"),
        (["--completions", "--max-tokens", 256], "route chat, not completions"),
    ]:
        result = ask(*options)
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert "model adder, not other" in ask(model="other").stderr
    assert ask().exit_code == 0
    assert (out.read_bytes(), len(server.requests)) == (before, 8)


@pytest.mark.parametrize("content", ["notes", '{"a": 1, "b": 2, "answer": 3}', "a,b,answer\n"])
def test_a_foreign_file_is_left_alone(ask, server, out, content):
    out.write_text(content)
    assert "did not write it" in ask().stderr
    assert (out.read_text(), server.requests) == (content, [])


def test_two_commands_cannot_share_a_file(ask, server, out):
    with open_journal(out.resolve()):
        assert "Another command" in ask().stderr
    assert server.requests == []


@pytest.mark.parametrize(("status", "way_out"), [(401, "OPENAI_API_KEY"), (404, "/v1")])
def test_a_wrong_key_or_model_costs_one_request(ask, server, out, status, way_out):
    server.respond = lambda request: refusal(status)
    result = ask()
    assert (result.exit_code, len(server.requests), out.exists()) == (2, 1, False)
    assert way_out in result.stderr.partition("No.")[2]


def test_a_dead_server(ask):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = ask("--endpoint", f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
    assert result.exit_code == 1
    assert "Cannot reach" in result.stderr


def test_rejected_parameters_are_replaced_once(ask, server, out):
    def respond(request):
        if "max_tokens" in request.body:
            return refusal(400, "'max_tokens' is not supported. Use 'max_completion_tokens'.")
        if "temperature" in request.body:
            return refusal(400, "'temperature' does not support 0 with this model.")

    server.respond = respond
    assert ask().exit_code == 0
    assert len(server.requests) == 8 + 2
    assert server.requests[-1].body["max_completion_tokens"] == 256
    assert {record["temperature"] for record in records(out)} == {None}


@pytest.mark.parametrize("place", ["environment", "password", "query"])
def test_an_echoed_secret_goes_nowhere(ask, server, out, monkeypatch, caplog, place):
    url = {"password": server.url.replace("//", f"//me:{KEY}@"), "query": f"{server.url}?key={KEY}"}
    if place == "environment":
        monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    caplog.set_level(logging.INFO, "jaxfourier")

    def respond(request):
        echo = f"You sent {request.authorization} to {request.path} with {KEY}"
        return [refusal(500, echo), completion(echo), refusal(401, echo)][request.number]

    server.respond = respond
    result = ask("--endpoint", url.get(place, server.url), "--concurrency", 1)
    sent = KEY if place == "query" else server.requests[0].authorization.split()[1]
    assert (KEY in server.requests[0].path) == (place == "query")
    assert (sent == KEY) == (place != "password")
    for text in (result.output + caplog.text, out.read_text()):
        assert "You sent" in text and KEY not in text and sent not in text


def test_a_placeholder_key_spoils_no_answer(ask, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "3")
    assert json.loads(ask("--limit", 20).stdout)["accuracy"] == 1


@pytest.mark.parametrize("text", [None, "<think>Maybe the answer is 133."])
def test_a_model_that_only_thinks_is_stopped_after_five_replies(ask, server, out, text):
    server.respond = lambda request: completion(text, "length")
    result = ask("--limit", 40)
    assert (result.exit_code, len(server.requests), len(records(out))) == (2, 5, 5)
    for way_out in ("--max-tokens", "--reasoning-effort", "--no-enable-thinking"):
        assert way_out in result.stderr
    server.respond = lambda request: None
    assert json.loads(ask("--limit", 40).stdout)["unparsed"] == 5


def test_a_stop_for_thinking_keeps_the_replies_under_way(ask, server, out, monkeypatch):
    monkeypatch.setattr(dispatch, "GRACE_SECONDS", 0)

    def respond(request):
        if request.number == 1:
            time.sleep(0.5)
        return completion(None, "length") if request.number else None

    server.respond = respond
    assert ask("--limit", 40, "--concurrency", 2).exit_code == 2
    assert len(records(out)) == len(server.requests) < 10


def test_a_model_that_sometimes_thinks_too_long_is_not_stopped(ask, server):
    server.respond = lambda request: completion(None, "length") if request.number % 3 < 2 else None
    assert json.loads(ask("--limit", 21, "--concurrency", 1).stdout)["truncated"] == 14


def test_reasoning_settings_are_sent_and_recorded(ask, server, out):
    options = "--reasoning-effort", "low", "--no-enable-thinking"
    assert ask(*options).exit_code == 0
    body, first = server.requests[0].body, records(out)[0]
    assert body["reasoning_effort"] == first["reasoning_effort"] == "low"
    assert body["chat_template_kwargs"]["enable_thinking"] is first["enable_thinking"] is False
    assert "reasoning_effort low, not None" in ask("--no-enable-thinking").stderr
    assert "enable_thinking False, not True" in ask(*options[:2], "--enable-thinking").stderr
    assert json.loads(ask(*options, "--limit", 9).stdout)["total"] == 9


def test_a_file_from_before_the_reasoning_settings_resumes_without_them(ask, server, out):
    ask()
    assert not server.requests[0].body.keys() & {"reasoning_effort", "chat_template_kwargs"}
    drop_key(out, "reasoning_effort")
    drop_key(out, "enable_thinking")
    assert "reasoning_effort None, not low" in ask("--reasoning-effort", "low").stderr
    assert list(json.loads(ask("--limit", 10).stdout)["by_model"]) == ["adder"]


def with_hidden_reasoning(**beside):
    status, body = completion("7")
    body["choices"][0]["message"] |= beside.pop("message", {})
    return status, body | beside


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (refusal(400, "Unknown field chat_template_kwargs"), "Change enable_thinking"),
        (completion("<think>Let me see.</think>7"), "ignores that setting"),
        (with_hidden_reasoning(message={"reasoning_content": "Hm."}), "ignores that setting"),
        (
            with_hidden_reasoning(usage={"completion_tokens_details": {"reasoning_tokens": 9}}),
            "ignores that setting",
        ),
    ],
)
def test_a_reasoning_setting_without_effect_costs_one_request(ask, server, out, response, message):
    server.respond = lambda request: response
    result = ask("--no-enable-thinking")
    assert (result.exit_code, len(server.requests), out.exists()) == (2, 1, False)
    assert message in result.stderr
    server.respond = lambda request: completion("<think>\n\n</think>7")
    assert ask("--no-enable-thinking").exit_code == 0


def test_bad_options(ask, server, out, monkeypatch):
    for options, message in [
        (["--out", out.with_suffix(".csv")], "answers.jsonl"),
        (["--out", out.parent], "not a file"),
        (["--endpoint", "127.0.0.1"], "must be a URL"),
        (["--endpoint", f"{server.url}/chat/completions", "--completions"], "contradicts"),
        (["--concurrency", 0], "concurrency"),
        (["--max-tokens", 0], "max_tokens"),
        (["--shots", -1], "shots"),
        (["--seed", 1], "takes no"),
        (["--completions", "--enable-thinking"], "no effect on plain text"),
        (["--reasoning-effort", " "], "such as"),
    ]:
        result = ask(*options)
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    monkeypatch.setitem(sys.modules, "openai", None)
    assert "jaxfourier[openai]" in ask().stderr
    assert (server.requests, out.exists()) == ([], False)


def test_a_local_model(tiny_gpt2, out, monkeypatch):
    options = {"task": {"max_operand": 12, "templates": ["{a} + {b}"]}, "max_tokens": 2}
    assert jaxfourier.ask(tiny_gpt2, out, limit=3, **options)["total"] == 3
    subject = jaxfourier.load(tiny_gpt2)
    assert jaxfourier.ask(subject, out, limit=5, **options)["total"] == len(set(pairs(out))) == 5

    weights = subject._model.weights
    weights["final_norm.gain"] = weights["final_norm.gain"] + 1
    with pytest.raises(jaxfourier.InputError, match="other weights"):
        jaxfourier.ask(subject, out, limit=6, **options)

    def missing(*_, **__):
        raise jaxfourier.InputError("There is no such model.")

    monkeypatch.setattr(asking, "load", missing)
    with pytest.raises(jaxfourier.InputError, match="shots 0, not 1"):  # Before it is loaded.
        jaxfourier.ask(tiny_gpt2, out, shots=1, **options)
    with pytest.raises(jaxfourier.InputError, match="--completions is for"):
        jaxfourier.ask(tiny_gpt2, out, completions=True)
    with pytest.raises(jaxfourier.InputError, match="--endpoint"):
        jaxfourier.ask("gpt-4o", out.with_name("other.jsonl"), **options)


@pytest.fixture
def ask_locally(out, monkeypatch):
    """Without the decoding, which would compile."""

    def generate(model, shots, questions, *_):
        yield [Generation(index, "7", False) for index in range(len(questions))]

    monkeypatch.setattr(asking, "generate", generate)
    task = {"max_operand": 12, "templates": ["{a} + {b}"]}
    return lambda model, limit=3: jaxfourier.ask(model, out, limit=limit, task=task)


def change_a_matrix(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    name = max(name for name in tensors if tensors[name].ndim == 2)
    tensors[name] = tensors[name].copy()
    tensors[name][-1, -1] = np.nextafter(tensors[name][-1, -1], np.float32(9))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def change_the_config(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"activation_function": "relu"}))


def change_the_tokenizer(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    ids = tokenizer["model"]["vocab"]
    ids["1"], ids["2"] = ids["2"], ids["1"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.parametrize("change", [change_a_matrix, change_the_config, change_the_tokenizer])
def test_answers_belong_to_the_model_that_gave_them(ask_locally, tiny_gpt2, tmp_path, out, change):
    folder = shutil.copytree(tiny_gpt2, tmp_path / "model")
    assert ask_locally(folder) == ask_locally(folder)
    before = out.read_bytes()
    change(folder)
    for model, limit in [(folder, 3), (folder, 4), (jaxfourier.load(folder), 3)]:
        with pytest.raises(jaxfourier.InputError, match="other weights"):
            ask_locally(model, limit)
    assert out.read_bytes() == before


def test_answers_belong_to_the_tokens_that_were_suppressed(ask_locally, tiny_gpt2, tmp_path, out):
    folder = shutil.copytree(tiny_gpt2, tmp_path / "model")
    ask_locally(folder)
    (folder / "generation_config.json").write_text('{"suppress_tokens": [3]}')
    with pytest.raises(jaxfourier.InputError, match=r"other settings in generation_config\.json"):
        ask_locally(folder, 4)
    drop_key(out, "decoding")  # As an earlier release wrote it, with the same fingerprint.
    assert ask_locally(folder, 4)["total"] == 4


def test_a_file_without_fingerprints_resumes_with_a_warning(ask_locally, tiny_gpt2, out, caplog):
    subject = jaxfourier.load(tiny_gpt2)
    ask_locally(subject)
    weights = subject._model.weights
    vectors = b"".join(weights[key].tobytes() for key in sorted(weights) if weights[key].ndim == 1)
    assert "no fingerprint" not in caplog.text and "weights" not in records(out)[0]
    as_released = {"weights": hashlib.sha256(vectors).hexdigest()[:12]}
    out.write_text("".join(json.dumps(line | as_released) + "\n" for line in records(out)))
    drop_key(out, "fingerprint")
    gain, weights["final_norm.gain"] = weights["final_norm.gain"], weights["final_norm.bias"]
    with pytest.raises(jaxfourier.InputError, match="other weights"):
        ask_locally(subject)
    weights["final_norm.gain"] = gain
    assert ask_locally(subject, 4)["total"] == 4
    assert "3 answers" in caplog.text and "no fingerprint" in caplog.text


def test_questions_that_always_fail_do_not_hold_up_a_resume(ask, server, out):
    failing = set()

    def respond(request):
        if request.number < 10 and request.number % 2 == 0:
            failing.add(request.pair)
        return refusal(400) if request.pair in failing else None

    server.respond = respond
    assert ask("--limit", 10, "--concurrency", 1).exit_code == 1
    assert ask("--limit", 20, "--concurrency", 1).exit_code == 1
    assert len(records(out)) == 15


def test_the_clients_own_log_has_no_secret_of_the_url(server, out, caplog):
    caplog.set_level(logging.DEBUG)
    url = server.url.replace("//", "//user:made-up-password@") + "?key=made-up-query"
    jaxfourier.ask("adder", out, endpoint=url, task={"max_operand": 30}, limit=1)
    assert "[hidden]" in caplog.text
    assert "made-up" not in caplog.text
