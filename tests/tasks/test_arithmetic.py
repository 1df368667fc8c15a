import numpy as np
import pytest
from flax import nnx

import jaxfourier
from jaxfourier import InputError
from jaxfourier.tasks import packing
from tests.support import GPT2, SPLITS, prepare, task_data, task_splits, tiny_tokenizer

TOKENIZER = tiny_tokenizer()


@pytest.fixture
def build(tiny_gpt2):
    def build(part="test", **task):
        return task_data({"max_operand": 40} | task, part, base=tiny_gpt2, context=32)

    return build


def texts(data):
    """The prompts as the model reads them."""
    rows = zip(data.tokens, data.mask, strict=True)
    return TOKENIZER.decode_batch([tokens[mask].tolist() for tokens, mask in rows])


@pytest.mark.parametrize("by", ["random", "operands", "range"])
def test_every_pair_stands_once_with_its_sum(build, by):
    splits = [build(part, min_operand=3, split={"by": by}) for part in SPLITS]
    pairs = sorted(tuple(sorted(pair)) for split in splits for pair in split.operands.tolist())
    assert pairs == [(a, b) for a in range(3, 41) for b in range(a, 41)]
    for split in splits:
        assert split.prompts == texts(split)
        for (a, b), text, answer in zip(split.operands, split.prompts, split.answers, strict=True):
            assert [int(word) for word in text[:-1].split() if word.isdigit()] == [a, b]
            assert answer == a + b


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ({"by": "range"}, {37, 38, 39, 40}),
        ({"by": "range", "held_out": [10, 12]}, {10, 11, 12}),
        ({"by": "operands", "held_out": [10, 12]}, {10, 12}),
        ({"by": "operands"}, None),
    ],
)
def test_held_out_operands_reach_the_test_split_alone(build, split, expected):
    train, validation, test = (build(part, split=split) for part in SPLITS)
    seen = {*train.operands.flat, *validation.operands.flat}
    unseen = set(range(41)) - seen
    assert unseen == expected if expected else len(unseen) == 4
    assert all(unseen & set(pair) for pair in test.operands.tolist())


def test_the_data_seed_alone_sets_the_split():
    for part in SPLITS:
        first, again, other = (
            task_data({"max_operand": 20, "data_seed": seed}, part).prompts for seed in (0, 0, 1)
        )
        assert first == again != other
    with pytest.raises(InputError, match="The arms have different data"):
        jaxfourier.dataset("smoke", overrides={"arms.frozen.task.data_seed": 1})


@pytest.mark.parametrize(
    ("settings", "form"),
    [
        ({"name": "rpn"}, "{0},{1}+"),
        ({"templates": ["{x.y} {b}|{a}"], "suffix": "= "}, "{{x.y}} {1}|{0}= "),
    ],
)
def test_templates_are_plain_text(build, settings, form):
    examples = build(**settings)
    assert texts(examples) == [form.format(*pair) for pair in examples.operands]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_operand": 41}, r"sums up to 82.*0\.\.80.*40 or less"),
        ({"max_operand": 2}, "none of the 6 pairs for the validation split"),
        ({"suffix": "x" * 40}, "context takes 1 to 32"),
    ],
)
def test_refuses(build, settings, message):
    with pytest.raises(InputError, match=message):
        build(**settings)


@pytest.mark.download
def test_the_papers_task_on_gpt2():
    # `dataset` would encode all 34,191 prompts again for each split.
    task = prepare(GPT2, task={"max_operand": 260, "order": "either"}).loader.dataset
    tokenizer = task.tokenizer
    assert (len(tokenizer.number_ids), len(tokenizer.spaced_number_ids)) == (521, 362)
    assert [len(split) for split in task.splits] == [27_352, 3_419, 3_420]
    assert len(np.union1d(task.token_ids, tokenizer.number_ids)) == 798
    assert packing.worst_case_rows(task.train.prompts, 16) == 78

    # As one string, the suffix's space would join the answer and make it the spaced token.
    [prompt] = tokenizer.encode(["Put together 15 and 93. Answer: "], 1024)
    [joined] = tokenizer.encode(["Put together 15 and 93. Answer: 108"], 1024)
    assert joined[-1] == tokenizer.spaced_number_ids[108] != tokenizer.number_ids[108]
    assert prompt[-1] == tokenizer.encode([" "], 1)[0, 0]
    assert prompt[2] == tokenizer.spaced_number_ids[15]


def test_multiplication_keeps_exactly_the_products_of_one_token(build):
    splits = task_splits({"name": "multiplication", "min_operand": 2})
    found = {
        (min(a, b), max(a, b)): answer
        for split in splits
        for (a, b), answer in zip(split.operands.tolist(), split.answers.tolist(), strict=True)
    }
    assert found == {(a, b): a * b for a in range(2, 261) for b in range(a, 261) if a * b <= 999}
    with pytest.raises(InputError, match="no product in the number space"):
        build(name="multiplication", min_operand=9)


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ({"suffix": " Answer: "}, "Put together 15 and 93. Answer: "),
        ({"name": "rpn"}, "15,93+"),
        ({"max_operand": 40}, None),
        ({"name": "multiplication", "min_operand": 2}, None),
    ],
)
def test_the_example_is_the_papers_where_the_task_has_it_and_otherwise_the_first(task, expected):
    data = task_data({"min_operand": 15, "max_operand": 93} | task, "test", layers=1)
    model = jaxfourier.Transformer(data.config, rngs=nnx.Rngs(0))
    subject = jaxfourier.Subject.from_model(model, data.tokenizer, task=data.task)
    assert jaxfourier.module_logits(subject).prompt == (expected or data.prompts[0])
