import numpy as np
import pytest

import jaxfourier
from tests.support import read_log


def test_the_last_glimpse_equals_the_analyses_of_the_checkpoint(finished):
    run = finished[1] / "tuned/seed-1"
    records = read_log(run, "dynamics")
    assert [each["step"] for each in records] == [each["step"] for each in read_log(run)]

    subject = jaxfourier.load(run)
    spectra = jaxfourier.module_spectra(subject, split="validation")
    following = np.sqrt(spectra.variance * spectra.explained)
    expected = {
        "magnitude": spectra.magnitude,
        "baseline": spectra.baseline,
        "following": following,
    }
    for name, values in expected.items():  # Three digits are kept.
        np.testing.assert_allclose(records[-1][name], values.mean(axis=1), rtol=6e-3)
    errors = jaxfourier.answer_errors(subject, split="validation")
    modular = [errors.accuracy_mod_2, errors.accuracy_mod_5, errors.accuracy_mod_10]
    assert records[-1]["accuracy_modulo"] == pytest.approx(modular)
