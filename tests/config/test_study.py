import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w

import jaxfourier
from jaxfourier import InputError
from jaxfourier.config.study import parse_study
from jaxfourier.config.study_file import parse_assignment, preset_names, preset_text, read_study


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.epoch=3", "train.epoch: unknown key. Did you mean 'train.epochs'?"),
        ("trian.lr=3", "Did you mean 'train'?"),
        ("train.learning_rate=1", "Did you mean 'train.lr'?"),
        ("lr=1", "Did you mean 'train.lr'?"),
        ("model.dropout=0.1", "Did you mean 'train.dropout'?"),
        ("train.zzz=1", "Choose from: epochs, batch_size"),
        ("arms.scratch.train.lrr=1", "arms.scratch.train.lrr: unknown key"),
        ("arms.scrach.train.lr=1", "Did you mean 'scratch'?"),
        ("arms.scratchh.train.lr=1", "Did you mean 'scratch'?"),
        ("train.lr=-1", "train.lr: should be greater than 0; got -1"),
        ("train.lr=nan", "train.lr: should be a finite number"),
        ("train.epochs=2.5", "train.epochs: should be a valid integer"),
        ("train.epochs=true", "train.epochs: should be a valid integer"),
        ("train.head=all", "'vocabulary' or 'numbers'"),
        ("train.dropout=1", "less than 1"),
        ("train=3", "train: should be a table"),
        ("train.lr.x=3", "lr is a value"),
        ("seeds=[1,1]", "repeated"),
        ("seeds=[]", "at least 1 item"),
        ("seeds=5", "valid list"),
        ("task.templates=['{a}']", "both {a} and {b}"),
        ("task.min_operand=999", "below max_operand"),
        ("task.split.test=0.95", "below 1"),
        ("task.split.held_out=[3]", "held_out needs"),
        ("task.split={by='range', held_out=[3]}", "[first, last]"),
        ("task.split={by='operands', held_out=[300]}", "outside the operands"),
        ("model.weights=pretrained", "no pre-trained weights"),
        ("arms={'../up'={}}", "cannot name a folder"),
        ("arms={figures={}}", "Rename"),
        ("arms={a={}, A={}}", "differ only in case"),
        ("arms=['a']", "one table for each arm"),
        ("format=3", "Upgrade"),
        ("train.lr", "KEY=VALUE"),
    ],
)
def test_a_bad_study_is_explained(assignment, message):
    with pytest.raises(InputError) as error:
        jaxfourier.plan("smoke", overrides=dict([parse_assignment(assignment)]))
    assert message in str(error.value)


def test_overrides_take_the_values_that_scripts_have():
    given = {"seeds": range(2), "train.betas": np.array([0.5, 0.75]), "model.base": Path("here")}
    plain = {"seeds": [0, 1], "train.betas": [0.5, 0.75], "model.base": "here"}
    assert read_study("desk", given) == read_study("desk", plain)


def test_a_table_changes_its_own_keys_alone():
    assert read_study("desk", {"train": {"epochs": 3}}) == read_study("desk", {"train.epochs": 3})
    assert list(read_study("desk", {"arms": {"only": {}}}).arms) == ["only"]
    assert "scratch2" in read_study("desk", {"arms.scratch2.train.lr": 1.0}).arms


def test_all_problems_are_reported_once():
    with pytest.raises(InputError) as error:
        jaxfourier.plan("smoke", overrides={"train.lr": 0, "model.widht": 3})
    assert len(str(error.value).splitlines()) == 3


def test_an_arm_overrides_single_keys_and_says_so(caplog):
    arms = read_study("smoke", {"arms.scratch.train.lr": 0.5, "embedding.frozen": False}).arms
    assert (arms["scratch"].train.lr, arms["frozen"].train.lr) == (0.5, 3e-3)
    assert arms["scratch"].train.batch_size == arms["frozen"].train.batch_size == 32
    assert arms["frozen"].embedding.frozen
    assert "Arm frozen keeps its own embedding.frozen" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_study_saved_on_windows_is_the_same(tmp_path, encoding):
    (tmp_path / "study.toml").write_text(preset_text("desk"), encoding, newline="\r\n")
    assert read_study(tmp_path / "study.toml") == read_study("desk")


def test_unreadable_studies(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'desk'"):
        jaxfourier.plan("dsek")
    with pytest.raises(InputError, match="neither a study file nor a preset"):
        jaxfourier.plan("~nobody-here/study.toml")
    for content, message in (
        (b"\nseeds = [1,,]", "line 2"),
        (b"# caf\xe9", "not UTF-8"),
        (b"", "is empty"),
    ):
        (tmp_path / "study.toml").write_bytes(content)
        with pytest.raises(InputError, match=message):
            jaxfourier.plan(tmp_path / "study.toml")


@pytest.mark.parametrize("name", preset_names())
def test_a_saved_study_reads_back_equal(name):
    study = read_study(name)
    assert parse_study(tomllib.loads(tomli_w.dumps(study.to_table()))) == study


@pytest.mark.parametrize(
    ("preset", "name", "expected"),
    [
        ("gpt2-xl-finetune", "finetune", ("gpt2-xl", "pretrained", "pretrained", 50, 1e-5, 1)),
        ("gpt2-xl-scratch", "scratch", ("gpt2-xl", "random", "random", 500, 1e-4, 1)),
        ("gpt2-small-seeds", "scratch", ("gpt2", "random", "random", 700, 5e-5, 5)),
        ("gpt2-small-seeds", "frozen", ("gpt2", "random", "pretrained", 700, 5e-5, 5)),
    ],
)
def test_the_papers_settings(preset, name, expected):
    arm = read_study(preset).arms[name]
    train, base = arm.train, arm.model.base.removeprefix("openai-community/")
    origin = (base, arm.model.weights, arm.embedding_source)
    assert (*origin, train.epochs, train.lr, len(arm.seeds)) == expected
    assert (train.batch_size, train.schedule, train.warmup_steps) == (16, "linear", 0)
    assert (train.head, train.weight_decay, train.dropout) == ("vocabulary", 0.01, 0.1)
    assert (arm.task.suffix, arm.task.max_operand) == (" Answer: ", 260)
    assert arm.embedding.frozen == (name == "frozen")
    assert (train.precision, train.pack) == ("mixed", True)


def test_desk_is_two_cells_of_the_tuning_grid_on_other_seeds():
    grid = read_study("desk-tuning").arms.values()
    for arm in read_study("desk", {"task.order": "ascending"}).arms.values():
        own = arm.model_dump(exclude={"seeds", "checkpoints", "embedding"})
        [cell] = [
            cell
            for cell in grid
            if cell.model_dump(include=set(own)) == own
            and (cell.embedding_source, cell.embedding.frozen)
            == (arm.embedding_source, arm.embedding.frozen)
        ]
        assert not set(cell.seeds) & set(arm.seeds)


def test_a_table_that_an_arm_overrides_is_told_too(caplog):
    jaxfourier.plan("smoke", overrides={"embedding": {"frozen": False}})
    assert "Arm frozen keeps its own embedding.frozen" in caplog.text


def test_a_rotated_embedding_is_no_pretrained_start():
    [arm] = read_study("gpt2-finetune", {"embedding.source": "pca"}).arms.values()
    assert arm.start == "other"


@pytest.mark.parametrize("word", ["null", "None"])
def test_set_unsets_a_key(word):
    def changed(preset, *keys):
        return read_study(preset, dict(parse_assignment(f"{key}={word}") for key in keys))

    [arm] = changed("grokking", "task.split.train", "train.lr", "model.init_std").arms.values()
    assert (arm.task.split.train, arm.train.lr, arm.model.init_std) == (None, 1e-4, 128**-0.5)
    assert list(changed("desk", "arms.frozen", "description", "grid.train.lr").arms) == ["scratch"]
    assert not changed("desk", "arms.frozen.embedding").arms["frozen"].embedding.frozen
    with pytest.raises(InputError, match=r"train\.lrr: unknown key"):
        changed("desk", "train.lrr")


@pytest.mark.parametrize(
    ("keys", "start"),
    [
        ({"embedding.frozen": True}, "frozen"),
        ({"train.freeze": ["embedding"]}, "frozen"),
        ({"train.freeze": ["embed*"], "embedding.frozen": True}, "frozen"),
        ({"train.freeze": ["embedding", "positions"]}, "other"),
    ],
)
def test_both_ways_to_freeze_the_embedding_are_one_arm_to_the_claims(keys, start):
    table = {"arms": {"a": {}}, "embedding.source": "pca"}
    assert read_study("desk", table | keys).arms["a"].start == start
