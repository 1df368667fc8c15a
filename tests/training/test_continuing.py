"""Runs that are made longer, and runs that start from other runs."""

import json
import shlex
import shutil
from functools import partial
from unittest import mock

import numpy as np
import pytest

import jaxfourier
from jaxfourier.config.study import parse_study
from jaxfourier.config.study_file import read_study
from jaxfourier.runs.differences import differences, way_out
from jaxfourier.runs.lineage.parents import with_inherited_keys
from jaxfourier.training.loop import train_loop as loop
from jaxfourier.training.setup.arm_spec import arm_specs
from tests.support import (
    invoke,
    prepare,
    read_checkpoint,
    read_json,
    read_log,
    rewind,
    study_table,
    write_study,
)

sweep = partial(jaxfourier.sweep, report=False)


def weights(*where, **which):
    return {key: np.array(it) for key, it in jaxfourier.load(*where, **which).weights.items()}


def change_outcome(run, **changes):
    path = run / "outcome.json"
    path.write_text(json.dumps(read_json(path) | changes))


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
    short = shutil.copytree(tmp_path / "grown/main/seed-0", tmp_path / "short")
    assert sweep(study, tmp_path / "grown", overrides=more) == expected
    np.testing.assert_equal(weights(tmp_path / "grown", step=10), published)
    long, grown = (tmp_path / name / "main/seed-0" for name in ("long", "grown"))
    np.testing.assert_equal(read_checkpoint(grown, 20), read_checkpoint(long, 20))
    for log in ("metrics", "dynamics"):
        assert read_log(grown, log) == read_log(long, log)
    with pytest.raises(jaxfourier.InputError, match=r"train\.epochs: 4 in the folder, 2 given"):
        sweep(study, tmp_path / "grown")

    shutil.rmtree(grown)  # A copy from before the study grew is put back.
    shutil.copytree(short, grown)
    assert jaxfourier.status(tmp_path / "grown")["runs"][0]["status"] == "unfinished"
    with pytest.raises(jaxfourier.InputError, match="not finished"):
        prepare(tmp_path / "grown")
    assert sweep(study, tmp_path / "grown", overrides=more) == expected


def test_a_run_that_grows_alone_keeps_the_layout_that_it_was_begun_in(tiny_gpt2, tmp_path):
    train = {"schedule": "constant", "eval_every_steps": 4, "warmup_steps": 2, "epochs": 4}
    study = write_study(tmp_path / "study.toml", tiny_gpt2, train=train, seeds=[0, 1])
    sweep(study, tmp_path / "long")
    sweep(study, tmp_path / "grown", overrides={"train.epochs": 2})
    change_outcome(tmp_path / "grown/main/seed-1", status="failed", error="As if it had diverged")
    with mock.patch.object(loop, "Ensemble", wraps=loop.Ensemble) as made:
        sweep(study, tmp_path / "grown")
    assert made.call_args.args[1].run == 2
    assert read_log(tmp_path / "grown/main/seed-0") == read_log(tmp_path / "long/main/seed-0")


@pytest.mark.parametrize("step", [5, 15])
def test_a_run_of_another_length_on_a_falling_rate_is_from_another_study(parent, step):
    change_outcome(parent / "tuned/seed-0", step=step)
    [row, *_] = jaxfourier.status(parent)["runs"]
    assert row["status"] == "damaged" and "comes from another study" in row["error"]


def test_on_a_falling_rate_the_refusal_has_a_command_that_goes_on(tiny_gpt2, tmp_path, caplog):
    changes = {"grid": {"train": {"lr": [0.01]}}, "embedding": {"source": "random"}}
    study = write_study(tmp_path / "study.toml", tiny_gpt2, **changes, train={"warmup_steps": 8})
    sweep(study, tmp_path / "a run")
    with pytest.raises(jaxfourier.InputError) as refusal:
        sweep(study, tmp_path / "a run", overrides={"train.epochs": 3})
    command = shlex.split(str(refusal.value).splitlines()[-1])
    assert invoke(*command[1:], "--no-report").exit_code == 0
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


@pytest.mark.parametrize("base", ["arms.p", "run/p", "./run/p/seed-0"])
def test_an_arm_cannot_grow_once_another_has_taken_its_last_step(tmp_path, monkeypatch, base):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "run"

    def study(epochs, has_child=True, **model):
        arms = {"p": {}} | ({"c": {"model": {"base": base, **model}}} if has_child else {})
        return parse_study({"train": {"schedule": "constant", "epochs": epochs}, "arms": arms})

    refusal = ["train.epochs: 2 in the folder, 4 given (in p)"]
    assert differences(folder, study(2), study(4)) == refusal
    assert "c has started from the last step of p" in way_out(folder, study(2), study(4))
    assert not differences(folder, study(2, step=5), study(4, step=5))
    # A new child waits for its parent only if it names that as an arm.
    assert differences(folder, study(2, False), study(4)) == refusal * (base != "arms.p")


def test_a_child_keeps_to_the_step_that_its_parent_had_when_it_was_planned(parent):
    planned = prepare(parent / "tuned").lineage.parents()["model.base"]
    (parent / "tuned/seed-0/outcome.json").unlink()  # As when another sweep makes it longer.
    assert planned.checkpoint_for(0)[1] == 10


def test_a_long_chain_of_parents_is_planned_with_one_ancestor_for_each_task(tiny_gpt2):
    def chain(length):
        starts = (f"arms.a{number}" for number in range(length - 1))
        links = [{"model": {"base": name}, "embedding": {"source": name}} for name in starts]
        return {f"a{number}": link for number, link in enumerate([{}, *links])}

    assert len(parse_study({"arms": chain(1_000)}).stages(["a999"])) == 1_000
    last = specs_of(tiny_gpt2, arms=chain(30))[-1]
    assert [ancestor["name"] for ancestor in last.lineage.ancestors] == ["a28"]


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

    for seed in (0, 1):
        rewind(child / f"main/seed-{seed}", 5)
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
    assert "its parent was trained on" in invoke("status", child).stdout

    flattered = shutil.copytree(child, tmp_path / "flattered")
    change_outcome(flattered / "main/seed-0", test_accuracy=0.745, clean_test_accuracy=0.5)
    assert jaxfourier.compare(flattered)["arms"][0]["test_accuracy"]["mean"] == 0.5
    assert jaxfourier.results(flattered).test_accuracy.tolist() == [0.5]
    for command in ("status", "compare"):
        text = invoke(command, flattered).stdout
        assert "50.0" in text and "74.5" not in text

    scores = jaxfourier.analyze(child, only="errors")["errors"]["arms"][0]["scores"]
    assert scores["leaked_prompts"] == run["leaked_test_prompts"]

    jaxfourier.export(child, tmp_path / "exported")
    for base in (child, tmp_path / "exported"):  # Only the grandparent has seen these.
        assert prepare(base, task=task).loader.leaked.sum() == run["leaked_test_prompts"]
    unstated = read_study(study, {"model": {"base": str(tmp_path / "exported"), "weights": None}})
    assert with_inherited_keys(unstated, None).arms["main"].model.weights == "pretrained"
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


def test_identical_seeds_are_one_run(parent):
    shutil.rmtree(parent / "tuned/seed-1")
    shutil.copytree(parent / "tuned/seed-0", parent / "tuned/seed-1")
    tuned, scratch = jaxfourier.compare(parent)["arms"]
    assert (tuned["finished"], tuned["distinct_runs"], scratch["distinct_runs"]) == (2, 1, 2)
    assert tuned["val_accuracy"]["deviation"] is tuned["test_accuracy"]["low"] is None
    assert scratch["paired_seeds"] == 2  # The other arm's seeds do differ.
    assert "its 2 seeds are 1 run" in invoke("compare", parent).stdout
    arms = jaxfourier.analyze(parent, only="errors")["errors"]["arms"]
    assert [len(arm["compared"]) for arm in arms] == [1, 2]
