"""The docs as a site: it builds strictly, its reference is complete, and its search works."""

import ast
import dataclasses
import html
import inspect
import json
import pkgutil
import re
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import get_args

import pytest
import typer

import jaxfourier
from jaxfourier.analyses.circuits.edges import EdgeAttribution
from jaxfourier.api.datasets import Dataset
from jaxfourier.cli.commands import app

ROOT = Path(__file__).parents[1]
# Their fields are settings and internal objects, which have no entries of their own.
WITH_PRIVATE_PARTS = Dataset, jaxfourier.Problems, jaxfourier.TransformerConfig


def build(folder, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", site]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The build fails on a broken link or anchor, and on a page that is not in the nav."""
    folder = tmp_path_factory.mktemp("site")
    built = build(ROOT, folder)
    assert built.returncode == 0, built.stderr
    return folder


@pytest.fixture(scope="module")
def entries(site):
    """The HTML under each heading of the reference, by the heading's anchor."""
    found = {}
    for path in [
        *site.glob("docs/reference/api-*.html"),
        site / "docs/reference/command-line.html",
    ]:
        _, *parts = re.split(r'<h[2-6] id="(.*?)"', path.read_text("utf-8").split("</article>")[0])
        found |= zip(parts[::2], parts[1::2], strict=True)
    return found


def text_of(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def full_name(kind):
    is_public = kind.__name__ in jaxfourier.__all__ and getattr(jaxfourier, kind.__name__) is kind
    return f"{'jaxfourier' if is_public else kind.__module__}.{kind.__name__}"


def public_objects():
    """Every public function, class, method and property, by its anchor."""
    found = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (jaxfourier, jaxfourier.fourier)
        for name in module.__all__
        if name not in ("__version__", "fourier")
    }
    for kind in (jaxfourier.Subject, jaxfourier.Transformer, EdgeAttribution):
        for name, member in vars(kind).items():
            if (name == "__call__" or not name.startswith("_")) and member.__doc__:
                found[f"{full_name(kind)}.{name}"] = getattr(member, "__func__", member)
    return found


def public_fields(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [field for field in fields if not field.name.startswith("_")]


def classes_in(annotation):
    """Our classes in an annotation, and those in their fields."""
    if inspect.isclass(annotation) and annotation.__module__.startswith("jaxfourier."):
        yield annotation
    if annotation not in WITH_PRIVATE_PARTS:
        for part in (*get_args(annotation), *(field.type for field in public_fields(annotation))):
            yield from classes_in(part)


def test_the_reference_has_every_public_name_and_no_other(entries, site):
    public = public_objects()
    # Result classes and records have their private module in the anchor.
    listed = {name for name in entries if re.fullmatch(r"jaxfourier\.(fourier\.)?\w+", name)}
    assert listed - public.keys() == set()
    assert public.keys() - entries.keys() == set()
    assert [name for name in public if "<p>" not in entries[name]] == []
    assert "jaxfourier.__version__" in (site / "docs/reference/api-overview.html").read_text(
        "utf-8"
    )


def test_signatures_show_the_values_of_the_defaults_and_examples_are_code(entries):
    for name, function in public_objects().items():
        if not inspect.isfunction(function):
            continue
        code = re.findall(r"<pre>(.*?)</pre>", entries[name], re.DOTALL)
        shown = ast.parse(f"def {text_of(code[0]).strip()}: ...").body[0].args
        defaults = [ast.literal_eval(node) for node in shown.defaults + shown.kw_defaults if node]
        parameters = inspect.signature(function).parameters.values()
        assert defaults == [p.default for p in parameters if p.default is not p.empty], name
        assert text_of(code[-1]).startswith(">>> "), name


def test_the_reference_has_every_result_and_record_with_its_fields(entries):
    returned = [
        inspect.signature(function).return_annotation
        for name, function in public_objects().items()
        if inspect.isfunction(function) and not name.startswith("jaxfourier.fourier.")
    ]
    records = [
        pkgutil.resolve_name(name)
        for name in re.findall(r"::: (\S+)", (ROOT / "docs/reference/api-records.md").read_text())
    ]
    classes = {kind for annotation in returned + records for kind in classes_in(annotation)}
    assert len(classes) > 60
    assert set(map(full_name, classes)) - entries.keys() == set(), "Add them to docs/reference/."
    # `Problems` also has fields for internal use, which its docstring leaves out.
    for kind in classes - {jaxfourier.Problems}:
        first_cells = re.findall(r"<tr[^>]*>\s*<td>(.*?)</td>", entries[full_name(kind)])
        shown = re.findall(r"\w+", text_of(" ".join(first_cells)))
        assert {field.name for field in public_fields(kind)} <= set(shown), kind
    assert "array (sites, layers, moduli)" in entries["jaxfourier.analyses.probing.probes.Probes"]


def test_the_reference_has_every_command_with_its_flags(entries):
    for name, command in typer.main.get_command(app).commands.items():
        text = text_of(entries[f"jaxfourier-{name}"])
        for parameter in command.params:
            flags = parameter.opts if parameter.param_type_name == "option" else []
            assert parameter.help in text and set(flags) <= set(re.findall(r"--[\w-]+", text)), name


@pytest.fixture
def address(site):
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_the_search_works_and_no_other_host_is_asked(address, browser):
    errors, requests = [], []
    with browser.new_page() as tab:
        tab.on("console", lambda message: errors.append(message.text))
        tab.on("pageerror", lambda error: errors.append(error.message))
        tab.on("request", lambda request: requests.append(request.url))
        tab.set_default_timeout(120_000)
        tab.goto(address)
        tab.get_by_role("textbox", name="Search").press_sequentially("edge_attribution")
        tab.locator(".md-search-result__link[href$='#jaxfourier.edge_attribution']").click()
        tab.wait_for_url(re.compile("api-functions.html"))
    assert errors == []
    assert [url for url in requests if not url.startswith(address)] == []


def test_the_build_refuses_broken_links_and_accepts_those_that_work_on_github(tmp_path):
    notebook = [
        {"cell_type": "markdown", "source": ["# Notes\n", "[x](../train/gone.py)"]},
        {"cell_type": "code", "source": ["print(1 < 2)"]},
    ]
    files = {
        "README.md": "# Home\n[x](docs/page.md#a--b-in-run_with_cache) [x](docs/notes.ipynb#notes)",
        "CHANGELOG.md": "# Changelog\n[x](docs/page.md#gone)",
        "docs/page.md": "# Page\n## A + b, in `run_with_cache`\n"
        "[x](../train/) [x](../README.md#home) [x](gone.md) [x](../gone)",
        "docs/forgotten.md": "# Forgotten",
        "docs/notes.ipynb": json.dumps({"cells": notebook}),
        "train/loop.py": "steps = 3",
        "mkdocs.yml": f"""
            INHERIT: {json.dumps(str(ROOT / "mkdocs.yml"))}
            nav: [README.md, CHANGELOG.md, docs/page.md, docs/notes.ipynb]
            hooks: [{json.dumps(str(ROOT / "scripts/docs_site/repository.py"))}]
            theme: mkdocs
            plugins: []
            watch: []""",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    built = build(tmp_path, tmp_path / "site")

    assert built.returncode != 0 and "with 5 warnings in strict mode" in built.stdout
    for fault in ("'../train/gone.py'", "'#gone'", "'gone.md'", "'../gone'", "- docs/forgotten.md"):
        assert fault in built.stderr
    assert 'href="train/loop.py.html"' in (tmp_path / "site/train.html").read_text("utf-8")
    assert "steps = 3" in text_of((tmp_path / "site/train/loop.py.html").read_text("utf-8"))
    assert "print(1 < 2)" in text_of((tmp_path / "site/docs/notes.html").read_text("utf-8"))
