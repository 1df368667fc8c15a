"""Sampled operands, and the ways of writing numbers in several tokens."""

import numpy as np
import pytest
import tokenizers
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxfourier
from jaxfourier.tasks.encodings.base import NumberEncoding
from jaxfourier.tasks.encodings.digit_groups import DigitGroups
from jaxfourier.tasks.encodings.fone import FourierEncoding
from jaxfourier.tasks.tokenizer import Tokenizer
from tests.support import task_data, task_splits, tiny_tokenizer, write_study

BUILTIN, TINY = Tokenizer.builtin("builtin"), NumberEncoding(Tokenizer("tiny", tiny_tokenizer()))
GROUPED = [DigitGroups(plain, size) for plain in (BUILTIN, TINY) for size in (1, 2, 3)]
KNOWN_PAIR = [82883, 63200586787]
NUMBERS = st.integers(-(10**31) + 1, 10**31 - 1)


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
    task = {"name": "subtraction", "digits": digits, "examples": 4_000, "order": order}
    splits = task_splits(task | {"templates": ["{a}-{b}="]}, context=128)
    train, *held_out = (set(map(frozenset, split.operands.tolist())) for split in splits)
    assert not train & (held_out[0] | held_out[1]) and not held_out[0] & held_out[1]
    pairs = [pair for split in splits for pair in split.operands.tolist()]
    answers = [answer for split in splits for answer in split.answers.tolist()]
    assert len({*map(tuple, pairs)}) == len(answers) in (4_000, 4_001)
    assert [a - b for a, b in pairs] == answers
    assert {len(str(a)) for a in splits[0].operands[:, 0]} == set(range(1, digits + 1))
    assert min(answers) < 0


def test_the_data_seed_fixes_the_sample_for_good():
    task = {"digits": 20, "examples": 50}
    first, other = (task_data(task | {"data_seed": seed}, context=128) for seed in (0, 1))
    assert first.operands.tolist().index(KNOWN_PAIR) == 26
    assert KNOWN_PAIR not in other.operands.tolist()


def test_a_split_holds_out_lengths():
    task = {"digits": 5, "examples": 999, "split": {"by": "length", "held_out": [4, 5]}}
    train, validation, test = (split.operands.max(axis=1) for split in task_splits(task))
    assert max(train.max(), validation.max()) < 1000 <= test.min()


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
def test_refusals(tiny_gpt2, tmp_path, task, model, message):
    task = {"max_operand": None, "examples": 50, "templates": ["{a}+{b}="]} | task
    study = write_study(tmp_path / "study.toml", tiny_gpt2, model={"weights": "random"} | model)
    with pytest.raises(jaxfourier.InputError, match=message):
        jaxfourier.dataset(study, overrides={"task": task})
