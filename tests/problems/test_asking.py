"""`ask` on the user's problems."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

import jaxfourier
from jaxfourier import InputError
from tests.answers.stand_in_endpoint import StandInEndpoint, completion
from tests.support import invoke

DAYS = [" Monday", " Tuesday", " Wednesday", " Thursday"]


@pytest.fixture
def ask(tmp_path):
    """Asks a server that gives each problem's `reply`."""
    with StandInEndpoint() as server:

        def ask(rows, **options):
            replies = {row["prompt"]: row["reply"] for row in rows}
            server.respond = lambda sent: completion(replies[sent.body["messages"][-1]["content"]])
            out = tmp_path / "answers.jsonl"
            return jaxfourier.ask("model", out, endpoint=server.url, problems=rows, **options)

        ask.server = server
        yield ask


def test_classes_are_read_from_sentences_and_a_file_resumes(ask, tmp_path):
    replies = ["tuesday.", "After Monday comes Thursday.", "Tuesday or Wednesday", "No idea"]
    rows = [
        {"prompt": f"{n}. After Monday comes ", "answer": " Tuesday", "reply": reply}
        for n, reply in enumerate(replies)
    ]
    assert ask(rows, classes=DAYS, limit=1)["total"] == 1
    errors = ask(rows, classes=DAYS)
    assert (errors["accuracy"], errors["histogram"], errors["unparsed"]) == (0.25, {"2": 1}, 2)
    sent = sorted(request.body["messages"][-1]["content"] for request in ask.server.requests)
    assert sent == [row["prompt"] for row in rows]
    printed = invoke("errors", tmp_path / "answers.jsonl", "--out", tmp_path).stdout
    assert "1 right (25.0%), 1 wrong, 2 unparsed" in printed
    with pytest.raises(InputError, match="other questions"):
        ask(rows[::-1], classes=DAYS)


def test_numbers_get_the_error_analysis_even_if_operands_repeat(ask):
    rows = [
        {"prompt": "2 + 3 =", "answer": " 5", "a": 2, "b": 3, "reply": "2 + 3 = 15"},
        {"prompt": "2 * 3 =", "answer": " 6", "a": 2, "b": 3, "reply": "The answer is 6."},
    ]
    errors = ask(rows)
    assert (errors["total"], errors["accuracy"], errors["multiple_of_10"]) == (2, 0.5, 1)


def test_a_word_must_be_whole(ask):
    rows = [
        {"prompt": reply, "answer": "Paris", "reply": reply} for reply in ("paris!", "Parisian")
    ]
    errors = ask(rows)
    assert (errors["accuracy"], errors["within_2"]) == (0.5, None)


def test_examples_come_from_the_training_split_and_answers_may_be_missing(ask, tmp_path):
    rows = [
        {"prompt": f"{n}?", "answer": f"x{n}", "split": "test" if n == 0 else "train", "reply": "x"}
        for n in range(3)
    ]
    ask(rows, shots=1)
    [request] = ask.server.requests
    assert [message["content"] for message in request.body["messages"]] == ["1?", "x1", "0?"]
    (out := tmp_path / "answers.jsonl").unlink()
    assert ask([{"prompt": "Hello", "reply": "Hi"}])["accuracy"] is None
    assert "no answers to score" in invoke("errors", out, "--out", tmp_path).stdout
    assert json.loads(out.read_text())["answer"] == "Hi"


def test_a_stored_file_of_format_2_resumes(ask, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "answers/format-2.jsonl", tmp_path / "answers.jsonl")
    rows = [
        {"prompt": f"After{day} comes", "answer": answer, "reply": answer}
        for day, answer in itertools.pairwise(DAYS)
    ]
    errors = ask(rows, classes=DAYS)
    assert (len(ask.server.requests), errors["total"], errors["histogram"]) == (1, 3, {"-1": 1})


@pytest.mark.parametrize(
    ("answer", "reply", "histogram"),
    [
        (" 5", " 5\n2 + 4 = 6\n2 + 5 = 7", {}),
        (" 5", " 7, and 5 is less", {"2": 1}),
        (" 5", " 3 + 2 = 5", {}),
        (" 12", " 12,000", {"11988": 1}),
        (" Tuesday", " Tuesday, and then Wednesday", {}),
        (" Tuesday", " Monday or Tuesday", {"-1": 1}),
    ],
)
def test_a_continuation_is_scored_by_how_it_begins(tmp_path, answer, reply, histogram):
    with StandInEndpoint() as server:
        server.respond = lambda _: (200, {"choices": [{"text": reply, "finish_reason": "stop"}]})
        errors = jaxfourier.ask(
            "model",
            tmp_path / "answers.jsonl",
            endpoint=f"{server.url}/completions",
            problems=[{"prompt": "After Monday, 2 + 3 =", "answer": answer}],
            classes=DAYS if answer in DAYS else None,
        )
    assert (errors["histogram"], errors["unparsed"]) == (histogram, 0)


@pytest.mark.parametrize(
    ("prompt", "reply", "histogram", "unparsed"),
    [
        ("What is 4 + 5?", "4 + 5 = 9", {}, 0),
        ("What is 2+3+4?", "2 + 3 + 4 = 5 + 4 = 9", {}, 0),
        ("What is 2+3+4?", "The sum of 2, 3, and 4 is 10.", {"1": 1}, 0),
        ("What is 2+3+4?", "1 + 2 + 3 + 4 = 10", {}, 1),
    ],
)
def test_a_reply_may_repeat_a_question_without_operand_columns(
    ask, prompt, reply, histogram, unparsed
):
    errors = ask([{"prompt": prompt, "answer": 9, "reply": reply}])
    assert (errors["histogram"], errors["unparsed"]) == (histogram, unparsed)


def test_a_prompt_that_is_too_long_is_named(tiny_gpt2, tmp_path):
    rows = [{"prompt": prompt, "answer": 1} for prompt in ("Add 1", "Add" + " 1" * 70)]
    with pytest.raises(InputError, match="Row 1 of the table"):
        jaxfourier.ask(tiny_gpt2, tmp_path / "answers.jsonl", problems=rows)
