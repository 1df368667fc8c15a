import json
import operator
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxfourier.answers.parsing import Unreadable, answer_in
from jaxfourier.tasks.table import TASKS


def read(reply, a=15, b=93, truncated=False, operation=operator.add):
    try:
        return answer_in(reply, a, b, truncated, operation)
    except Unreadable:
        return None


# 118 is wrong, so that nothing passes by looking for the sum.
STATED = [
    *("118", " 118\n", "118.", "118.0", "118,00", "+118", "1.18E+02", "１１８", "'118", '="118"'),
    *("**118**", "*118*", "`118`", "$118$", r"\boxed{118}", r"\(15 + 93 = 118\)", "= 118"),
    "15 + 93 = 118.",
    "15+93=118",
    "93 + 15 = **118**",
    "**15** + **93** = **118**",
    "15,93+ 118",
    "15,93+ = 118",
    "118 = 15 + 93",
    "118 (15 + 93)",
    "118 is the sum of 15 and 93.",
    "The sum of 15 and 93 is 118.",
    "The total of 15 and 93 is:\n\n118",
    "15 plus 93 is equal to 118!",
    "If you add 15 to 93, you get 118.",
    "Putting 15 and 93 together gives you 118 apples.",
    "Total of 15 and 93. Answer: 118",
    "Sure! 118",
    "A: 118",
    "It's 118, I think.",
    "15 + 93 = 110 + 8 = 118",
    "5 + 3 = 8 and 10 + 90 = 110.\nSo the answer is 118.",
    "1. Add 5 and 3.\n2. Add the tens.\n" + r"\[ \boxed{118} \]",
    "<think>Maybe 108? The answer is 98.</think>118",
    "Maybe 108? The answer is 98.\n</think>\n\n118",
    *("#### 118", "<answer>118</answer>", "118<|im_end|>", "15+93=118 ✓", "\x1b[1m118\x1b[0m"),
    "118\nCalculate 3 + 4. Answer: 7",
    "The sum is 118.\nCalculate 300 + 400. Answer: 700",
    "118\n\nCheck: 118 - 93 = 15, so the result is 15.",
    "118\n\nExplanation: 5 + 3 = 8, and 1 + 9 + 1 = 11.",
    "The answer is 118, because 15 + 90 = 115 and 115 + 3 = 118.",
    "We add:\n1. 5 + 3 = 8\n2. 10 + 90 = 110\n3. 110 + 8 = 118\n\nSo, 15 + 93 = 118.",
]
IN_DOUBT = [
    *("", "  ", "no idea", "NaN", "True", "one hundred and eight", "9" * 5000),
    *("108 or 118", "108, 118", "108 118", "108/118", "108-118", "108\n118"),
    *("1.080", "108.000", "108.5", "10,8", ".108", "1.1E+02", "108%", "108k", "10²", "\ufffd108"),
    *("15 + 93", "15 + 93 =", "Total of 15 and 93.", "15,93+", "15 + 93 = 15 + 93", "15 + 93 = ?"),
    "The answer is 108 or 118.",
    "The answer is 108. Or the answer is 118.",
    "15 + 93 = 108. No wait, 118.",
    "15 + 93 = 100 + 8",
    "15 + 93 = 100 +",
    "15 + 94 = 109",
    "115 + 93 = 208",
    "The answer is not 108.",
    "It is more than 100.",
    "The answer is 1 hundred.",
    "The sum is 3 digits long.",
    "The first number is 15.",
    "Step 1: add 15 and 93.",
    "1. Add 15 and 93.",
    "I am GPT-4.",
    "Error: 429",
    "<think>The answer is 108.",
    *("15 + 93 >= 100", "15 + 93 <= 110", "15 + 93 != 100", "1 + 15 + 93 = 109"),
    *("2 numbers: 15 and 93.", "100\nplus 8 more", "Calculate 3 + 4. Answer: 7"),
    "Check: 108 - 93 = 15, so the result is 15.",
    r"\boxed{108} \text{ or } \boxed{118}",
    "The answer is 108, 118.",
    "The answer is 108, or maybe 98.",
    "The answer is 108. That is wrong.",
    "The answer is 98. With the carry we get 108.",
    "108\n\nSo the result is 98.",
    "15 + 93 is about 110, and exactly 108.",
    "It is 108. To check, subtract 93; the answer is 15.",
    "We get 108. Rounded to the nearest ten, the answer is 110.",
    *("15 + 93 = 100, plus 8.", "The answer is 15 + 90, which is 105, plus 3."),
    *("To compute 15 + 93, we have 2 steps.", "Solution: 2 steps.", "So I have 1 question."),
    *("15 + 93 squared is 11664.", "The negative of 15 + 93 is -108.", "-(15 + 93) = -108"),
    "15 + 93 = 108. Adding properly gives 98.",
    "15 + 90 = 105, 105 + 3 = 108, 108 * 2 = 216",
    "108 apples. Divided by 2 the result is 54.",
    "It's 108. For example, if you add 2 and 2, the answer is 4.",
]


def test_an_answer_is_read_however_it_is_stated():
    assert [reply for reply in STATED if read(reply) != 118] == []


def test_nothing_is_guessed():
    assert {reply: read(reply) for reply in IN_DOUBT if read(reply) is not None} == {}


@pytest.mark.parametrize(
    ("reply", "a", "b", "answer"),
    [
        ("15 + 0 = 15", 15, 0, 15),
        ("15.", 15, 0, 15),
        ("7 + 7 = 7", 7, 7, 7),
        ("The sum is −8.", 15, 93, -8),
        ("1,500 + 9,300 = 10,900", 1500, 9300, 10900),
        ("1,500 + 9,300", 1500, 9300, None),
        ("2,200+", 2, 200, None),
        ("15,193", 15, 193, None),
    ],
)
def test_operands_signs_and_thousands(reply, a, b, answer):
    assert read(reply, a, b) == answer


@pytest.mark.parametrize(
    "reply",
    ["15 × 93 = 1,395", "15 * 93 = 1395", "15*93=1395", r"$15 \times 93 = 1{,}395$"],
)
def test_a_product_answers_only_a_multiplication(reply):
    assert read(reply, operation=operator.mul) == 1395
    assert read(reply, operation=TASKS["custom"].operation) == 1395
    assert read(reply, operation=operator.add) is read(reply, operation=operator.sub) is None


@pytest.mark.parametrize(
    "form",
    [
        *("{a} - {b} = {n}", "{a}-{b}={n}", "{a} minus {b} is {n}.", "{n} = {a} − {b}"),
        "The difference between {a} and {b} is {n}.",
        "Subtracting {b} from {a} gives {n}.",
        "{a}\n- {b}\n----\n{n}",
    ],
)
@pytest.mark.parametrize(("a", "b", "n"), [(84, 29, 65), (29, 84, -65)])
def test_a_difference_needs_its_operands_in_order(form, a, b, n):
    reply = form.format(a=a, b=b, n=n)
    assert read(reply, a, b, operation=operator.sub) == n
    assert read(reply, b, a, operation=operator.sub) is None
    assert read(reply, a, b, operation=operator.add) is None


@pytest.mark.parametrize("name", [name for name, task in TASKS.items() if task.templates])
def test_a_reply_may_repeat_any_wording_of_its_task_and_run_on(name):
    task = TASKS[name]
    for template in task.templates:
        own, other = template.format(a=84, b=29), template.format(a=7, b=3)
        for reply in (f"{own} Answer: 65", f"65\n{other} Answer: 40"):
            assert read(reply, 84, 29, operation=task.operation) == 65, reply
        assert read(f"{other} Answer: 40", 84, 29, operation=task.operation) is None


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<seed:think>", "</seed:think>"),
        ("◁think▷", "◁/think▷"),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
        ("<|channel>thought\n", "<channel|>"),
    ],
)
def test_a_number_inside_reasoning_is_never_the_answer(start, end):
    thoughts = f"{start}The answer is 133. "
    assert read(thoughts) is read(thoughts, truncated=True) is read(thoughts + end) is None
    assert read(f"{thoughts}{end}118") == 118


def test_no_labelled_reply_is_misread():
    """Model-labelled: `label` is the number that a reply gives as its answer, right or wrong."""
    lines = Path(__file__).with_name("labelled_replies.jsonl").read_text("utf-8").splitlines()
    assert len(lines) == 450
    for each in map(json.loads, lines):
        allowed = (each["label"], None) if each.get("unread") else (each["label"],)
        question = each["a"], each["b"]
        operation = TASKS[each.get("task", "addition")].operation
        assert read(each["reply"], *question, each["truncated"], operation) in allowed, each


@pytest.mark.parametrize("piece", ["\n", " ", "*", "9", "_", "#", "?", "\nQ: ", "#### 1"])
def test_a_reply_that_repeats_itself_takes_no_quadratic_time(piece):
    start = time.process_time()
    assert read(f"So 1{piece * (40_000 // len(piece))} x") is None
    assert time.process_time() - start < 5


def test_no_cut_of_a_reply_gives_another_number():
    for reply in (*STATED, "The answer is 1,118.", "The answer is 11.8e1"):
        cuts = {read(reply[:end], truncated=True) for end in range(len(reply) + 1)}
        assert cuts <= {None, read(reply)}, reply
    assert read("118", truncated=True) is None
    assert read("15 + 93 = 118. Let me know if", truncated=True) == 118


@given(st.text("0159 3+-=.,e*\n\\{}is"), st.booleans())
def test_any_text_is_a_number_or_unreadable(reply, truncated):
    assert isinstance(read(reply, truncated=truncated), int | None)
