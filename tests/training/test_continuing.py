"""Runs that are made longer, and runs that start from other runs."""

import json
import shlex
import shutil
from functools import partial
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

import jaxfourier
from jaxfourier.cli.commands import app
from jaxfourier.config.study import parse_study
from jaxfourier.runs.differences import differences, way_out
from jaxfourier.runs.folder import RunFolder
from jaxfourier.training.arm_spec import arm_specs
from tests.support import prepare, study_table, write_study

sweep = partial(jaxfourier.sweep, report=False)


def weights(*where, **which):
    return {key: np.array(it) for key, it in jaxfourier.load(*where, **which).weights.items()}


def specs_of(base, **changes):
    return arm_specs(parse_study(study_table(base, **changes)).arms)


@pytest.fixture
def parent(finished, tmp_path):
    return shutil.copytree(finished[1], tmp_path / "parent")


def test_more_epochs_at_a_constant_rate_equal_a_run_that_was_long(tiny_gpt2, tmp_path):
    train = {"schedule": "constant", "eval_every_steps": 4, "warmup_steps": 2}
    study, more = write_study(tmp_path / "study.toml", tiny_gpt2, train=train), {"train.epochs": 4}
    expected = sweep(study, tmp_path / "long", overrides=more)
    assert sweep(study, tmp_path / "grown")["runs"][0]["step"] == 10  # Between two validations.
    published = weights(tmp_path / "grown")
    assert sweep(study, tmp_path / "grown", overrides=more) == expected
    np.testing.assert_equal(weights(tmp_path / "grown", step=10), published)
    long, grown = (RunFolder(tmp_path / name).run("main", 0) for name in ("long", "grown"))
    np.testing.assert_equal(grown.checkpoints.restore(20), long.checkpoints.restore(20))
    assert (grown.metrics(), grown.dynamics()) == (long.metrics(), long.dynamics())
    with pytest.raises(jaxfourier.InputError, match=r"train\.epochs: 4 in the folder, 2 given"):
        sweep(study, tmp_path / "grown")


def test_on_a_falling_rate_the_refusal_has_a_command_that_goes_on(tiny_gpt2, tmp_path, caplog):
    changes = {"grid": {"train": {"lr": [0.01]}}, "embedding": {"source": "random"}}
    study = write_study(tmp_path / "study.toml", tiny_gpt2, **changes, train={"warmup_steps": 8})
    sweep(study, tmp_path / "a run")
    with pytest.raises(jaxfourier.InputError) as refusal:
        sweep(study, tmp_path / "a run", overrides={"train.epochs": 3})
    command = shlex.split(str(refusal.value).splitlines()[-1])
    assert CliRunner().invoke(app, [*command[1:], "--no-report"]).exit_code == 0
    child = tmp_path / "a run-continued"
    np.testing.assert_equal(weights(child, step=0), weights(tmp_path / "a run"))
    assert jaxfourier.status(child)["runs"][0]["step"] == 5
    assert "WARNING" not in caplog.text


def test_with_your_own_optimiser_the_way_on_is_a_call(tmp_path):
    held, given = (
        parse_study({"train": {"optimizer": "custom", "epochs": epochs}}) for epochs in (2, 3)
    )
    call = way_out(tmp_path, held, given).splitlines()[-1].strip()
    eval(call, {"jaxfourier": (library := mock.Mock()), "factory": "own"})
    options = library.sweep.call_args.kwargs
    assert (options["optimizer"], options["overrides"]["arms.main.train.epochs"]) == ("own", 1)


def test_an_arm_cannot_grow_once_another_has_taken_its_last_step(tmp_path):
    def study(epochs, **model):
        arms = {"p": {}, "c": {"model": {"base": "arms.p", **model}}}
        return parse_study({"train": {"schedule": "constant", "epochs": epochs}, "arms": arms})

    assert differences(study(2), study(4)) == ["train.epochs: 2 in the folder, 4 given (in p)"]
    assert "c has started from the last step of p" in way_out(tmp_path, study(2), study(4))
    assert not differences(study(2, step=5), study(4, step=5))


def test_seed_n_starts_from_seed_n_and_the_child_needs_no_parent(parent, tmp_path):
    model, child = {"base": str(parent / "scratch")}, tmp_path / "child"
    study = write_study(tmp_path / "s.toml", "", seeds=[0, 1], checkpoints={"keep_every_steps": 5})
    given = {"model": model, "model.weights": None}
    summary = sweep(study, child, overrides=given)
    expected = [weights(parent, "scratch", seed) for seed in (0, 1)]
    manifest = json.loads((parent / "manifest.json").read_text())
    manifest["study"]["arms"]["scratch"]["task"]["data_seed"] = 1  # As if trained again.
    (parent / "manifest.json").write_text(json.dumps(manifest))
    shutil.rmtree(shutil.copytree(child, other := tmp_path / "other") / "main/seed-1")
    with pytest.raises(jaxfourier.InputError, match=r"changed .* task.data_seed was 0, and is 1"):
        sweep(study, other, overrides=given)
    shutil.rmtree(parent)
    for seed in (0, 1):
        np.testing.assert_equal(weights(child, seed=seed, step=0), expected[seed])
    record = json.loads((child / "main/seed-1/parent.json").read_text())["model.base"]
    assert (record["run"], record["step"]) == (str(parent / "scratch/seed-1"), 10)
    assert not any(run["leaked_test_prompts"] for run in summary["runs"])

    for run in RunFolder(child).runs():
        run.outcome_file.unlink()
        run.checkpoints.keep_only({0, 5})
    assert sweep(study, child, overrides=given) == summary
    with pytest.raises(jaxfourier.InputError, match="is gone, and a run that starts anew needs"):
        sweep(study, child, overrides=given | {"seeds": [0, 1, 2]})


def test_a_leak_is_named_and_the_clean_part_is_scored(parent, tmp_path, caplog):
    first, child = jaxfourier.load(parent, "tuned", 0), tmp_path / "child"
    task = {"max_operand": 20, "data_seed": 1, "order": "either"}
    study = write_study(tmp_path / "study.toml", parent / "tuned", task=task)
    [run] = jaxfourier.sweep(study, child)["runs"]

    def operands(prompt):
        return frozenset(word.strip(".?") for word in prompt.split() if word[0].isdigit())

    subject, seen = jaxfourier.load(child), jaxfourier.examples(first, split="train")[0]
    prompts, answers = jaxfourier.examples(subject)
    is_clean = np.array([operands(prompt) not in map(operands, seen) for prompt in prompts])
    right = subject.number_logits(prompts).argmax(axis=1) == answers
    assert 0 < run["leaked_test_prompts"] == (~is_clean).sum() < len(prompts)
    assert run["clean_test_accuracy"] == pytest.approx(right[is_clean].mean())
    warning = f"a leak: {run['leaked_test_prompts']} of its {len(prompts)} test prompts"
    assert warning in caplog.text
    assert "main has a leak" in (child / "report.html").read_text("utf-8")
    assert "its parent was trained on" in CliRunner().invoke(app, ["status", str(child)]).stdout

    scores = jaxfourier.analyze(child, only="errors")["errors"]["arms"][0]["scores"]
    assert scores["leaked_prompts"] == run["leaked_test_prompts"]

    jaxfourier.export(child, tmp_path / "exported")
    for base in (child, tmp_path / "exported"):  # Only the grandparent has seen these.
        assert prepare(base, task=task).loader.leaked.sum() == run["leaked_test_prompts"]
    assert not prepare(
        child, task=task | {"name": "subtraction", "order": None}
    ).loader.leaked.any()


def test_a_mirrored_difference_is_a_leak(tiny_gpt2):
    task = {"name": "subtraction", "order": "either", "number_tokens": 1, "data_seed": 0}
    arms = {"p": {}, "c": {"model": {"base": "arms.p"}, "task": {"data_seed": 1}}}
    first, second = (arm.loader for arm in specs_of(tiny_gpt2, task=task, arms=arms))
    seen = list(map(sorted, first.dataset.train.operands.tolist()))
    asked = second.dataset.test.operands.tolist()
    assert second.leaked.tolist() == [sorted(pair) in seen for pair in asked]


FROM_P = {"base": "arms.p", "weights": "pretrained"}


@pytest.mark.parametrize(
    ("child", "warning"),
    [
        ({"model": FROM_P}, None),
        ({"embedding": {"source": "arms.p"}, "task": {"name": "subtraction"}}, None),
        ({"model": {"base": "arms.p"}}, "takes none of the weights of p"),
        ({"model": FROM_P, "task": {"number_tokens": 1}}, "as task.number_tokens = null writes"),
        # Its operands 13 and 14, and its answers 25 to 28.
        ({"embedding": {"source": "arms.p"}, "task": {"max_operand": 14}}, "6 of the number"),
    ],
)
def test_a_start_that_is_hardly_meant_draws_a_warning(tiny_gpt2, caplog, child, warning):
    specs_of(tiny_gpt2, model={"weights": "random"}, arms={"p": {}, "c": child})
    doubts = [text for text in caplog.messages if "a leak" not in text]
    assert [warning in text for text in doubts] == [True] * bool(warning)


def test_a_child_in_a_grid_starts_from_its_parents_point_of_the_same_values():
    own = {"model": {"base": "arms.p"}, "grid": {"train": {"epochs": [1]}}}
    study = parse_study({"grid": {"train": {"lr": [1, 2]}}, "arms": {"p": {}, "c": own}})
    assert study.arms["c_epochs-1_lr-2"].siblings == ["p_lr-2"]
    arms = {"p": {"grid": {"train": {"lr": [1, 2]}}}, "c": own}
    with pytest.raises(jaxfourier.InputError, match="one of its points, such as 'p_lr-1'"):
        parse_study({"arms": arms}).stages(None)


def test_an_arm_takes_the_number_embedding_of_another_arm(tiny_gpt2, tmp_path):
    taken = {"embedding": {"source": "arms.first", "frozen": True}, "task": {"name": "subtraction"}}
    model = {"weights": "random"}
    study = write_study(tmp_path / "s.toml", tiny_gpt2, model=model, arms={"b": taken, "first": {}})
    assert len(jaxfourier.plan(study, arms="b")["groups"]) == 2
    sweep(study, out := tmp_path / "out", arms="b")
    child, donor, fresh = (jaxfourier.load(out, *it) for it in (["b"], ["first"], ["first", 0, 0]))
    np.testing.assert_array_equal(child.number_embedding(), donor.number_embedding())
    np.testing.assert_array_equal(*(it.number_embedding(spaced=True) for it in (child, donor)))
    word = child.encode("What")
    np.testing.assert_array_equal(
        *(np.array(it.weights["embedding"])[word] for it in (child, fresh))
    )
    prompts, answers = jaxfourier.examples(child, split="train")
    pairs = [[int(w.strip(".?")) for w in text.split() if w[0].isdigit()] for text in prompts]
    assert [a - b for a, b in pairs] == answers.tolist() and answers.min() == 0


def test_a_modular_run_is_a_base_at_a_step(grokked):
    given = {"model.base": str(grokked / "groks/seed-1"), "model.step": 200, "task.modulus": 29}
    [group] = jaxfourier.plan("grokking", overrides=given)["groups"]
    assert group["parameters"] == sum(map(np.size, weights(grokked, "groks", 1).values()))
    with pytest.raises(jaxfourier.InputError, match=r"are for task.modulus = 29"):
        jaxfourier.plan("grokking", overrides=given | {"task.modulus": 31})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.base": "{}"}, "has the arms tuned, scratch. Name one"),
        ({"model.base": "{}/tuned", "seeds": [2]}, r"which has only \[0, 1\]"),
        ({"model.base": "{}/tuned", "model.step": 3}, r"no checkpoint at step 3. Saved"),
        ({"model.base": "{}/tuned", "model.revision": "main"}, "Use model.step"),
        ({"model.step": 3}, "model.step is for a run"),
        ({"embedding.source": "pretraned"}, "Did you mean 'pretrained'"),
        ({"embedding.source": "runs/none"}, "is none of these"),
        ({"embedding.source": "{}/tuned", "model": {"weights": "random", "width": 8}}, "width 16"),
        ({"arms": {"p": {}, "c": {"model": FROM_P | {"step": 3}}}}, "will keep no checkpoint at"),
        ({"model.base": "arms.main"}, "starts from itself"),
        ({"model.base": "arms.mian"}, "Did you mean 'main'"),
        ({"task": {"name": "subtraction", "order": "both"}}, "negative differences"),
    ],
)
def test_refusals_come_before_anything_is_written(finished, tiny_gpt2, tmp_path, changes, message):
    given = {k: v.format(finished[1]) if isinstance(v, str) else v for k, v in changes.items()}
    with pytest.raises(jaxfourier.InputError, match=message):
        sweep(write_study(tmp_path / "study.toml", tiny_gpt2), tmp_path / "out", overrides=given)
    assert not (tmp_path / "out").exists()


def test_an_unfinished_parent_needs_a_step(parent):
    (parent / "tuned/seed-0/outcome.json").unlink()
    with pytest.raises(jaxfourier.InputError, match=r"not finished.* model.step: \[0, 10\]"):
        prepare(parent / "tuned")
