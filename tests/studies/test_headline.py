"""The sentence with which a sweep states its result, before the report's analyses."""

import shutil
from dataclasses import asdict

import pytest

import jaxfourier
from jaxfourier import distributed
from jaxfourier.api import sweeping
from jaxfourier.runs.run import RunSummary
from jaxfourier.studies.headline import MAX_ARMS, headline


def run(arm, accuracy, status="finished", **fields):
    return {"arm": arm} | asdict(RunSummary(status, 10, test_accuracy=accuracy, **fields))


def test_each_arm_has_the_mean_of_its_finished_seeds():
    runs = [run("a", 1.0), run("a", 0.1, "failed"), run("a", 0.5), run("b", 0.25)]
    runs += [run("waiting", None, "pending"), run("c", 0.0)]
    assert headline({"runs": runs}) == (
        "The mean test accuracy is 75.00% for a (2 seeds), 25.00% for b (1 seed) and 0.00% for c "
        "(1 seed)."
    )
    assert headline({"runs": [run("a", None, "unfinished")]}) is None


def test_prompts_that_leaked_do_not_count():
    some = run("a", 0.9, leaked_test_prompts=5, clean_test_accuracy=0.4)
    assert headline({"runs": [some, run("b", 0.9, leaked_test_prompts=9)]}) == (
        "The mean test accuracy is 40.00% for a (1 seed, without the prompts that leaked) and "
        "unknown for b (1 seed, all prompts leaked)."
    )


def test_a_large_grid_says_how_many_arms_are_left_out():
    sentence = headline({"runs": [run(f"arm{index}", 0.5) for index in range(MAX_ARMS + 3)]})
    assert sentence.count("50.00%") == MAX_ARMS
    assert sentence.endswith(f"first {MAX_ARMS} of {MAX_ARMS + 3} arms.")


@pytest.mark.parametrize("shows_output", [True, False])
def test_a_sweep_says_it_once_before_the_analyses(finished, tmp_path, monkeypatch, shows_output):
    out = shutil.copytree(finished[1], tmp_path / "out")
    (out / "report.html").unlink()
    messages = []

    def stop(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(sweeping, "analyse_runs", stop)
    monkeypatch.setattr(distributed, "shows_output", lambda: shows_output)
    monkeypatch.setattr(sweeping.logger, "info", lambda text, *parts: messages.append(text % parts))
    with pytest.raises(KeyboardInterrupt):
        jaxfourier.sweep(finished[0], out)
    tuned, other, *_ = (row["test_accuracy"] for row in jaxfourier.status(out)["runs"])
    start = f"The mean test accuracy is {(tuned + other) / 2:.2%} for tuned (2 seeds) and "
    assert sum(message.startswith(start) for message in messages) == shows_output
