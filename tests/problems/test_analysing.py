"""The analyses on the user's problems, against the built-in task and against plain NumPy."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest

import jaxfourier
from jaxfourier import InputError
from tests.analyses.planting import save_embedding
from tests.support import invoke

# The tiny tokenizer has these seven words, which stand in for the weekdays.
WORDS = [" of", " and", " together", " +", " is", " the", " sum"]
ROWS = [
    {
        "prompt": f"What{WORDS[day]} {steps} is",
        "answer": WORDS[(day + steps) % 7],
        "corrupt_prompt": f"What{WORDS[day]} {steps + 1} is",
        "corrupt_answer": WORDS[(day + steps + 1) % 7],
        "steps": steps,
        "<b>$day^$": f"={day}",
    }
    for day, steps in itertools.product(range(7), range(12))
]
TRUTHS = np.array([WORDS.index(row["answer"]) for row in ROWS])


@pytest.fixture(scope="module")
def subject(tiny_gpt2):
    return jaxfourier.load(tiny_gpt2)


@pytest.fixture(scope="module")
def days():
    return jaxfourier.problems(ROWS, classes=WORDS)


@pytest.fixture(scope="module")
def word_ids(subject):
    return [subject.encode(word)[0] for word in WORDS]


def last_logits(subject, prompts, hooks=None):
    return subject.run(prompts, hooks=hooks).logits


@pytest.mark.parametrize("shots", [0, 1])
def test_a_tasks_problems_give_what_the_task_gives(smoke, shots):
    subject = jaxfourier.load(smoke)
    problems = jaxfourier.examples(subject, shots=shots, as_problems=True)
    for analysis in (jaxfourier.logit_lens, jaxfourier.module_spectra, jaxfourier.accuracy_plane):
        frames = analysis(subject, shots=shots), analysis(subject, problems=problems)
        pd.testing.assert_frame_equal(*(result.to_frame() for result in frames))


def test_examples_have_operands_partners_and_every_split(smoke):
    subject = jaxfourier.load(smoke)
    frame = jaxfourier.examples(subject, split="all", as_problems=True).to_frame()
    assert len(frame) == 41 * 42 // 2 and set(frame["split"]) == {"train", "validation", "test"}
    assert set(frame.query("split == 'test'")["prompt"]) == set(jaxfourier.examples(subject)[0])
    assert frame["corrupt_prompt"].notna().all()
    for row in frame.itertuples():
        assert (row.prompt, int(row.answer)) == (f"Calculate {row.a} + {row.b}.", row.a + row.b)
        assert row.corrupt_prompt == f"Calculate {int(row.corrupt_answer) - row.b} + {row.b}."
        assert row.corrupt_answer != row.answer


def test_a_file_of_training_problems_is_a_leak(smoke):
    subject = jaxfourier.load(smoke)
    seen = jaxfourier.examples(subject, split="train", limit=30, as_problems=True)
    rows = [{"prompt": f"{b}+{a}=", "answer": a + b} for a, b in seen.operands.tolist()]
    rows.append({"prompt": "50+50=", "answer": 100})
    [arm] = jaxfourier.analyze(subject, only=["errors"], problems=rows)["errors"]["arms"]
    assert arm["scores"]["leaked_prompts"] == 30


def test_errors_groups_and_the_lens_are_over_the_classes(subject, days, word_ids):
    logits = last_logits(subject, days.prompts)[:, word_ids].astype(float)
    misses = logits.argmax(axis=1) - TRUTHS
    errors = jaxfourier.answer_errors(subject, problems=days)
    assert errors.histogram == dict(
        zip(*np.unique(misses[misses != 0], return_counts=True), strict=True)
    )
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(ROWS)), TRUTHS]
    assert errors.loss == pytest.approx(losses.mean(), rel=1e-5)
    assert errors.multiple_of_10 is None
    lens = jaxfourier.logit_lens(subject, problems=days)
    assert lens.within_2[-1] == pytest.approx((abs(misses) <= 2).mean())
    groups = jaxfourier.group_accuracy(subject, "steps", problems=days)
    np.testing.assert_allclose(groups.accuracy, (misses == 0).reshape(7, 12).mean(axis=0))


def test_the_transform_covers_all_seven_classes(subject, days, word_ids):
    unembedding = np.asarray(subject.weights["embedding"], float)[word_ids]
    logits = subject.states(days.prompts, "mlp_out", 1) @ unembedding.T
    expected = np.abs(np.fft.rfft(logits)).mean(axis=0) * np.sqrt([1 / 7, 2 / 7, 2 / 7, 2 / 7])
    spectra = jaxfourier.module_spectra(subject, problems=days)
    np.testing.assert_allclose(spectra.periods[1:], [7, 3.5, 7 / 3])
    np.testing.assert_allclose(spectra.magnitude[1, 1], expected, rtol=1e-4)


def test_a_period_of_the_classes_is_filtered_out(subject, days, word_ids):
    unembedding = np.asarray(subject.weights["embedding"], float)[word_ids]
    wave = np.exp(2j * np.pi * np.arange(7) / 7) @ unembedding
    span = np.linalg.qr(np.stack([wave.real, wave.imag], axis=1)).Q
    hooks = {("mlp_out", layer): lambda x: x - x @ span @ span.T for layer in (0, 1)}
    expected = last_logits(subject, days.prompts, hooks)[:, word_ids]
    options = {"position": "all", "classes": WORDS}
    filtered = jaxfourier.filtered_logits(subject, days.prompts, "7", "mlp", **options)
    np.testing.assert_allclose(filtered, expected, atol=1e-4)
    rows = jaxfourier.ablate(subject, problems=days, sites=["mlp"], position="all")["rows"]
    assert [(row["band"], row["rank"], row["control"]) for row in rows[1:]] == [
        (period, 2, "shuffled") for period in ("7", "3.5", "2.333")
    ]
    assert rows[1]["accuracy"] == pytest.approx((expected.argmax(axis=1) == TRUTHS).mean())
    with pytest.raises(InputError, match=r"modular is for the number line.*7, 3.5, 2.333"):
        jaxfourier.ablate(subject, problems=days, bands=["modular"])


def test_given_pairs_are_patched_from_their_ends(subject, word_ids):
    """One prompt is shorter than the other's distance from its first difference to its end."""
    rows = [
        {"prompt": "Add 1 and 2 is", "corrupt_prompt": "Add 3 and 2 is"},
        {"prompt": "Add is", "corrupt_prompt": "Put is"},
    ]
    rows = [row | {"answer": " of", "corrupt_answer": " sum"} for row in rows]
    expected = np.zeros(4)
    for row, back in itertools.product(rows, range(1, 5)):
        if back <= len(subject.tokens(row["prompt"])):
            state = subject.states([row["prompt"]], "resid", 0, position=-back)
            hooks = {("resid", 0): lambda x, state=state, back=back: x.at[:, -back].set(state)}
            patched, plain = (
                last_logits(subject, [row["corrupt_prompt"]], h)[0] for h in (hooks, {})
            )
            expected[-back] += (patched - plain)[word_ids[0]] - (patched - plain)[word_ids[-1]]
    patched = jaxfourier.patching(subject, problems=rows)
    assert patched.tokens == [" 1", " and", " 2", " is"]
    np.testing.assert_allclose(patched.difference[2, 0], expected / 2, atol=1e-4)


def test_a_pair_without_a_corrupt_answer_is_left_out_of_the_difference(subject):
    partly = jaxfourier.patching(subject, problems=[ROWS[0], ROWS[1] | {"corrupt_answer": ""}])
    alone = jaxfourier.patching(subject, problems=ROWS[:1])
    np.testing.assert_allclose(partly.difference, alone.difference, atol=1e-5)


def test_a_limit_samples_a_sorted_file(subject, days):
    groups = jaxfourier.group_accuracy(subject, "<b>$day^$", problems=days, limit=24)
    assert len(groups.accuracy) > 2


def test_a_run_on_numbers_chooses_a_word_from_the_whole_vocabulary(smoke):
    subject = jaxfourier.load(smoke)
    prompts = [f"Calculate {n} + 1." for n in range(8)]
    rows = [{"prompt": prompt, "answer": "+."[n % 2]} for n, prompt in enumerate(prompts)]
    ids = [subject.encode(row["answer"])[-1] for row in rows]
    logits = last_logits(subject, prompts).astype(float)
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[range(len(rows)), ids]
    errors = jaxfourier.answer_errors(subject, problems=rows)
    assert errors.loss == pytest.approx(losses.mean(), rel=1e-4)


def test_a_repeated_prompt_is_not_both_fitted_and_scored(subject):
    labels = np.random.default_rng(0).integers(2, size=16)
    rows = [
        {"prompt": f"Add {n} is{WORDS[n % 7]}", "answer": 1, "noise": label}
        for n, label in enumerate(labels)
    ]
    assert jaxfourier.probes(subject, problems=rows * 10, variable="noise").kappa.max() < 0.6


def test_too_few_tokens_for_a_test_are_pointed_out(tiny_gpt2, caplog):
    jaxfourier.embeddings(tiny_gpt2, tokens=WORDS[:6])
    assert "no period can be an outlier" in caplog.text


def test_the_helix_finds_its_column_and_its_partners(subject, days):
    helix = jaxfourier.helix(subject, problems=days)
    whole = jaxfourier.patching(subject, problems=days).whole_rise
    assert helix.pairs == len(ROWS) and helix.full[0] == pytest.approx(whole, abs=1e-5)
    unpaired = days.to_frame()[["prompt", "answer", "steps"]]
    assert jaxfourier.helix(subject, problems=unpaired).pairs == len(ROWS)
    with pytest.raises(InputError, match="needs a numeric column"):
        jaxfourier.helix(subject, problems=days.to_frame().drop(columns="steps"))


def test_a_probe_reads_a_named_column(subject):
    """The last token is the day, so every layer has it, and none has the unrelated column."""
    random = np.random.default_rng(0)
    rows = [
        {"prompt": f"Add {n}{word}", "answer": 1, "day": word, "noise": random.integers(3)}
        for word, n in itertools.product(WORDS, range(30))
    ]
    day, noise = (jaxfourier.probes(subject, problems=rows, variable=v) for v in ("Day", "noise"))
    assert (day.moduli, day.is_categorical) == ([7], True)
    assert day.kappa[2, 0, 0] > 0.9 and abs(noise.kappa).max() < 0.25
    with pytest.raises(InputError, match=r"no variable 'dya'. Did you mean 'day'"):
        jaxfourier.probes(subject, problems=rows, variable="dya")


def test_a_grid_is_over_any_two_columns(subject, days):
    grid = jaxfourier.operand_grid(
        subject, "resid", 1, problems=days, variables=["<b>$day^$", "steps"]
    )
    expected = subject.states(days.prompts, "resid", 1).reshape(7, 12, -1)
    np.testing.assert_allclose(grid.filled(np.nan), expected, atol=1e-5)


@pytest.mark.renders
def test_the_report_on_classes_keeps_text_as_text(tiny_gpt2, days, tmp_path):
    days.to_frame().rename(columns={"prompt": "q"}).to_csv(file := tmp_path / "days.csv")
    flags = ["--problems", file, "--column", "prompt=q", *(f"--class={word}" for word in WORDS)]
    printed = invoke("analyze", tiny_gpt2, *flags, "--out", tmp_path)
    assert printed.exit_code == 0 and "within 2 classes" in printed.stdout
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "No steering" in page and "None of the papers" in page and "<b>$" not in page
    assert "<b>$day^$,'=0,12," in (tmp_path / "results/groups.csv").read_text("utf-8")
    assert invoke("ablate", tiny_gpt2, *flags, "--site=mlp", "--out", tmp_path).exit_code == 0


def test_what_cannot_apply_says_what_it_needs(subject, word_ids, tmp_path):
    rows = [{"prompt": row["prompt"], "answer": row["answer"]} for row in ROWS]
    results = jaxfourier.analyze(subject, tmp_path, problems=rows)
    assert set(results) == {"errors", "lens", "probes", "neurons", "notes"}
    notes = {note.split()[1]: note for note in results["notes"]["notes"]}
    assert "--class" in notes["spectra"] and "numeric column" in notes["helix"]
    logits = last_logits(subject, [row["prompt"] for row in rows]).astype(float)
    losses = (
        np.log(np.exp(logits).sum(axis=1)) - logits[range(len(rows)), np.take(word_ids, TRUTHS)]
    )
    assert results["errors"]["arms"][0]["mean"]["loss"] == pytest.approx(losses.mean(), rel=1e-5)
    json.dumps(results, allow_nan=False)


def test_a_space_before_a_number_keeps_the_number_line(subject):
    rows = [{"prompt": f"Add {n} is", "answer": f" {n}"} for n in range(40)]
    ids = [subject.encode(f" {n}")[0] for n in range(41)]
    misses = last_logits(subject, [row["prompt"] for row in rows])[:, ids].argmax(1) - range(40)
    errors = jaxfourier.answer_errors(subject, problems=rows)
    assert errors.accuracy_mod_2 == pytest.approx((misses % 2 == 0).mean())


@pytest.mark.parametrize(
    ("change", "analysis", "message"),
    [
        ({"prompt": "Add" + " 1" * 24}, "logit_lens", "Row 5 of the table: .* 25 tokens"),
        ({"corrupt_prompt": "What of"}, "patching", "Row 5 .* 4 tokens and a corrupt_prompt of 2"),
        ({"corrupt_prompt": ROWS[5]["prompt"]}, "patching", "Row 5 .* as its corrupt_prompt"),
        ({"corrupt_answer": " two words"}, "patching", "Row 5 .* not one token"),
    ],
)
def test_a_bad_row_is_named(subject, change, analysis, message):
    with pytest.raises(InputError, match=message):
        getattr(jaxfourier, analysis)(subject, problems=[*ROWS[:5], ROWS[5] | change, *ROWS[6:]])


def test_choices_that_cannot_work_are_refused(subject, days):
    for options, message in [
        ({"problems": days, "task": "addition"}, "Leave one of them out"),
        ({"problems": days, "split": "train"}, "no train split"),
        ({"problems": days, "basis": "paper"}, "for the number line"),
        ({"classes": WORDS}, "go with --problems"),
        ({"problems": ["Add 1"]}, "no column answer.*--column answer=NAME"),
        ({"problems": ROWS[:1], "classes": [*WORDS[:2], "is"]}, "'is' has 2 tokens.*' is' is one"),
    ]:
        with pytest.raises(InputError, match=message):
            jaxfourier.analyze(subject, only=["spectra"], **options)


@pytest.mark.parametrize("count", [7, 12])
def test_a_planted_circle_of_tokens_beats_shuffled_orders(tmp_path, count):
    rows = np.random.default_rng(0).normal(size=(20, 32))
    angles = 2 * np.pi * np.arange(count) / count
    rows[:count, :2] += 8 * np.c_[np.cos(angles), np.sin(angles)]
    folder = save_embedding(tmp_path, rows)
    tokens = list(map(str, range(count)))
    [model] = jaxfourier.embeddings(folder, tokens=tokens)["models"]
    assert [peak["period"] for peak in model["outliers"] if peak["is_outlier"]] == [count]
    if count == 7:  # Only the 6 of its 720 orders that multiply the index do as well.
        assert model["outliers"][0]["p_value"] == pytest.approx(6 / 720)
    mixed = [tokens[index] for index in np.random.default_rng(1).permutation(count)]
    printed = invoke("embeddings", folder, *(f"--token={token}" for token in mixed)).stdout
    assert f"{count} tokens" in printed and "yes" not in printed
