"""The circuit's document as tables."""

from collections.abc import Callable, Iterable, Sequence

from jaxfourier.report.lines import Line, flat_line

_IDENTITY = ("name", "arm", "seed", "step")
_HEADLINE = ("operation", "modulus", "accuracy", "loss", "train_accuracy", "test_accuracy")
_PER_NEURON = ("frequency", "fit", "writes_to", "write_share")


def circuit_tables(runs: Sequence[Line]) -> dict[str, list[Line]]:
    tables = {
        name: [
            {key: run[key] for key in _IDENTITY} | flat_line(line)
            for run in runs
            for line in lines(run)
        ]
        for name, lines in _TABLES.items()
    }
    return {name: lines for name, lines in tables.items() if lines}


def _headline(run: Line) -> list[Line]:
    key = " ".join(map(str, run["key_frequencies"]))
    return [{name: run[name] for name in _HEADLINE} | {"key_frequencies": key}]


def _neurons(run: Line) -> Iterable[Line]:
    for neuron, cells in enumerate(zip(*(run["neurons"][at] for at in _PER_NEURON), strict=True)):
        yield {"neuron": neuron} | dict(zip(_PER_NEURON, cells, strict=True))


def _of_mechanism(lines: Callable[[Line], Iterable[Line]]) -> Callable[[Line], Iterable[Line]]:
    return lambda run: lines(run["mechanism"]) if run["mechanism"] else ()


_TABLES: dict[str, Callable[[Line], Iterable[Line]]] = {
    "circuit": _headline,
    "circuit-frequencies": lambda run: run["frequencies"],
    "circuit-neurons": _neurons,
    "circuit-heads": lambda run: run["heads"],
    "circuit-progress": lambda run: run["progress"],
    "circuit-maps": _of_mechanism(lambda at: at["readout"]["maps"]),
    "circuit-stages": _of_mechanism(lambda at: at["stages"]),
    "circuit-cancellations": _of_mechanism(lambda at: at["cancellations"]),
    "circuit-replacements": _of_mechanism(lambda at: at["replacements"]),
    "circuit-ablations": _of_mechanism(
        lambda at: ({"ablation": name} | score for name, score in at["ablations"].items())
    ),
}
