import numpy as np
import pytest

from jaxfourier import InputError
from jaxfourier.config.settings import TaskSettings
from jaxfourier.models.hf.pretrained import Pretrained
from jaxfourier.tasks import packing
from jaxfourier.tasks.dataset import build_dataset, example_prompt
from jaxfourier.tasks.tokenizer import Tokenizer
from tests.support import GPT2, tiny_tokenizer


def build(**settings):
    settings = TaskSettings.model_validate({"max_operand": 40} | settings)
    return build_dataset(settings, Tokenizer("tiny", tiny_tokenizer()), 32)


def texts(examples):
    return tiny_tokenizer().decode_batch([row[row >= 0].tolist() for row in examples.prompts])


@pytest.mark.parametrize("by", ["random", "operands", "range"])
def test_every_pair_stands_once_with_its_sum(by):
    task = build(min_operand=3, split={"by": by})
    pairs = sorted(tuple(sorted(pair)) for split in task.splits for pair in split.operands.tolist())
    assert pairs == [(a, b) for a in range(3, 41) for b in range(a, 41)]
    for split in task.splits:
        for (a, b), text, answer in zip(split.operands, texts(split), split.answers, strict=True):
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
def test_held_out_operands_reach_the_test_split_alone(split, expected):
    task = build(split=split)
    seen = {*task.train.operands.flat, *task.validation.operands.flat}
    unseen = set(range(41)) - seen
    assert unseen == expected if expected else len(unseen) == 4
    assert all(unseen & set(pair) for pair in task.test.operands.tolist())


def test_the_data_seed_alone_sets_the_split():
    assert build().digest() == build().digest() != build(data_seed=1).digest()


@pytest.mark.parametrize(
    ("settings", "form"),
    [
        ({"name": "rpn"}, "{0},{1}+"),
        ({"templates": ["{x.y} {b}/{a}"], "suffix": "= "}, "{{x.y}} {1}/{0}= "),
    ],
)
def test_templates_are_plain_text(settings, form):
    examples = build(**settings).test
    assert texts(examples) == [form.format(*pair) for pair in examples.operands]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_operand": 41}, r"sums up to 82.*0\.\.80.*40 or less"),
        ({"max_operand": 2}, "none of the 6 pairs for the validation split"),
        ({"suffix": "x" * 40}, "context takes 1 to 32"),
    ],
)
def test_refuses(settings, message):
    with pytest.raises(InputError, match=message):
        build(**settings)


@pytest.mark.download
def test_the_papers_task_on_gpt2():
    tokenizer = Pretrained(GPT2).tokenizer
    assert (len(tokenizer.number_ids), len(tokenizer.spaced_number_ids)) == (521, 362)
    task = build_dataset(TaskSettings(), tokenizer, 1024)
    assert [len(split) for split in task.splits] == [27_352, 3_419, 3_420]
    assert len(np.union1d(task.token_ids, tokenizer.number_ids)) == 798
    assert packing.worst_case_rows(task.train.prompts, 16) == 78

    # As one string, the suffix's space would join the answer and make it the spaced token.
    [prompt] = tokenizer.encode(["Put together 15 and 93. Answer: "], 1024)
    [joined] = tokenizer.encode(["Put together 15 and 93. Answer: 108"], 1024)
    assert joined[-1] == tokenizer.spaced_number_ids[108] != tokenizer.number_ids[108]
    assert prompt[-1] == tokenizer.encode([" "], 1)[0, 0]
    assert prompt[2] == tokenizer.spaced_number_ids[15]


def test_multiplication_keeps_exactly_the_products_of_one_token():
    settings = TaskSettings(name="multiplication", min_operand=2)
    tokenizer = Tokenizer.builtin("builtin")
    task = build_dataset(settings, tokenizer, 64)
    found = {
        (min(a, b), max(a, b)): answer
        for split in task.splits
        for (a, b), answer in zip(split.operands.tolist(), split.answers.tolist(), strict=True)
    }
    assert found == {(a, b): a * b for a in range(2, 261) for b in range(a, 261) if a * b <= 999}
    prompt = task.test.prompts[0]
    [example] = tokenizer.encode([example_prompt(settings, task.test)], 64)
    assert example.tolist() == prompt[prompt >= 0].tolist()
    with pytest.raises(InputError, match="no product in the number space"):
        build(name="multiplication", min_operand=9)


def test_the_example_is_the_papers_where_the_task_has_it():
    examples = build().test
    paper = TaskSettings(suffix=" Answer: ")
    assert example_prompt(paper, examples) == "Put together 15 and 93. Answer: "
    assert example_prompt(TaskSettings(name="rpn"), examples) == "15,93+"
    assert example_prompt(TaskSettings(max_operand=40), examples) == texts(examples)[0]
