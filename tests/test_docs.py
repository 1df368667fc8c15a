import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import typer

import jaxfourier
from jaxfourier.analyses.core.table import analyses_of
from jaxfourier.cli.commands import app
from jaxfourier.config.settings import Arm
from jaxfourier.config.study import flatten, parse_study
from jaxfourier.config.study_file import preset_names
from jaxfourier.models.context import SITES
from jaxfourier.studies.claims import addition, grokking

ROOT = Path(__file__).parents[1]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def test_every_study_key_is_documented_with_its_default():
    documented = dict(re.findall(r"^\| `([\w.]+)` \| (.*?) \|", page("study.md"), re.MULTILINE))
    for key, default in flatten(Arm().model_dump()).items():
        assert key in documented
        if default is not None:
            assert tomllib.loads(f"x = {documented[key].strip('`')}")["x"] == default, key


def test_the_example_study_is_valid():
    [example] = re.findall(r"```toml\n(.*?)```", page("study.md"), re.DOTALL)
    assert list(parse_study(tomllib.loads(example)).arms) == ["frozen", "scratch"]


def test_every_preset_site_analysis_and_command_is_documented():
    assert [name for name in preset_names() if f"`{name}`" not in page("study.md")] == []
    assert [name for name in SITES if f"`{name}`" not in page("python.md")] == []
    assert [name for name in analyses_of("analyze") if f"`{name}`" not in page("analyses.md")] == []
    commands = typer.main.get_command(app).commands
    assert [name for name in commands if f"`{name} " not in page("commands.md")] == []


def test_every_claim_is_documented_with_its_threshold():
    rows = {line.split(" | ")[0].strip("| `"): line for line in page("claims.md").splitlines()}
    for rule in (*addition.RULES, *grokking.RULES):
        assert (
            f"| {rule.claim} | {rule.measure} | {rule.paper} | {rule.threshold} |" in rows[rule.key]
        )


def test_the_citation_has_our_version():
    assert f"\nversion: {jaxfourier.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")


def test_the_readme_lists_every_page_outside_the_reference_folder():
    readme = (ROOT / "README.md").read_text("utf-8")
    pages = [*ROOT.glob("docs/*.md"), *ROOT.glob("docs/*.ipynb")]
    assert [path.name for path in pages if f"(docs/{path.name})" not in readme] == []


@pytest.mark.parametrize("name", ["library.md", "python.md", "heads-and-edges.md"])
def test_the_python_of_a_page_runs(name, smoke, tmp_path, monkeypatch):
    """The desk study takes minutes, so a run of `smoke` stands in for it."""
    shutil.copytree(smoke, tmp_path / "runs/desk")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)
    names = {}
    for block in blocks:
        exec(block.replace('arm="frozen"', 'arm="scratch"'), names)
    assert len(blocks) >= 4 and isinstance(names["subject"], jaxfourier.Subject)


def test_every_command_in_the_docs_has_valid_flags():
    texts = [path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]]
    blocks = "".join(re.findall(r"```sh\n(.*?)```", "".join(texts), re.DOTALL)).replace("\\\n", "")
    lines = re.findall(r"^jaxfourier (.*?)(?: [>|] .*)?$", blocks, re.MULTILINE)
    commands = typer.main.get_command(app).commands
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        commands[name].make_context(name, arguments)
    assert len(lines) > 30
