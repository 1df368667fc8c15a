"""Training on files, and on more than two operands."""

import itertools
import json
import logging
import math
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import jaxfourier
from jaxfourier import InputError
from jaxfourier.cloud.job import plan_job
from jaxfourier.config.study_file import read_study
from tests.support import SPLITS, read_json, read_log, rewind, task_data, task_splits, write_study

LEE = Path(__file__).parents[3] / "shared/data/teaching_arithmetic"
PAIRS = list(itertools.product(range(8), repeat=2))


def write_sums(path, pairs):
    path.write_text("".join(f"{a}+{b}={a + b}\n" for a, b in pairs))
    return str(path)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def file_study(folder, base, task, **changes):
    path = write_study(folder / "study.toml", base, task=task, **changes)
    path.write_text(path.read_text().replace("max_operand = 12\n", ""))
    return path


def test_drawn_splits_keep_duplicates_and_mirror_images_together(tmp_path):
    splits = task_splits({"files": write_sums(tmp_path / "sums.txt", PAIRS + PAIRS[:9])})
    problems = [{tuple(sorted(pair)) for pair in split.operands.tolist()} for split in splits]
    assert list(map(len, problems)) == [30, 3, 3] and len(set.union(*problems)) == 36
    assert sum(map(len, splits)) == len(PAIRS) + 9


def test_mirror_images_stay_together_although_their_working_differs(tmp_path):
    rows = [
        {"prompt": f"{a}+{b}=", "answer": f"{a} and {b} is {a + b}", "a": a, "b": b}
        for a, b in PAIRS
    ]
    splits = task_splits({"files": write_rows(tmp_path / "sums.jsonl", rows)})
    problems = [{tuple(sorted(pair)) for pair in split.operands.tolist()} for split in splits]
    assert sum(map(len, problems)) == 36


def test_a_column_gives_the_splits(tmp_path):
    rows = [{"q": f"{n}?", "answer": n, "split": SPLITS[n % 3]} for n in range(9)]
    task = {"files": write_rows(tmp_path / "all.jsonl", rows), "columns": {"prompt": "q"}}
    assert [sorted(split.answers) for split in task_splits(task)] == [
        [0, 3, 6],
        [1, 4, 7],
        [2, 5, 8],
    ]


@pytest.mark.parametrize(
    ("answers", "keys", "expected"),
    [
        (["12", "7"], {}, "12"),
        (["12", "7"], {"number_tokens": 1}, "1|2|\n"),
        (["12", "7"], {"number_tokens": 1, "reverse_answer": True}, "2|1|\n"),
        ([" 12", "7 or 8"], {"number_tokens": 1, "reverse_answer": True}, " |2|1|\0"),
        (["a\n12", "7"], {"number_tokens": 1, "reverse_answer": True}, "a|\n|1|2|\0"),
        ([" of", " and"], {}, " of"),
    ],
)
def test_the_answers_tokens(tmp_path, answers, keys, expected):
    rows = [{"prompt": f"{n}=", "answer": answers[n % 2]} for n in range(20)]
    data = task_data({"files": write_rows(tmp_path / "rows.jsonl", rows)} | keys)
    ids = np.ravel(data.targets[list(map(str, data.answers)).index(answers[0])])
    assert "|".join(data.tokenizer.decode([token]) for token in ids[ids >= 0].tolist()) == expected


@pytest.mark.skipif(not LEE.exists(), reason="Lee et al.'s files are not here.")
@pytest.mark.parametrize(
    ("size", "distinct", "held", "mirrored"), [(5_000, 4_974, 37, 33), (10_000, 9_891, 77, 83)]
)
def test_the_overlap_of_lee_et_als_files(caplog, size, distinct, held, mirrored):
    files = {"train": LEE / f"train_3digit_{size}.txt", "test": LEE / "test_10000.txt"}
    jaxfourier.plan("smoke", overrides={"task.files": files})
    assert f"{size:,} problems, of which {size - distinct} are duplicates. 0 prompts" in caplog.text
    assert (
        f"9,900 test problems, {held} are in the training file and {mirrored} more" in caplog.text
    )


@pytest.fixture(scope="module")
def leaky(tmp_path_factory, tiny_gpt2):
    """Of the test's 8 + b, b = 0 is in the training file and b = 1 and 2 are there mirrored."""
    folder = tmp_path_factory.mktemp("leaky")
    write_sums(train := folder / "train.txt", [*PAIRS, (0, 0), (8, 0), (1, 8), (2, 8)])
    train.write_text(train.read_text() + "3+3=7\n")
    write_sums(folder / "test.txt", [(8, b) for b in range(8)])
    task = {"files": {"train": "train.txt", "test": "test.txt"}}  # Beside the study file.
    study = file_study(folder, tiny_gpt2, task, checkpoints={"keep_every_steps": 4})
    jaxfourier.sweep(study, folder / "out", report=False)
    return folder


def test_leaks_are_counted_and_left_out_of_the_headline(leaky):
    assert read_json(leaky / "out/manifest.json")["sweeps"][0]["arms"]["main"]["overlap"] == {
        "training_problems": 69,
        "duplicates": 2,
        "conflicting_prompts": 1,
        "test_problems": 8,
        "test_in_training": 1,
        "test_mirrored": 2,
        "validation_leaked": 0,
    }
    subject = jaxfourier.load(leaky / "out")
    prompts, answers = jaxfourier.examples(subject)
    assert sorted(prompts) == [f"8+{b}=" for b in range(3, 8)]
    [run] = jaxfourier.status(leaky / "out")["runs"]
    accuracy = (subject.number_logits(prompts).argmax(axis=1) == answers).mean()
    assert (run["leaked_test_prompts"], run["clean_test_accuracy"]) == (3, pytest.approx(accuracy))


def test_the_folder_resumes_and_launches_without_the_files(leaky, tmp_path, monkeypatch):
    """The registry of copies is emptied, as in a new process."""
    out = shutil.copytree(leaky / "out", tmp_path / "out")
    study = shutil.copy(leaky / "study.toml", tmp_path)
    monkeypatch.setattr("jaxfourier.config.problem_files._folders_with_copy", {})
    jaxfourier.tasks.files.splitting._read.cache_clear()
    for name in ("train.txt", "test.txt"):
        (leaky / name).rename(tmp_path / f"{name}.away")
    try:
        for source in (study, out / "study.toml"):
            rewind(out / "main/seed-0", 4)
            jaxfourier.sweep(source, out, report=False)
            assert read_log(out / "main/seed-0") == read_log(leaky / "out/main/seed-0")
        built_in = {"model.base": "builtin", "model.weights": "random"}
        kept = read_study(out / "study.toml", {f"arms.main.{k}": v for k, v in built_in.items()})
        plan_job(kept, "gs://bucket/runs", [], True, []).write_archive(tmp_path / "job.tgz")
    finally:
        for name in ("train.txt", "test.txt"):
            (tmp_path / f"{name}.away").rename(leaky / name)
    with tarfile.open(tmp_path / "job.tgz") as archive:
        sent = {archive.extractfile(name).read() for name in archive.getnames() if name[0] == "_"}
    assert sent == {(leaky / name).read_bytes() for name in ("train.txt", "test.txt")}


def test_a_changed_file_is_refused_by_name_and_a_moved_one_is_not(leaky, tmp_path):
    folder = shutil.copytree(leaky, tmp_path / "moved")
    jaxfourier.sweep(folder / "study.toml", folder / "out", report=False)
    write_sums(folder / "test.txt", [(9, 9)])
    with pytest.raises(InputError, match=r"test\.txt has changed since the runs were begun"):
        jaxfourier.sweep(folder / "study.toml", folder / "out", report=False)
    with pytest.raises(InputError, match=r"test\.txt has changed since task\.file_digests"):
        jaxfourier.plan(
            folder / "out/study.toml", overrides={"arms.main.task.files.test": folder / "test.txt"}
        )


def test_a_child_knows_what_its_parents_file_held(leaky, tmp_path, caplog):
    study = write_study(tmp_path / "child.toml", leaky / "out", task={"max_operand": 12})
    with caplog.at_level(logging.WARNING):
        jaxfourier.plan(study)
    trained = jaxfourier.dataset(leaky / "study.toml")
    is_right = trained.operands.sum(axis=1) == trained.answers
    seen = np.sort(trained.operands[is_right], axis=1).tolist()
    asked = jaxfourier.dataset(study, "test").operands.tolist()
    count = sum(pair in seen for pair in asked)
    assert 0 < count < len(asked) and f"a leak: {count} of its {len(asked)} test" in caplog.text


@pytest.fixture(scope="module")
def scratchpad(tmp_path_factory, tiny_gpt2):
    """A model that has partly memorised its answers, and is tested on the same ones."""
    folder = tmp_path_factory.mktemp("scratchpad")
    rows = [{"prompt": f"{a}+{b}=", "answer": f"{a}\n{'+' * (b % 3)} {b // 4}"} for a, b in PAIRS]
    files = dict.fromkeys(SPLITS, write_rows(folder / "rows.jsonl", rows))
    train = {"epochs": 15, "eval_every_steps": 60}
    study = file_study(folder, tiny_gpt2, {"files": files}, train=train)
    jaxfourier.sweep(study, folder / "out")
    return folder / "out", rows


def test_a_text_is_scored_whole_and_by_its_last_number(scratchpad, tmp_path):
    out, rows = scratchpad
    subject = jaxfourier.load(out)
    texts = subject.generate([row["prompt"] for row in rows])
    whole = np.mean([text == row["answer"] for text, row in zip(texts, rows, strict=True)])
    last = np.mean([text[-2:] == row["answer"][-2:] for text, row in zip(texts, rows, strict=True)])
    [run] = jaxfourier.status(out)["runs"]
    errors = jaxfourier.answer_errors(subject)
    assert 0 < whole < last
    assert errors.accuracy == pytest.approx(whole) == run["test_accuracy"]
    assert errors.last_number_accuracy == pytest.approx(last)
    assert errors.loss == pytest.approx(run["test_loss"], rel=1e-4)
    asked = jaxfourier.ask(subject, tmp_path / "answers.jsonl")
    assert (asked["accuracy"], asked["last_number_accuracy"]) == pytest.approx((whole, last))
    page = (out / "report.html").read_text("utf-8")
    assert f"{last:.2%}" in page and "task.files.train" in page and "task.max_operand" not in page


def test_an_exported_model_writes_the_same_text(scratchpad, tmp_path):
    out, rows = scratchpad
    jaxfourier.export(out, tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    subject = jaxfourier.load(out)
    ids = torch.tensor([subject.encode(rows[9]["prompt"])])
    written = model.generate(ids, max_new_tokens=10, do_sample=False)[0, ids.shape[1] :]
    assert subject.decode(written.tolist()) == subject.generate([rows[9]["prompt"]])[0] + "\0"

    # As a Hugging Face model it has no end mark of ours, so only the answer's own text counts.
    texts = subject.generate([row["prompt"] for row in rows])
    problems = [
        {"prompt": row["prompt"], "answer": text + " sum" * (n % 2), "is_spoiled": n % 2}
        for n, (row, text) in enumerate(zip(rows, texts, strict=True))
    ]
    exported = jaxfourier.load(tmp_path / "model")
    assert jaxfourier.group_accuracy(exported, problems=problems).accuracy == [1, 0]


def test_the_first_loss_on_texts_is_pytorchs_in_any_layout(scratchpad, tiny_gpt2, tmp_path):
    out, rows = scratchpad
    train = {"epochs": 1, "batch_size": "full", "head": "vocabulary"}
    arms = {
        "packed": {"layout": {"data": 2, "shard": True, "accumulate": 2}},
        "padded": {"train": {"pack": False, "optimizer": "sgd", "precision": "mixed"}},
    }
    files = dict.fromkeys(SPLITS, str(out.parent / "rows.jsonl"))
    study = file_study(tmp_path, tiny_gpt2, {"files": files}, train=train, arms=arms)
    jaxfourier.sweep(study, tmp_path / "out", report=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_gpt2)
    encode, losses = jaxfourier.load(tiny_gpt2).encode, []
    for row in rows:
        prompt, answer = encode(row["prompt"]), encode(row["answer"]) + encode("\0")
        logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
        losses += torch.nn.functional.cross_entropy(
            logits, torch.tensor(answer), reduction="none"
        ).tolist()
    for arm, tolerance in (("packed", 1e-5), ("padded", 1e-2)):
        loss = read_log(tmp_path / "out" / arm / "seed-0")[1]["train_loss"]
        assert loss == pytest.approx(np.mean(losses), rel=tolerance)


@pytest.mark.parametrize(
    "task",
    [
        {"classes": ["a", "b", "c"]},
        {"number_tokens": "fourier"},
        {"number_tokens": 1, "reverse_answer": True},
        {"operands": 3, "max_operand": 8},
    ],
    ids=str,
)
def test_the_analyses_score_a_run_as_its_training_did(tiny_gpt2, tmp_path, task):
    if "operands" not in task:
        answer = (lambda a, b: "abc"[(a + b) % 3]) if "classes" in task else lambda a, b: a + b
        rows = [{"prompt": f"{a}+{b}=", "answer": answer(a, b), "a": a, "b": b} for a, b in PAIRS]
        task = task | {"files": write_rows(tmp_path / "rows.jsonl", rows)}
    task = task | {"split": {"test": 0.4}}
    study = file_study(tmp_path, tiny_gpt2, task, model={"weights": "random"})
    [run] = jaxfourier.sweep(study, tmp_path / "out")["runs"]
    [errors] = read_json(tmp_path / "out/results/errors.json")["arms"]
    assert errors["mean"]["loss"] == pytest.approx(run["test_loss"], rel=1e-4)
    asked = jaxfourier.ask(tmp_path / "out", tmp_path / "answers.jsonl")
    assert asked["accuracy"] == pytest.approx(run["test_accuracy"])
    assert read_json(tmp_path / "out/results/neurons.json")["arms"]


@pytest.mark.parametrize(
    ("task", "operation"),
    [
        ({"operands": 3, "max_operand": 9}, sum),
        ({"operands": 4, "examples": 300}, sum),
        ({"operands": 3, "digits": 12, "examples": 300, "number_tokens": 3}, sum),
        ({"operands": 3, "name": "multiplication", "examples": 300}, math.prod),
    ],
    ids=str,
)
def test_more_operands_are_right_and_no_order_of_them_leaks(task, operation):
    splits = task_splits(task)
    seen = []
    for split in splits:
        for prompt, answer in zip(split.prompts, split.answers.tolist(), strict=True):
            seen.append(list(map(int, re.findall(r"\d+", prompt))))
            assert (len(seen[-1]), operation(seen[-1])) == (task["operands"], answer)
    assert (
        len({tuple(sorted(operands)) for operands in seen})
        == len(seen)
        == task.get("examples", 220)
    )
    assert any(operands != sorted(operands) for operands in seen)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"files": "missing.txt"}, "There is no file missing.txt"),
        ({"files": "sums.txt", "digits": 3}, "digits does not apply with files"),
        ({"files": "sums.txt", "split": {"by": "operands"}}, "split.by does not apply"),
        (
            {"files": {"train": "sums.txt", "test": "sums.txt"}, "split": {"test": 0.2}},
            "give the test",
        ),
        ({"files": "sums.txt", "classes": ["0", "1"]}, "Line 3 of sums.txt has the answer '2'"),
        ({"files": "long.txt"}, "Line 2 of long.txt: .* context"),
        ({"files": "long.txt", "number_tokens": "fourier"}, "whole number"),
        ({"files": "long.txt", "reverse_answer": True}, "answers that are one number"),
        ({"classes": ["0", "1"]}, "classes goes with files"),
        ({"operands": 3, "name": "subtraction"}, "addition or multiplication"),
        ({"operands": 3, "templates": ["{a}+{b}"]}, r"need \{a\}, \{b\}, \{c\}"),
        ({"operands": 3, "max_operand": 400}, "333 or less"),
    ],
    ids=str,
)
def test_a_task_that_cannot_work_is_refused(task, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sums(tmp_path / "sums.txt", PAIRS)
    (tmp_path / "long.txt").write_text(f"a=b\nb={'x' * 70}\nc=d\n")
    with pytest.raises(InputError, match=message):
        task_data(task)
