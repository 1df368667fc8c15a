"""The benchmark's sides must do the same work, and its table must follow. No time is measured."""

import json

import numpy as np
import pytest

from scripts.benchmarks import own_training, table, torch_training, training
from scripts.benchmarks.machine import Cost, Rates
from tests.circuits import prepare_grokking
from tests.support import prepare


def assert_same_losses(arm, steps, *networks):
    ours = own_training.trainer({arm.name: arm.settings}, 1, steps)()
    assert ours.units == steps
    for network in networks:
        peer = torch_training.Run(training.job(arm, network, steps), compiled=False)
        np.testing.assert_allclose(ours.evidence, [peer.step() for _ in range(steps)], rtol=1e-4)


def test_both_sides_have_the_same_losses(tiny_gpt2):
    arm = prepare(tiny_gpt2)
    assert_same_losses(arm, 8, *(training.gpt2_network(arm, 0, 8, at) for at in (True, False)))


def test_the_grokking_sides_have_the_same_losses():
    arm = prepare_grokking()
    assert_same_losses(
        arm, 20, *(training.grokking_network(arm, 0, 20, at) for at in (True, False))
    )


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


def test_the_page_shows_the_recorded_results():
    rows = json.loads(table.DATA.read_text("utf-8"))
    assert list(rows) == list(table.ROWS)
    assert table.table(rows) in table.PAGE.read_text("utf-8")
