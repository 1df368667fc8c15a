import numpy as np
import pytest

from jaxfourier import InputError
from jaxfourier.fourier.bands import expand_each, off_peak_components, parse_band


@pytest.mark.parametrize(
    ("text", "removed"),
    [
        ("low", range(1, 50)),
        ("High", range(50, 261)),
        ("modular", [52, 104, 156, 208, 260]),
        ("10, 5,3.33,2.5,2", [52, 104, 156, 208, 260]),
        ("13,13.0", [40]),
        ("keep:2", range(1, 260)),
        ("keep:520", range(2, 261)),
        ("keep:low", range(50, 261)),
    ],
)
def test_what_a_band_removes(text, removed):
    assert parse_band(text, 520, 50).removed == tuple(removed)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("100", r"520/k for k = 1\.\.260.*nearest are 104 and 86.67"),
        ("1", "not on a bin"),
        *(
            (text, "low, high, modular")
            for text in ("lo", "", "5,", "0", "-5", "nan", "inf", "keep:")
        ),
    ],
)
def test_refuses(text, message):
    with pytest.raises(InputError, match=message):
        parse_band(text, 520, 50)


@pytest.mark.parametrize("size", [2, 7, 520, 6000])
def test_each_names_every_component_once(size):
    bands = [parse_band(name, size, 1) for name in expand_each("each", size)]
    assert [(band.removed, band.component) for band in bands] == [
        ((k,), k) for k in range(1, size // 2 + 1)
    ]
    assert expand_each("keep:each", size) == [f"keep:{band.name}" for band in bands]


def test_a_control_has_as_many_components_of_each_band_away_from_every_peak():
    magnitudes = np.ones(261)
    magnitudes[130] = 3
    band = parse_band("104,13,5,2", 520, 50)
    draws = np.array([off_peak_components(band, magnitudes, 50, seed) for seed in range(200)])
    assert ((draws < 50).sum(axis=1) == 2).all() and draws.shape == (200, 4)
    assert np.abs(draws[..., None] - [5, 40, 52, 104, 156, 208, 260]).min() == 3
    assert 130 not in draws and 0 not in draws and len(np.unique(draws)) > 150
    assert off_peak_components(parse_band("2", 10, 1), np.ones(6), 1, 0) is None
