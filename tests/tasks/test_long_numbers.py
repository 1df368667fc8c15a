"""Sampled operands, and the ways of writing numbers in several tokens."""

import numpy as np
import pytest
import tokenizers
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxfourier
from jaxfourier.config.study import parse_study
from jaxfourier.tasks.dataset import draw_problems
from jaxfourier.tasks.encodings.base import NumberEncoding
from jaxfourier.tasks.encodings.digit_groups import DigitGroups
from jaxfourier.tasks.encodings.fone import FourierEncoding
from jaxfourier.tasks.table import TASKS
from jaxfourier.tasks.tokenizer import Tokenizer
from tests.support import prepare, tiny_tokenizer

BUILTIN, TINY = Tokenizer.builtin("builtin"), NumberEncoding(Tokenizer("tiny", tiny_tokenizer()))
GROUPED = [DigitGroups(plain, size) for plain in (BUILTIN, TINY) for size in (1, 2, 3)]
FIRST_PAIR = [82883, 63200586787]
NUMBERS = st.integers(-(10**31) + 1, 10**31 - 1)


def problems(**task):
    return draw_problems(parse_study({"task": task}).arms["main"].task, None)


@given(NUMBERS, st.booleans())
def test_every_notation_reads_what_it_spells(number, reverse):
    for tokenizer in (TINY, *GROUPED, FourierEncoding(TINY, 31, is_signed=True)):
        assert tokenizer.read(tokenizer.spell(number, reverse), reverse) == (
            number,
            tokenizer.end_id,
        )
        assert tokenizer.decode(tokenizer.encode_piece(f"a {number}=")) == f"a {number}="


def test_groups_count_from_the_last_digit_and_missing_ones_get_new_tokens():
    tokenizer = GROUPED[-1]
    ids = tokenizer.number_ids
    assert tokenizer.encode_piece("1007999") == ids[[1, 7, 999]].tolist()
    assert tokenizer.spell(-1007, reverse=True)[:-1] == [TINY.minus_id, ids[7], ids[1]]
    assert len(set(ids)) == 1000 and ids[81] == TINY.size == tokenizer.size - 919


@given(st.integers(0, 10**30 - 1))
def test_fones_features_are_exact_for_thirty_digits(number):
    tokenizer = FourierEncoding(TINY, 30, is_signed=False)
    [ids], table = tokenizer.index_prompts(tokenizer.encode([f"{number}+"], 8))
    rows, features = table.rows[ids], table.features[ids]
    turns = np.array([number % 10**place / 10**place for place in range(1, 31)])
    np.testing.assert_allclose(
        features[0].view(np.complex64), np.exp(2j * np.pi * turns), atol=1e-6
    )
    assert rows[0] == TINY.number_ids[0] and not features[1].any()


def test_a_numbers_id_is_the_same_for_every_subject():
    task = {"digits": 25, "examples": 50, "number_tokens": "fourier", "max_operand": None}
    data = jaxfourier.dataset("smoke", overrides={"task": task, "model.width": 64})
    model = jaxfourier.Transformer(data.config, rngs=nnx.Rngs(0))
    one, other = (
        jaxfourier.Subject.from_model(model, data.tokenizer, task=data.task) for _ in "12"
    )
    for prompt in (f"Calculate {10**24 + 7} + 3.", f"Calculate {2**63} + 3.", "Calculate 2 + 3."):
        ids = one.encode(prompt)
        assert other.decode(ids) == prompt
        np.testing.assert_allclose(other.logits([ids])[:, -1], one.run([prompt]).logits, atol=1e-5)


def test_sentencepiece_digits_get_no_space_of_their_own():
    pieces = ["▁", "a", "\n", "-", *"0123456789"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer = NumberEncoding(Tokenizer("digits", backend))
    assert tokenizer.number_ids.tolist() == list(range(4, 14))
    assert tokenizer.spell(-20) == [3, 6, 4, 2]


@pytest.mark.parametrize(("digits", "order"), [(2, "both"), (3, "either"), (30, "either")])
def test_no_problem_or_mirror_image_is_in_two_splits(digits, order):
    drawn = problems(name="subtraction", digits=digits, examples=4_000, order=order)
    pairs = {name: drawn.operands[rows].tolist() for name, rows in drawn.splits.items()}
    train, *held_out = ({frozenset(pair) for pair in own} for own in pairs.values())
    assert not train & (held_out[0] | held_out[1]) and not held_out[0] & held_out[1]
    assert len({*map(tuple, drawn.operands.tolist())}) == len(drawn.answers) in (4_000, 4_001)
    assert [a - b for a, b in drawn.operands.tolist()] == drawn.answers.tolist()
    assert {len(str(a)) for a, _ in pairs["train"]} == set(range(1, digits + 1))
    assert drawn.answers.min() < 0


def test_the_data_seed_fixes_the_sample_for_good():
    first, other = (problems(digits=20, examples=50, data_seed=seed).operands for seed in (0, 1))
    assert first[0].tolist() == FIRST_PAIR and other[0].tolist() != FIRST_PAIR


def test_a_split_holds_out_lengths():
    drawn = problems(digits=5, examples=999, split={"by": "length", "held_out": [4, 5]})
    longest = {key: drawn.operands[rows].max(axis=1) for key, rows in drawn.splits.items()}
    assert max(longest["train"].max(), longest["validation"].max()) < 1000 <= longest["test"].min()


def test_carries_and_borrows():
    pairs = np.array([[95, 5], [10**20 - 1, 1], [12, 34], [3, 100]], object)
    assert TASKS["addition"].carries(pairs).sum(axis=0).tolist() == [2, 20, 0, 0]
    assert TASKS["subtraction"].carries(pairs).sum(axis=0).tolist() == [0, 0, 0, 2]


@pytest.mark.parametrize(
    ("task", "model", "message"),
    [
        ({"digits": 1, "examples": 56}, {}, "has only 55 problems"),
        ({"digits": 9, "number_tokens": 1}, {}, "and its answer take .* context has 24"),
        ({"digits": 8, "number_tokens": "fourier"}, {}, "model.width must be 18 or more"),
        ({"digits": 4, "number_tokens": 2}, {"weights": "pretrained"}, "stops at 80"),
        ({"digits": 31}, {}, "less than or equal to 30"),
        ({"digits": 4, "number_tokens": 4}, {}, 'should be one of "tokenizer", 1, 2, 3'),
        ({"digits": 4, "max_operand": 9}, {}, "max_operand does not apply with digits"),
        ({"digits": 4, "split": {"by": "range"}}, {}, 'is "random" or "length"'),
        ({"reverse_answer": True, "examples": None}, {}, "set number_tokens"),
        ({"max_operand": 41, "examples": None}, {}, 'set task.number_tokens = "tokenizer"'),
        ({}, {}, "go with digits"),
    ],
)
def test_refusals(tiny_gpt2, task, model, message):
    task = {"max_operand": None, "examples": 50, "templates": ["{a}+{b}="]} | task
    with pytest.raises(jaxfourier.InputError, match=message):
        prepare(tiny_gpt2, task=task, model={"weights": "random"} | model)
