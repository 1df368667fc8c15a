"""The benchmark's sides must do the same work, and its table must follow. No time is measured."""

import json
import signal
import threading
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jaxfourier.config.study_file import read_study
from jaxfourier.training.setup.arm_spec import arm_specs
from scripts.benchmarks import (
    analyses,
    machine,
    overheads,
    own_analyses,
    own_training,
    table,
    torch_training,
    training,
)
from scripts.benchmarks.gpu import cases, graphs, runner, spectra, stacked
from scripts.benchmarks.gpu import table as gpu_table
from scripts.benchmarks.machine import Cost, Rates
from scripts.benchmarks.plain_gpt2 import Shape
from scripts.benchmarks.stand_in import write_stand_in
from tests.circuits import prepare_grokking
from tests.support import prepare


def assert_same_losses(arm, steps, *networks):
    ours = own_training.trainer({arm.name: arm.settings}, 1, steps)()
    assert ours.units == steps
    for network in networks:
        peer = torch_training.Run(training.job(arm, network, steps), compiled=False)
        np.testing.assert_allclose(
            ours.evidence, [float(peer.step()) for _ in range(steps)], rtol=1e-4
        )


def test_both_sides_have_the_same_losses(tiny_gpt2):
    arm = prepare(tiny_gpt2)
    assert_same_losses(arm, 8, *(training.gpt2_network(arm, 0, 8, at) for at in (True, False)))


@pytest.mark.parametrize("head", ["vocabulary", "numbers"])
def test_the_gpus_peers_have_the_same_losses(tiny_gpt2, head):
    arm = prepare(tiny_gpt2, task={"max_operand": 20}, train={"head": head})
    assert_same_losses(arm, 8, network := training.plain_network(arm, 0, 8))
    job = training.job(arm, network, 8)
    eager, graphed = (
        torch_training.trainer([job], 4, None, False),
        graphs.trainer(job, 2, 4, False, "cpu"),
    )
    for _ in range(2):
        np.testing.assert_allclose(graphed().evidence, eager().evidence, rtol=1e-5)


@pytest.mark.filterwarnings("error:There is a performance drop")  # vmap would loop over the runs.
@pytest.mark.parametrize("model", ["gpt2", "grokking"])
def test_the_stacked_peer_trains_each_run_as_if_it_were_alone(tiny_gpt2, model):
    if model == "gpt2":  # An epsilon this large shows if the gradients are scaled.
        arm = prepare(tiny_gpt2, task={"max_operand": 20}, train={"eps": 1e-2})
        network = training.plain_network(arm, 0, 8)
    else:
        network = training.grokking_network(arm := prepare_grokking(), 0, 8, trimmed=True)
    job = training.job(arm, network, 8)
    together = stacked.trainer(job, 3, 8, False, False, "cpu")()
    assert together.units == 24
    alone = torch_training.trainer([job], 8, None, False)()
    np.testing.assert_allclose(together.evidence, alone.evidence, rtol=1e-5)


def test_the_sides_have_the_same_losses_on_long_answers(tiny_gpt2):
    task = {"max_operand": None, "digits": 3, "examples": 200, "number_tokens": 1}
    arm = prepare(tiny_gpt2, task=task | {"templates": ["{a}+{b}="]})
    assert_same_losses(arm, 8, training.plain_network(arm, 0, 8))


def test_the_gpus_spectra_are_the_same_on_both_sides(tmp_path):
    base = write_stand_in(tmp_path, n_embd=16, n_layer=2, n_head=2, vocab_size=1_200)
    shallow = spectra.model_from(base, layers=1)
    prompts = own_analyses.asked("test", 32, shallow)[1].examples.prompts
    reader, _ = analyses.spectra_work(shallow, shallow.config, prompts)
    first = {name: np.asarray(weight) for name, weight in shallow.weights.items()}
    peer = spectra.with_hooks(Shape(2, 2), first, prompts, reader, "cpu")
    np.testing.assert_allclose(peer().evidence, spectra.ours(base, 32)().evidence, rtol=1e-3)


@pytest.mark.parametrize("case", ["head-patching", "eap-ig"])
def test_the_circuit_cases_are_the_same_on_both_sides(tmp_path, case):
    base = write_stand_in(tmp_path, n_embd=16, n_layer=2, n_head=2, vocab_size=1_200)
    ours, peer, _ = cases.circuit_sides(case, base, 8, "cpu")
    np.testing.assert_allclose(peer()().evidence, ours()().evidence, rtol=1e-3)


@pytest.mark.download
def test_the_stand_in_has_the_shapes_and_the_rows_of_gpt2(tmp_path):
    real, stand_in = (
        arm_specs(read_study("gpt2-small-seeds", changes).select("scratch"))[0]
        for changes in ({}, {"model.base": write_stand_in(tmp_path)})
    )
    assert stand_in.step_config == real.step_config
    lengths = [(at.loader.dataset.train.prompts >= 0).sum(axis=1) for at in (stand_in, real)]
    np.testing.assert_array_equal(*lengths)
    assert stand_in.loader.rows(1) == real.loader.rows(1)


def test_a_case_that_fails_or_overruns_costs_the_others_nothing(monkeypatch):
    def overrun():
        signal.raise_signal(signal.SIGALRM)

    names = ["fails", "works", "overruns", "left"]
    measures = [lambda: 1 / 0, lambda: {"ratio": 2}, overrun, None]
    works = {
        name: lambda _, measure=measure: nullcontext(measure)
        for name, measure in zip(names, measures, strict=True)
    }
    monkeypatch.setattr(cases, "CASES", works)
    monkeypatch.setattr(runner, "_device", lambda _: "cpu")
    monkeypatch.setattr(runner.multiprocessing, "active_children", list)
    monkeypatch.setattr(runner.os, "environ", dict(runner.os.environ))
    assert list(runner.run(names, 1, True).values()) == [
        {"error": "ZeroDivisionError: division by zero"},
        {"ratio": 2},
        *[{"error": "out of time"}] * 2,
    ]


def test_cases_warm_up_together_and_are_timed_one_at_a_time():
    events, all_started = [], threading.Barrier(3, timeout=60)

    @contextmanager
    def case(name):
        all_started.wait()
        if name == "fails":
            raise MemoryError("no room")
        events.append("warm")
        yield lambda: events.append(f"{name} timed") or {"ratio": 2}
        events.append(f"{name} closed")

    results = dict(runner._measured({name: partial(case, name) for name in ("a", "fails", "b")}))
    assert results == {
        "a": {"ratio": 2},
        "fails": {"error": "MemoryError: no room"},
        "b": {"ratio": 2},
    }
    assert events == ["warm", "warm", "a timed", "a closed", "b timed", "b closed"]


def test_a_side_that_starts_after_the_deadline_is_ended_too(monkeypatch):
    killed, wait = threading.Event(), runner.wait

    def wait_past_the_deadline(futures, timeout=None):
        if timeout is None:
            raise runner.OutOfTime
        return wait(futures, timeout)

    monkeypatch.setattr(runner, "wait", wait_past_the_deadline)
    monkeypatch.setattr(runner, "_kill_sides", killed.set)
    with pytest.raises(runner.OutOfTime):
        dict(runner._measured({"late": lambda: nullcontext(killed.wait(60))}))
    assert killed.is_set()


def test_the_gpus_table_judges_each_figure_and_says_what_was_not_run():
    row = {"machine": "A card", "share_of_limit": 0.7, "ratio": 1.4, "ratio_to_eager": 9}
    sides = {"a": {"seconds": 0.013534}, "b": {"seconds": 1.7536}, "c": {"seconds": 9.0}}
    row |= {"ours": "a", "best_peer": "b", "sides": sides}
    _, _, first, *others = gpu_table.table({"paper-step": row}).splitlines()
    assert "| 13.5 / 1,750 ms |" in first
    assert first.endswith("limit: met; 1.4× the best peer: missed; 9.0× eager: met (A card) |")
    assert all(line.endswith("| not run |") for line in others)
    assert list(cases.CASES) == list(gpu_table.ROWS)


def test_the_grokking_sides_have_the_same_losses():
    arm = prepare_grokking()
    assert_same_losses(
        arm, 20, *(training.grokking_network(arm, 0, 20, at) for at in (True, False))
    )


@pytest.mark.parametrize("preset", ["grokking", "desk"])
def test_a_stacked_peer_does_not_copy_its_matrices_for_each_prompt(tmp_path, preset):
    if preset == "desk":
        arms = read_study(preset, {"model.base": write_stand_in(tmp_path)}).select("scratch")
        network = training.plain_network(*arm_specs(arms), 0, 1)
    else:
        network = training.grokking_network(*arm_specs(read_study(preset).arms), 0, 1, True)
    copies = 7
    _, forward = stacked.Stacked(network, copies).build(False, "meta")
    right_shapes = []

    class RecordProducts(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
            if operation is torch.ops.aten.bmm.default:
                right_shapes.append(arguments[1].shape)
            return operation(*arguments, **(options or {}))

    with RecordProducts():
        forward(0)
    # Only weights are as wide as the model on both axes.
    assert {shape[0] for shape in right_shapes if min(shape[1:]) >= 128} == {copies}


def test_the_limit_adds_arithmetic_and_traffic():
    assert Rates(100.0, 10.0).seconds_for(Cost(50.0, 20.0)) == 2.5


@pytest.mark.parametrize(
    ("ratio", "share", "verdict"), [(4.0, 0.1, "met"), (1.0, 0.7, "met"), (3.99, 0.699, "missed")]
)
def test_a_target_is_met_by_the_ratio_or_the_share(ratio, share, verdict):
    row = json.loads(table.DATA.read_text())["gpt2-step"] | {
        "ratio": ratio,
        "share_of_limit": share,
    }
    assert f"4× or 70%: {verdict} |" in table.table({"gpt2-step": row})


def test_the_mixed_step_is_not_judged_without_bfloat16_instructions(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CPUINFO", cpuinfo := tmp_path / "cpuinfo")
    cpuinfo.write_text("flags : avx2 avx512f avx512_bf16")
    assert not machine.lacks_bfloat16()
    cpuinfo.write_text("flags : avx2 avx512f")
    assert training.paper_step(1) == {}
    assert "bfloat16 instructions | not run | | | | | | 1.2× |" in table.table({})


def test_the_page_shows_the_recorded_results():
    rows = json.loads(table.DATA.read_text("utf-8"))
    assert set(table.ROWS) - set(rows) <= {"paper-step"}  # That one needs a particular CPU.
    assert table.table(rows) in table.PAGE.read_text("utf-8")
    assert gpu_table.table(gpu_table.recorded()) in table.PAGE.read_text("utf-8")
    assert set(overheads.recorded()) == {"host-work", "saving"}
    assert overheads.table(overheads.recorded()) in table.PAGE.read_text("utf-8")
