import csv
import json
import re
import shutil

import jax
import numpy as np
import pytest

import jaxfourier
from jaxfourier import InputError, storage
from jaxfourier.analyses.causal import ablation
from jaxfourier.analyses.spectral import module_spectra
from jaxfourier.api import loading
from jaxfourier.inference import batching, decoding, forward
from jaxfourier.report.data.documents import claims_document
from jaxfourier.studies.claims import addition
from jaxfourier.studies.claims.verdicts import judge
from tests.support import dot_products, snapshot, write_study


def sheet(out, name):
    with (out / f"results/{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_unfiltered_row_is_the_runs_test_score(finished):
    table = jaxfourier.ablate(finished[1], bands="modular", sites="mlp")
    assert table == json.loads(json.dumps(table, allow_nan=False))
    plain = [row for row in table["rows"] if row["band"] == "none"]
    for row, run in zip(plain, jaxfourier.status(finished[1])["runs"], strict=True):
        assert (row["arm"], row["seed"], row["step"]) == (run["arm"], run["seed"], run["step"])
        assert row["accuracy"] == pytest.approx(run["test_accuracy"])
        assert row["loss"] == pytest.approx(run["test_loss"], rel=1e-5)

    losses = [row["loss"] for row in table["rows"] if (row["arm"], row["site"]) == ("tuned", "mlp")]
    expected = {"mean": np.mean(losses), "deviation": np.std(losses, ddof=1)}
    assert table["arms"][1]["loss"] == pytest.approx(expected)


def test_a_sweep_saves_each_seed_and_each_arm_as_json_and_csv(finished):
    out = finished[1]
    seeds = [jaxfourier.module_spectra(jaxfourier.load(out, "scratch", seed)) for seed in (0, 1)]
    values = [seed.explained[1, 0, 8] for seed in seeds]
    arm = json.loads((out / "results/spectra.json").read_text())["arms"][1]
    assert (arm["name"], arm["unembedding"], arm["split"]) == ("scratch", "raw", "test")
    assert [seed["explained"][1][0][8] for seed in arm["seeds"]] == pytest.approx(values)
    assert arm["mean"]["explained"][1][0][8] == pytest.approx(np.mean(values))

    def at_period_10(name):
        place = ("mlp", "0", "10.0")
        return [at for at in sheet(out, name) if (at["site"], at["layer"], at["period"]) == place]

    assert [float(line["explained"]) for line in at_period_10("spectra")[2:]] == pytest.approx(
        values
    )
    deviation = float(at_period_10("spectra-arms")[1]["explained_deviation"])
    assert deviation == pytest.approx(np.std(values, ddof=1))
    assert [line["after_layer"] for line in sheet(out, "lens")[:3]] == ["-1", "0", "1"]

    rows = json.loads((out / "results/ablation.json").read_text())["rows"]
    assert len(rows) == 4 * 10
    assert [line["loss"] for line in sheet(out, "ablation")] == [
        str(at["loss"] or "") for at in rows
    ]
    assert len(sheet(out, "ablation-arms")) == 2 * 10


def test_a_seed_at_an_earlier_step_stays_out_of_the_mean(finished, tmp_path):
    out = shutil.copytree(finished[1], tmp_path / "out")
    shutil.rmtree(out / "tuned/seed-0/checkpoints/10")
    (out / "tuned/seed-0/outcome.json").unlink()
    [arm] = jaxfourier.analyze(out, only="errors", arm="tuned")["errors"]["arms"]
    assert [seed["step"] for seed in arm["seeds"]] == [0, 10]
    assert (arm["compared"], arm["deviation"]) == (["tuned/seed-1"], None)
    assert arm["mean"]["loss"] == arm["seeds"][1]["loss"] != arm["seeds"][0]["loss"]
    [arm] = jaxfourier.analyze(out / "tuned", only="errors", step=10)["errors"]["arms"]
    assert [seed["seed"] for seed in arm["seeds"]] == [1]


def test_the_task_can_be_a_name_a_study_or_keys(tiny_gpt2, finished, tmp_path):
    def total(subject, **options):
        return jaxfourier.answer_errors(subject, **options).total

    run, model = jaxfourier.load(finished[1], "tuned", 0), jaxfourier.load(tiny_gpt2)
    assert total(model) == 87  # Operands to 40, which is all that this tokenizer can add.
    assert total(run) == total(run, task="rpn") == total(model, task=finished[0]) == 10
    assert total(model, task={"max_operand": 12}, split="validation") == 9
    assert jaxfourier.answer_errors(run, task="rpn").loss != jaxfourier.answer_errors(run).loss
    arms = {"one": {}, "other": {"task": {"name": "rpn"}}}
    with pytest.raises(InputError, match="different tasks"):
        total(model, task=write_study(tmp_path / "two.toml", tiny_gpt2, arms=arms))


def test_a_failed_run_is_named_and_a_diverged_one_costs_the_others_nothing(
    finished, tmp_path, monkeypatch, caplog
):
    out = shutil.copytree(finished[1], tmp_path / "out")
    (out / "tuned/seed-1/outcome.json").write_text('{"status": "failed", "step": 10}')
    load_model = loading.load_model

    def diverged(folder, run, *others):
        model = load_model(folder, run, *others)
        model.weights["final_norm.gain"] *= np.nan if run.seed == 0 else 1
        return model

    monkeypatch.setattr(loading, "load_model", diverged)
    [arm] = jaxfourier.analyze(out / "tuned", tmp_path / "look", only="errors")["errors"]["arms"]
    assert "Left out: tuned/seed-0" in (tmp_path / "look/report.html").read_text()
    assert [(run["seed"], run["status"]) for run in arm["seeds"]] == [(1, "failed")]
    assert "The status of tuned/seed-1 is 'failed'" in caplog.text
    assert "Left out: tuned/seed-0 gives logits that are not finite" in caplog.text


def test_other_words_keep_the_runs_split_and_other_pairs_are_checked(finished, tmp_path, caplog):
    subject = jaxfourier.load(finished[1], "tuned", 0)

    def pairs(task=None, split="test"):
        prompts, _ = jaxfourier.examples(subject, task=task, split=split)
        operands = [list(map(int, re.findall("[0-9]+", prompt))) for prompt in prompts]
        return [
            at[::-1] if ">" in prompt else at for prompt, at in zip(prompts, operands, strict=True)
        ]

    assert pairs("rpn") == pairs({"templates": ["{a} {b}", "{b}>{a}"]}) == pairs()
    assert np.min(pairs({"name": "multiplication", "templates": ["{a}*{b}"]})) >= 2
    assert "was trained on" not in caplog.text
    seen = pairs(split="train")
    shared = sum(pair in seen for pair in pairs({"data_seed": 1}))
    assert f"was trained on {shared} of these 10 pairs" in caplog.text
    caplog.clear()
    out = tmp_path / "answers.jsonl"
    jaxfourier.ask(subject, out, task={"data_seed": 1, "order": "either"})
    asked = [[line["a"], line["b"]] for line in map(json.loads, out.read_text().splitlines())]
    shared = sum(sorted(pair) in seen for pair in asked)
    assert shared > sum(pair in seen for pair in asked)
    assert f"was trained on {shared} of these 10 pairs" in caplog.text
    # The task has no 15 + 93.
    assert jaxfourier.module_logits(subject).prompt == jaxfourier.examples(subject)[0][0]


def test_a_result_names_only_the_settings_that_it_depends_on(tiny_gpt2):
    only = "embeddings, lens,errors"
    found = jaxfourier.analyze(tiny_gpt2, only=only, basis="paper", head="vocabulary")
    arms = {name: document["arms"][0] for name, document in found.items()}
    assert [name for name, arm in arms.items() if "basis" in arm or "head" in arm] == ["errors"]


def test_a_models_name_stays_text(tiny_gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, prompt = "=<b>$a_$", "<i>$1_$"
    shutil.copytree(tiny_gpt2, name)
    jaxfourier.analyze(name, "out", only=["errors", "prompt"], prompt=prompt)
    assert sheet(tmp_path / "out", "errors")[0]["name"] == f"'{name}"
    html = (tmp_path / "out/report.html").read_text()
    assert "<b>" not in html
    assert "<i>" not in html
    assert "&lt;i&gt;$1_$" in html


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("ablate", {"bands": ["7"]}, r"80/k for k = 1\.\.40.*nearest are 7\.273 and 6\.667"),
        ("ablate", {"layers": "1-2"}, r"has layers 0\.\.1"),
        ("ablate", {"layers": -3}, r"has layers 0\.\.1"),
        ("ablate", {"layers": "1-0"}, r"has layers 0\.\.1"),
        ("ablate", {"tau": 41}, r"tau .* 1\.\.40"),
        ("ablate", {"sites": ["head"]}, "attn, mlp, both"),
        ("ablate", {"position": "last"}, "answer, all"),
        ("ablate", {"controls": 0}, r"1\.\.20"),
        ("ablate", {"bands": ["5"] * 50_001}, r"1\.\.50000"),
        ("ablate", {"bands": ["each", "7"]}, "not on a bin"),
        ("ablate", {"tau": [5, 41]}, r"tau .* 1\.\.40"),
        ("ablate", {"tau": "5,x"}, "tau must be a whole number, or several"),
        ("ablate", {"tau": []}, "1 to 50,000 values"),
        ("ablate", {"tau": range(10**12)}, "1 to 50,000 values"),
        ("ablate", {"step": [0, 3]}, r"step 3\. Saved steps: \[0, 10\]"),
        ("ablate", {"step": ["all", 0]}, "give all alone"),
        ("ablate", {"step": 3}, r"Saved steps: \[0, 10\]"),
        ("ablate", {"unembedding": "tied"}, "raw, folded"),
        ("analyze", {"prompt": "x" * 25}, "25 tokens.*1 to 24"),
        ("analyze", {"task": {"suffix": "x" * 20}}, "1 to 24"),
        ("analyze", {"prompt": "a\udcff"}, "not UTF-8"),
        ("analyze", {"only": ["lense"]}, "errors, plane, groups, places, lens"),
        ("analyze", {"split": "dev"}, "train, validation, test"),
        ("analyze", {"task": "sharding"}, "addition, rpn, subtraction"),
        ("analyze", {"limit": 0}, "1 or more"),
        ("analyze", {"basis": "fft"}, "default, paper"),
        ("analyze", {"head": "all"}, "vocabulary, numbers"),
        ("analyze", {"dtype": "bfloat16"}, "only Hugging Face models"),
    ],
)
def test_bad_input_lists_what_is_valid_and_writes_nothing(
    finished, tmp_path, command, options, message
):
    with pytest.raises(InputError, match=message):
        getattr(jaxfourier, command)(finished[1], tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_run_folders_own_report_is_never_overwritten(finished):
    before = snapshot(finished[1])
    with pytest.raises(InputError, match="its own report"):
        jaxfourier.analyze(finished[1], finished[1])
    assert snapshot(finished[1]) == before
    with pytest.raises(InputError, match="path is empty"):
        jaxfourier.analyze(finished[1], "")


def test_logits_that_overflow_are_refused(tiny_gpt2):
    model = jaxfourier.Transformer.from_pretrained(tiny_gpt2)
    model.final_norm.gain[...] *= 3e38
    subject = jaxfourier.Subject.from_model(model, tiny_gpt2)
    with pytest.raises(InputError, match="not finite"):
        jaxfourier.answer_errors(subject)


@pytest.mark.parametrize("position", ["answer", "all"])
def test_further_bands_and_layers_compile_nothing(tiny_gpt2, monkeypatch, caplog, position):
    monkeypatch.setattr(batching, "MAX_BATCH_PROMPTS", 20)
    subject = jaxfourier.load(tiny_gpt2)
    for by_layer in (False, True):
        jaxfourier.ablate(subject, bands="low", by_layer=by_layer, position=position)
    with jax.log_compiles():
        rows = jaxfourier.ablate(subject, position=position)["rows"]
        jaxfourier.ablate(
            subject, bands=["5"], by_layer=True, unembedding="folded", position=position
        )
    assert len({row["rank"] for row in rows if not row["degenerate"]}) == 3
    assert "Compiling" not in caplog.text


def test_device_memory_does_not_grow_with_the_prompts(tiny_gpt2, monkeypatch):
    monkeypatch.setattr(batching, "MAX_BATCH_PROMPTS", 20)
    subject, held, reply = jaxfourier.load(tiny_gpt2), [], decoding.complete

    def measured(*arguments):
        held.append(sum(array.nbytes for array in jax.live_arrays()))
        return reply(*arguments)

    monkeypatch.setattr(decoding, "complete", measured)
    jaxfourier.analyze(
        subject, only=["errors", "lens", "spectra", "heads"], split="train", limit=600
    )
    assert len(held) == 2 * 30 // jax.device_count()  # With the operands swapped too.
    held = held[: len(held) // 2]
    assert max(held[3:]) <= max(held[:3])


def test_every_product_asks_for_the_highest_precision(tiny_gpt2, monkeypatch):
    precisions = {}

    def watch(module, name):
        program = getattr(module, name)

        def traced(*arguments):
            products = dot_products(program.trace(*arguments).jaxpr.jaxpr)
            precisions.setdefault(name, set()).update(each.params["precision"] for each in products)
            return program(*arguments)

        monkeypatch.setattr(module, name, traced)

    for module in (ablation, module_spectra):
        for name, value in vars(module).copy().items():
            if hasattr(value, "trace") and hasattr(value, "lower"):
                watch(module, name)
    watch(forward, "_compiled_layer")
    watch(forward, "_unembed")
    jaxfourier.analyze(tiny_gpt2, only=["lens", "spectra", "heads"])
    jaxfourier.ablate(tiny_gpt2, bands="5", position="all")
    assert len(precisions) == 7
    assert set.union(*precisions.values()) == {(jax.lax.Precision.HIGHEST,) * 2}


def test_pages_in_one_folder_keep_each_others_claims(tmp_path):
    def claim(key, arm):
        rule = next(rule for rule in addition.RULES if rule.key == key)
        return judge(rule, "", [(arm, [1.0] if arm else [])])

    def write(page, *claims):
        document = claims_document([row for rows in claims for row in rows], tmp_path / page)
        storage.write_json(tmp_path / "results/claims.json", document)
        (tmp_path / page).touch()
        return [(row["key"], row["arm"], row["page"]) for row in document["claims"]]

    write("report.html", claim("frozen", "old"), claim("mlp-low", None))
    write("ablation.html", claim("frozen", None), claim("mlp-low", "x"))
    assert write("report.html", claim("frozen", "new"), claim("mlp-low", None)) == [
        ("frozen", "new", "report.html"),
        ("mlp-low", "x", "ablation.html"),
    ]


def test_a_few_examples_need_no_warning(tiny_gpt2, caplog):
    assert len(jaxfourier.examples(jaxfourier.load(tiny_gpt2), limit=3)[0]) == 3
    assert not caplog.text
