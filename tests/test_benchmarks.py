"""The benchmark's two sides must do the same work. No time is measured here."""

import numpy as np
import pytest

from scripts.benchmarks import peer
from scripts.benchmarks.sides import Ours, grokking_job, peer_job
from tests.circuits import prepare_grokking
from tests.support import prepare


@pytest.mark.parametrize("compact", [True, False])
def test_both_sides_have_the_same_losses(tiny_gpt2, compact):
    arm = prepare(tiny_gpt2)
    [ours] = Ours([arm], runs_at_once=1, steps=8).advance()
    theirs = peer.Trainer(peer_job(arm, 0, 8, compact), compiled=False).train(8)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


def test_the_grokking_sides_have_the_same_losses():
    arm = prepare_grokking()
    [ours] = Ours([arm], runs_at_once=1, steps=20).advance()
    for trimmed in (False, True):
        theirs = grokking_job(arm, 0, 20, trimmed).trainer(compiled=False).train(20)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)
