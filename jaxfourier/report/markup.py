"""The page's template, with the filters and the constants that its text uses."""

import json

import jinja2

from jaxfourier.analyses.circuit.neurons import WELL_FITTED
from jaxfourier.analyses.contrasts import Interval
from jaxfourier.analyses.peaks import ABOVE_BASELINE, EXPLAINED
from jaxfourier.analyses.seed_statistics import Spread, Spreads
from jaxfourier.fourier.significance import LEVEL
from jaxfourier.report import ablation_figures, circuit_figures, figures, grid_figure

_LONGEST_SETTING = 300


def page_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxfourier.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": _figure,
        "field": _field,
        "interval": _interval,
        "setting": _setting,
    }
    constants = {
        "level": LEVEL,
        "above_baseline": ABOVE_BASELINE,
        "explained": EXPLAINED,
        "well_fitted": WELL_FITTED,
        "arms_in_detail": figures.ARMS_IN_DETAIL,
        "grid_panels": grid_figure.MAX_PANELS,
        "grid_lines": grid_figure.MAX_LINES,
        "max_histograms": ablation_figures.MAX_HISTOGRAMS,
        "max_frequencies": circuit_figures.MAX_FREQUENCIES,
        "max_heads": circuit_figures.MAX_HEADS,
    }
    return environment.get_template("page.html.jinja", globals=constants)


def _field(spreads: Spreads, name: str) -> Spread:
    deviation = float(spreads.deviation[name]) if spreads.deviation else None
    return Spread(float(spreads.mean[name]), deviation)


def _figure(value: Spread | float | None, form: str) -> str:
    if isinstance(value, Spread):
        deviation = "" if value.deviation is None else f" ± {_figure(value.deviation, form)}"
        return _figure(value.mean, form) + deviation
    if value is not None and form == ".4f" and 0 < value < 1e-3:
        form = ".1e"  # A grokked model's loss would read as zero.
    return "–" if value is None else format(value, form)


def _interval(interval: Interval, form: str) -> str:
    mean, low, high = (_figure(value, form) for value in vars(interval).values())
    return mean if interval.low is None else f"{mean} ({low} to {high})"


def _setting(value: object) -> str:
    text = "–" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_SETTING else f"{text[:_LONGEST_SETTING]}…"
