"""Edge attribution and circuits, against really patching the edges."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfourier
from jaxfourier import InputError
from jaxfourier.analyses.circuits import passes
from tests.heads_and_edges.reference import FAMILIES, PAIRS, ROWS, Plain, tiny_subject
from tests.support import NUMBER_IDS


@pytest.fixture(scope="module")
def subject(tiny_gpt2):
    return jaxfourier.load(tiny_gpt2)


@pytest.fixture(scope="module")
def found(subject):
    return jaxfourier.edge_attribution(subject, problems=PAIRS, steps=3)


def edges_of(table):
    return list(zip(table.sender, table.receiver, strict=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_circuits_match_really_patching_the_edges(tmp_path, family):
    subject = tiny_subject(tmp_path, family)
    found = jaxfourier.edge_attribution(subject, problems=PAIRS, steps=1)
    table, plain = found.to_frame(), Plain(subject)
    edges, heads = edges_of(table), plain.config.heads
    into_mlps = (1 + 2 + heads) + 2 * heads * (family != "gpt_neox")
    assert len(edges) == 3 * heads * (1 + 2 + heads) + into_mlps + (3 + 2 * heads)

    circuit, small = found.circuit(top=len(edges) // 2), 0.01 * np.eye(len(edges))
    outside = [edge not in circuit.edges for edge in edges]
    amounts = np.vstack([np.zeros(len(edges)), np.ones(len(edges)), outside, small, -small])
    clean, corrupt, of_circuit, *nudged = plain.patcher(edges)(amounts.astype(np.float32)).tolist()
    # With every edge patched, the model must run as it does on the corrupt prompts.
    np.testing.assert_allclose([found.clean, found.corrupt], [clean, corrupt], atol=1e-5)
    towards, away = np.reshape(nudged, (2, -1))
    np.testing.assert_allclose(table.score, (away - towards) / 0.02, atol=1e-4, rtol=2e-3)
    assert table.score.abs().median() > 3e-4
    assert circuit.metric == pytest.approx(of_circuit, abs=1e-5)
    assert circuit.faithfulness == pytest.approx(
        (of_circuit - corrupt) / (clean - corrupt), abs=1e-3
    )


def test_integrated_gradients_are_averaged_from_the_corrupt_embedding_on(subject, found):
    table, plain = found.to_frame(), Plain(subject)
    clean, corrupt = (plain.outputs(ids)["embed"] for ids in (plain.clean, plain.corrupt))

    @jax.jit
    def scores(fraction):
        embedding = corrupt + fraction * (clean - corrupt)
        metric = jax.grad(plain.with_patched_edges, argnums=1)
        return -metric(edges_of(table), jnp.zeros(len(table)), embedding)

    expected = np.mean([scores(step / 3) for step in range(3)], axis=0)
    np.testing.assert_allclose(table.score, expected, atol=1e-5)


def test_the_batches_do_not_matter(subject, found, monkeypatch):
    monkeypatch.setattr(passes, "_CPU_BATCH_TOKENS", 1)
    again = jaxfourier.edge_attribution(subject, problems=PAIRS, steps=3)
    np.testing.assert_allclose(again.scores, found.scores, atol=1e-6)
    assert again.circuit(20).metric == pytest.approx(found.circuit(20).metric, abs=1e-5)


def test_a_circuit_keeps_the_top_edges_that_lie_on_a_path(found):
    ranked = edges_of(found.to_frame())
    for top in (3, 8, 15, 25):
        links = [(sender, ".".join(receiver.split(".")[:2])) for sender, receiver in ranked[:top]]
        reached, reaching = {"embed"}, {"logits"}
        for _ in links:
            reached |= {end for start, end in links if start in reached}
            reaching |= {start for start, end in links if end in reaching}
        is_on_path = [start in reached and end in reaching for start, end in links]
        kept = [edge for edge, is_kept in zip(ranked, is_on_path, strict=False) if is_kept]
        assert found.circuit(top).edges == kept
    assert found.circuit(0).faithfulness == 0
    assert found.circuit(10**6).faithfulness == pytest.approx(1, abs=1e-3)


def test_the_curve_and_the_smallest_circuit_agree_with_single_circuits(found):
    curve = found.faithfulness_curve([20, 5, 10**30], controls=2)
    assert curve.top.tolist() == [5, 20, 46]
    singles = [found.circuit(top) for top in curve.top]
    np.testing.assert_allclose(curve.faithfulness, [each.faithfulness for each in singles])
    assert curve.to_frame().edges.tolist() == [len(each.edges) for each in singles]
    assert curve.random[-1] == curve.faithfulness[-1] and curve.random[1] != curve.faithfulness[1]
    certain = replace(found, gap_error=0.0)
    smallest = certain.circuit(faithfulness=0.9)
    assert certain.circuit(smallest.top - 1).faithfulness < 0.9 <= smallest.faithfulness

    assert len(jaxfourier.plot(curve).axes[0].lines) == 2
    graph = jaxfourier.plot(singles[1]).axes[0]
    assert len(graph.patches) == len(singles[1].edges)
    assert {"embed", "logits"} < {text.get_text() for text in graph.texts}
    assert not jaxfourier.plot(found.circuit(0)).axes[0].patches
    assert jaxfourier.plot(found).axes[0].patches[0].get_width() == found.to_frame().score[0]


def test_no_circuit_is_searched_for_in_a_gap_that_may_be_chance(subject, found, caplog):
    clean, corrupt = (subject.number_logits([row[column] for row in ROWS]) for column in (0, 2))
    gaps = [
        change[row[1]] - change[row[3]] for change, row in zip(clean - corrupt, ROWS, strict=True)
    ]
    assert found.gap_error == pytest.approx(np.std(gaps, ddof=1) / np.sqrt(5), abs=1e-5)
    with pytest.raises(InputError, match="may be chance"):
        found.circuit(faithfulness=0.9)
    found.circuit(top=20)
    assert "may be chance" in caplog.text


@pytest.mark.parametrize(
    ("period", "components"), [(5, [16]), ([2, 10], [8, 40]), ("low", range(1, 8))]
)
def test_a_period_measures_its_part_of_the_right_logit(subject, period, components):
    logits = subject.number_logits([row[0] for row in ROWS])[:, :80]
    kept = np.asarray(jaxfourier.fourier.keep(logits, list(components), axis=-1))
    expected = kept[np.arange(5), [row[1] for row in ROWS]].mean()
    found = jaxfourier.edge_attribution(subject, problems=PAIRS, period=period, steps=1)
    assert found.clean == pytest.approx(expected, abs=1e-5)


def test_a_function_gets_the_numeric_columns_and_needs_no_answers(subject, found):
    rows = [
        {"prompt": row[0], "corrupt_prompt": row[2], "note": "text"}
        | {"right": NUMBER_IDS[row[1]], "wrong": NUMBER_IDS[row[3]]}
        for row in ROWS
    ]

    def difference(logits, columns):
        assert set(columns) == {"right", "wrong"}
        rows = jnp.arange(len(logits))
        return logits[rows, columns["right"]] - logits[rows, columns["wrong"]]

    own = jaxfourier.edge_attribution(subject, problems=rows, metric=difference, steps=3)
    np.testing.assert_allclose(own.scores, found.scores, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "logit", "period": 5}, "Leave one out"),
        ({"metric": "loss"}, "no metric 'loss'"),
        ({"metric": lambda logits, _: logits.sum()}, "a value for each prompt"),
        ({"metric": lambda _, columns: columns["label"]}, r"columns \['answer'\].* KeyError"),
        ({"metric": lambda logits, _: logits[:, 0] / 0}, "not finite"),
        ({"period": 7}, "not on a bin"),
        ({"steps": 0}, "steps must be"),
        ({"operand": "b"}, "for a built-in task"),
        ({"place": 1}, "place 1"),
        ({"problems": [{"prompt": "5", "answer": 1}]}, "No pairs to patch.* corrupt_prompt"),
        (
            {"problems": [{"prompt": "5", "other": "6"}], "metric": abs},
            "unused columns are: 'other'",
        ),
        ({"problems": [PAIRS[0] | {"corrupt_prompt": "5"}]}, "Row 0 .* the same length"),
    ],
)
def test_bad_input_is_named(subject, options, message):
    with pytest.raises(InputError, match=message):
        jaxfourier.edge_attribution(subject, **{"problems": PAIRS, "steps": 1} | options)


def test_a_request_that_cannot_fit_is_refused_with_its_size(subject, monkeypatch):
    weights = sum(weight.nbytes for weight in subject.weights.values())
    monkeypatch.setattr(passes, "device_memory_bytes", lambda _: weights + 1_000)
    monkeypatch.setattr(passes, "GB", 1_000)
    monkeypatch.setattr(passes, "suffix_batches", None)
    with pytest.raises(InputError, match=r"would take [\d.]+ GB for a single prompt, of which 4"):
        jaxfourier.edge_attribution(subject, problems=PAIRS)
