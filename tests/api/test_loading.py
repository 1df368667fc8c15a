import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

import jaxfourier
from jaxfourier import InputError
from jaxfourier.api import sweeping
from tests.support import tiny_tokenizer, write_study

IDS = [[3, 1, 4, 1, 5]]


def test_every_way_to_name_a_run_gives_the_same_model(finished, monkeypatch):
    out = finished[1]
    expected = jaxfourier.load(out, "tuned", 1).logits(IDS)
    monkeypatch.chdir(out / "tuned")
    for subject in (
        jaxfourier.load(out / "tuned/seed-1"),
        jaxfourier.load("seed-1/", step=10),
        jaxfourier.load(".", seed=1),
    ):
        np.testing.assert_array_equal(subject.logits(IDS), expected)
    assert not np.array_equal(jaxfourier.load(out, "tuned", 0).logits(IDS), expected)


def test_step_0_is_the_base_model(finished, tiny_gpt2):
    start = jaxfourier.load(finished[1], "tuned", 0, step=0)
    np.testing.assert_array_equal(start.logits(IDS), jaxfourier.load(tiny_gpt2).logits(IDS))


@pytest.mark.parametrize("arm", ["tuned", "scratch"])
def test_untrained_rows_come_back_decayed(finished, arm):
    start, end = (
        jaxfourier.load(finished[1], arm, 1, step).number_embedding(spaced=True) for step in (0, 10)
    )
    decay = np.prod(1 - 0.01 * 1e-2 * (1 - np.arange(10) / 10))
    np.testing.assert_allclose(end[13:], start[13:] * decay, rtol=1e-6)
    assert np.abs(end[:13] - start[:13]).max(axis=1).min() > 1e-3


@pytest.mark.parametrize("head", ["numbers", "vocabulary"])
def test_a_loaded_model_has_the_test_scores_of_its_run(tiny_gpt2, tmp_path, head):
    changes = {"train": {"head": head, "epochs": 10}, "task": {"max_operand": 20}}
    study = write_study(tmp_path / "study.toml", tiny_gpt2, **changes)
    [run] = jaxfourier.sweep(study, tmp_path / "out", report=False)["runs"]

    test = jaxfourier.dataset(study, "test")
    logits = jaxfourier.load(tmp_path / "out").logits(test.tokens)
    logits = logits[np.arange(len(test)), test.lengths - 1]
    number_ids = np.array([tiny_tokenizer().token_to_id(str(n)) for n in range(81)])
    labels = number_ids[test.answers]
    if head == "numbers":
        logits, labels = logits[:, number_ids], test.answers
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(labels).long())
    assert run["test_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert run["test_accuracy"] == pytest.approx((logits.argmax(-1) == labels).mean())


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({}, "tuned/seed-0, tuned/seed-1, scratch/seed-0, scratch/seed-1"),
        ({"arm": "scrach"}, "Did you mean 'scratch'"),
        ({"seed": 9}, "The folder has: tuned/seed-0"),
        ({"arm": "tuned", "seed": 0, "step": 3}, r"Saved steps: \[0, 10\]"),
        ({"revision": "main"}, "only Hugging Face models"),
    ],
)
def test_a_bad_choice_lists_the_valid_ones(finished, choice, message):
    with pytest.raises(InputError, match=message):
        jaxfourier.load(finished[1], **choice)


def test_a_hub_name_is_no_run_even_inside_a_run_folder(finished, monkeypatch):
    monkeypatch.chdir(finished[1])
    with pytest.raises(InputError, match="neither a run folder nor a weights file"):
        jaxfourier.circuit("openai-community/gpt2")


def test_other_bad_sources(finished, tiny_gpt2, tmp_path):
    with pytest.raises(InputError, match="no arm, seed or step"):
        jaxfourier.load(tiny_gpt2, seed=0)
    with pytest.raises(InputError, match="outside its run folder"):
        jaxfourier.load(shutil.copytree(finished[1] / "tuned/seed-0", tmp_path / "seed-0"))
    with pytest.raises(InputError, match="remote path"):
        jaxfourier.load("s3://bucket/run")


def test_what_is_no_source_is_told_what_to_give(finished):
    with pytest.raises(InputError, match=r"Give .*seed-0 and step 10"):
        jaxfourier.load(finished[1] / "tuned/seed-0/checkpoints/10")
    with pytest.raises(InputError, match="one path or name"):
        jaxfourier.embeddings(["a", "b"])


def test_a_damaged_seed_does_not_cost_the_others_their_analysis(finished, tmp_path, caplog):
    out = shutil.copytree(finished[1], tmp_path / "out")
    shutil.rmtree(out / "tuned/seed-0/checkpoints/10/weights")
    [arm] = jaxfourier.analyze(out, only="errors", arm="tuned")["errors"]["arms"]
    assert [seed["seed"] for seed in arm["seeds"]] == [1]
    assert "Left out" in caplog.text


def test_examples_are_the_prompts_that_the_run_was_scored_on(finished):
    subject = jaxfourier.load(finished[1], "tuned", 0)
    prompts, answers = jaxfourier.examples(subject)
    loss = torch.nn.functional.cross_entropy(
        torch.from_numpy(subject.number_logits(prompts)), torch.from_numpy(answers).long()
    )
    assert float(loss) == pytest.approx(
        jaxfourier.status(finished[1])["runs"][0]["test_loss"], 1e-5
    )
    assert not set(prompts) & set(jaxfourier.examples(subject, split="train")[0])


def test_a_damaged_seed_does_not_cost_the_others_their_report(finished, tmp_path):
    out = shutil.copytree(finished[1], tmp_path / "out")
    for run in ("tuned/seed-0", "scratch/seed-0", "scratch/seed-1"):
        shutil.rmtree(out / run / "checkpoints/10/weights")
    jaxfourier.rebuild_report(out)
    assert (out / "report.html").read_text().count("Left out: ") == 3
    for name in ("errors", "clusters"):
        [arm] = json.loads((out / f"results/{name}.json").read_text())["arms"]
        assert [run["name"] for run in arm["seeds"]] == ["tuned/seed-1"]

    # Once they are restored, the summary is the same, and the report must not stay.
    shutil.copytree(finished[1], out, dirs_exist_ok=True, ignore=shutil.ignore_patterns("report*"))
    with mock.patch.object(sweeping, "_write_unless_current") as write:
        jaxfourier.sweep(finished[0], out)
    write.assert_called_once()
