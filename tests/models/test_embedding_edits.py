from dataclasses import replace

import numpy as np
import pytest

import jaxfourier
from jaxfourier import InputError
from jaxfourier.config.settings import EmbeddingEdit
from jaxfourier.config.study import parse_study
from jaxfourier.config.study_file import read_study
from jaxfourier.models.embedding.edits import EditScope, apply_edits
from jaxfourier.training.setup.arm_spec import arm_specs
from tests.support import NUMBER_IDS, prepare, save_tiny, study_table, write_study

IDS = np.random.default_rng(0).permutation(150)
TOKENS = {"bare": IDS[:80], "spaced": IDS[80:120]}
START = np.random.default_rng(1).normal(0.3, 1, (150, 12)).astype(np.float32)


def edited(*edits, seed=0, tokens=TOKENS, **arrays):
    edits = [EmbeddingEdit(**edit) for edit in edits]
    weights, effects = apply_edits({"embedding": START}, EditScope(tokens), edits, arrays, seed)
    return weights["embedding"], effects


def spectrum(rows):
    return np.linalg.norm(np.fft.rfft(rows.astype(float), axis=0), axis=1)


def periods_in(rows):
    magnitudes = spectrum(rows)[1:]
    return {round(len(rows) / (k + 1), 2) for k in np.flatnonzero(magnitudes > 1e-4)}


@pytest.mark.parametrize(
    ("edits", "left"),
    [
        ([{"keep": [10, 2]}], {10, 2}),
        ([{"keep": "modular"}, {"remove": 5}], {10, 3.33, 2.5, 2}),
        ([{"remove": "high", "sparing": [2.5]}, {"remove": "low"}], {2.5}),
        ([{"sinusoids": [20, 2]}], {20, 2}),
    ],
)
def test_edits_compose_on_both_forms_and_restore_the_norm(edits, left):
    embedding, _ = edited(*edits)
    for ids in TOKENS.values():
        assert periods_in(embedding[ids]) == left
        assert np.linalg.norm(embedding[ids]) == pytest.approx(np.linalg.norm(START[ids]))
    np.testing.assert_array_equal(embedding[IDS[120:]], START[IDS[120:]])


def test_the_energy_removed_is_what_the_rows_lost():
    embedding, [effect] = edited({"remove": "modular", "restore_norm": False, "tokens": "spaced"})
    before, after = (rows[TOKENS["spaced"]].var(axis=0).sum() for rows in (START, embedding))
    assert (effect.tokens, effect.energy_removed) == ("spaced", pytest.approx(1 - after / before))
    np.testing.assert_array_equal(embedding[TOKENS["bare"]], START[TOKENS["bare"]])


def test_a_shuffle_keeps_the_rows_and_follows_the_seed():
    one, again, other = (edited({"shuffle": True}, seed=at)[0][TOKENS["bare"]] for at in (0, 0, 1))
    np.testing.assert_allclose(np.sort(one, axis=0), np.sort(START[TOKENS["bare"]], axis=0), 1e-5)
    np.testing.assert_array_equal(one, again)
    assert (one == other).all(axis=1).mean() < 0.1


def test_norms_are_matched_row_by_row():
    def norms(target):
        embedding, _ = edited({"sinusoids": [7.5]}, {"match_norms": target})
        return np.linalg.norm(embedding[TOKENS["bare"]], axis=1)

    start = np.linalg.norm(START[TOKENS["bare"]], axis=1)
    np.testing.assert_allclose(norms("start"), start, rtol=1e-5)
    np.testing.assert_allclose(norms("equal"), np.sqrt(np.mean(start**2)), rtol=1e-5)


def test_an_array_reaches_the_checkpoint_and_may_not_change(tiny_gpt2, tmp_path):
    own, path, out = START[:90, :8].repeat(2, axis=1), tmp_path / "own.npy", tmp_path / "out"
    np.save(path, own)
    changes = {
        "task": {"min_operand": 5, "max_operand": 20},
        "embedding": {"frozen": True, "edits": [{"array": str(path), "restore_norm": False}]},
    }
    study = write_study(tmp_path / "study.toml", tiny_gpt2, **changes)
    jaxfourier.sweep(study, out, report=False)
    subject, base = jaxfourier.load(out), jaxfourier.load(tiny_gpt2)
    np.testing.assert_array_equal(subject.number_embedding()[:80], own[:80])
    np.testing.assert_array_equal(subject.number_embedding()[80], base.number_embedding()[80])
    # Also the spaced rows that no prompt has.
    np.testing.assert_array_equal(subject.number_embedding(spaced=True)[:21], own[:21])

    np.save(path, 2 * own)
    with pytest.raises(InputError, match="another array"):
        jaxfourier.sweep(study, out, overrides={"seeds": [0, 1]}, report=False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (np.array([{}]), "cannot read the array"),
        (np.ones((80, 3)), r"shape \(80, 3\).*width 16"),
        (np.full((80, 16), np.nan), "finite"),
        (np.ones((80, 16)), "all numbers alike"),
    ],
)
def test_refuses_an_array_that_cannot_work(tiny_gpt2, tmp_path, content, message):
    if content is not None:
        np.save(tmp_path / "own.npy", content)
    with pytest.raises(InputError, match=message):
        prepare(
            tiny_gpt2, embedding={"edits": [{"array": str(tmp_path / "own.npy")}]}
        ).initial.of_seed(0)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({}, "exactly one of"),
        ({"remove": "low", "shuffle": True}, "exactly one of"),
        ({"keep": "low", "sparing": [5]}, "sparing goes with remove"),
        ({"remove": [1]}, "periods from 2 up"),
        ({"remve": "low"}, "Did you mean 'remove'"),
        ({"remove": "modulo"}, "no band 'modulo'"),
        ({"remove": [8]}, "spaced tokens: Period 8 is not on a bin"),
    ],
    ids=str,
)
def test_refuses_a_bad_edit(tiny_gpt2, edit, message):
    with pytest.raises(InputError, match=message):
        prepare(tiny_gpt2, embedding={"edits": [edit]})


@pytest.mark.parametrize("weights", ["random", "pretrained"])
def test_edits_reach_an_untied_head(tmp_path, weights):
    save_tiny(tmp_path, "gpt_neox")
    edits = [{"keep": [5, 2]}]
    arm = prepare(tmp_path, model={"weights": weights}, embedding={"edits": edits})
    assert periods_in(arm.initial.of_seed(0)["head"][:80]) == {5, 2}
    assert [effect.tokens for effect in arm.initial.edit_effects] == ["spaced", "head"]


def builtin(edits=(), begun=None, **task):
    table = {"model": {"base": "builtin", "width": 8}, "embedding": {"edits": list(edits)}}
    table["task"] = {"templates": ["Calculate {a} + {b}."], "max_operand": 48} | task
    [arm] = arm_specs(parse_study(table).arms, begun and {"main": begun})
    return arm


def unchanged_operands(arm):
    start, rows = (each.initial.token_rows(0)[0]["embedding"] for each in (builtin(), arm))
    ids = arm.base.tokenizer.spaced_number_ids[arm.settings.task.operand_range]
    return np.flatnonzero(np.isclose(start[ids], rows[ids], atol=1e-7).all(axis=1)).tolist()


@pytest.mark.parametrize("max_operand", [5, 48])
@pytest.mark.parametrize(
    "edit", [{"shuffle": True}, {"remove": 2}, {"keep": [5]}, {"sinusoids": [7]}], ids=str
)
def test_an_edit_reaches_every_operand(edit, max_operand):
    assert (
        unchanged_operands(builtin([edit | {"restore_norm": False}], max_operand=max_operand)) == []
    )


def test_the_rows_after_the_first_n_are_filtered_too():
    ids = IDS[:49]
    embedding, _ = edited({"keep": [5], "restore_norm": False}, tokens={"spaced": ids})
    assert periods_in(embedding[ids[:40]]) == {5}
    np.testing.assert_allclose(embedding[ids[45:]], embedding[ids[40:44]], atol=1e-6)
    assert np.ptp(embedding[ids[40:]], axis=0).min() > 0.01


def test_an_arm_that_was_begun_with_partial_edits_goes_on_with_them(caplog):
    edits = [{"shuffle": True}]
    record = replace(builtin(edits).record, edits_reach_all=False)
    arm = builtin(edits, record)
    assert arm.record == record and "goes on as it was begun" in caplog.text
    assert set(unchanged_operands(arm)) >= set(range(40, 49))
    start, rows = (each.initial.token_rows(0)[0]["embedding"] for each in (builtin(), arm))
    ids, order = arm.edit_scope.tokens["spaced"], np.random.RandomState([0, 3, 0]).permutation(40)
    np.testing.assert_allclose(rows[ids], start[ids][order], atol=1e-7)


@pytest.mark.parametrize(
    ("edit", "task", "message"),
    [
        ({"remove": 5, "tokens": "spaced"}, {"templates": ["{a},{b}+"]}, "no prompt .* spaced"),
        ({"remove": 5, "sparing": "modular"}, {}, "removes no component"),
        ({"match_norms": "start"}, {}, "goes after the edits"),
    ],
)
def test_an_edit_that_would_change_nothing_is_refused(edit, task, message):
    with pytest.raises(InputError, match=message):
        builtin([edit], **task)


def test_an_operand_of_several_tokens_is_refused(tiny_gpt2):
    task = {"name": "multiplication", "templates": ["Put {a} {b}"], "max_operand": 45}
    with pytest.raises(InputError, match="cannot reach the operand 41"):
        prepare(tiny_gpt2, task=task, embedding={"edits": [{"shuffle": True}]})


def test_no_energy_is_reported_for_rows_that_the_task_does_not_use():
    effects = builtin([{"remove": 5}], templates=["{a},{b}+"]).initial.edit_effects
    assert [effect.tokens for effect in effects] == ["bare"]


def test_a_saved_study_and_a_grid_keep_their_edits(tiny_gpt2):
    grid = {"embedding.edits": [[], [{"remove": [10]}], [{"shuffle": True, "tokens": "bare"}]]}
    study = parse_study(study_table(tiny_gpt2, grid=grid))
    assert parse_study(study.to_table()).arms == study.arms
    plain, removed, _ = (arm.initial.token_rows(0)[0]["embedding"] for arm in arm_specs(study.arms))
    assert periods_in(plain[NUMBER_IDS[:80]]) - periods_in(removed[NUMBER_IDS[:80]]) == {10}


@pytest.mark.download
def test_desk_causal_removes_the_known_shares_of_gpt2s_energy():
    arms = read_study("desk-causal").select(["modular-removed", "other-removed"])
    shares = [at.energy_removed for arm in arm_specs(arms) for at in arm.initial.edit_effects]
    assert shares == pytest.approx([0.14, 0.18, 0.26, 0.16], abs=0.005)
