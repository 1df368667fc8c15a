"""Every public function names its arguments, and has an example that works."""

import doctest
import inspect
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import jaxfourier
from jaxfourier.analyses.circuits.edges import EdgeAttribution

NAMES = {name: getattr(jaxfourier, name) for name in jaxfourier.__all__}
METHODS = {
    f"{kind.__name__}.{name}": getattr(kind, name)
    for kind in (jaxfourier.Subject, jaxfourier.Transformer, EdgeAttribution)
    for name, member in vars(kind).items()
    if (name == "__call__" or not name.startswith("_")) and member.__doc__
}
FUNCTIONS = METHODS | {
    name: function
    for name, function in (NAMES | vars(jaxfourier.fourier)).items()
    if inspect.isfunction(inspect.unwrap(function)) and not name.startswith("_")
}
FUNCTIONS["Transformer"] = jaxfourier.Transformer


@pytest.fixture(scope="module")
def folder(tmp_path_factory, smoke, grokked):
    folder = tmp_path_factory.mktemp("docstrings")
    shutil.copytree(smoke, folder / "runs/smoke")
    (folder / "runs/grokking").symlink_to(grokked)
    return folder


def test_none_is_overlooked():
    assert len(FUNCTIONS) >= 35
    assert {"sweep", "spectrum", "Transformer.__call__"} <= FUNCTIONS.keys()
    assert {f"Subject.{name}" for name in vars(jaxfourier.Subject) if name[0] != "_"} <= {*METHODS}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_its_arguments_are_named_and_its_example_runs(name, folder, monkeypatch):
    text = inspect.getdoc(FUNCTIONS[name])
    function = FUNCTIONS[name].__init__ if inspect.isclass(FUNCTIONS[name]) else FUNCTIONS[name]
    arguments = set(inspect.signature(function).parameters if callable(function) else ())
    arguments -= {"self", "subject"}
    assert arguments - set(re.findall(r"\w+", text.partition(">>>")[0])) == set()

    monkeypatch.chdir(folder)
    subject = jaxfourier.load("runs/smoke/scratch/seed-0")
    given = NAMES | {"np": np, "nnx": nnx, "Path": Path, "subject": subject}
    example = doctest.DocTestParser().get_doctest(text, given, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
