"""The first code block of each how-to page, run as a reader would run it.

That block must work offline and in a few seconds, in a folder that has only `runs/desk`. It is
Python that prints or writes something, or `jaxfourier …` commands, or a study in TOML followed by
the commands that name its file.
"""

import re
import shlex
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import yaml

from tests.support import invoke
from tests.test_docs import test_the_python_of_a_page_runs as python_of_whole_pages

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [
    "asking.md",
    "devices.md",
    "explorer.md",
    "extending.md",
    "figures.md",
    "heads-and-edges.md",
    "launch.md",
    "library.md",
    "long-numbers.md",
    "models.md",
    "own-problems.md",
    "python.md",
    "training.md",
    "transformerlens.md",
]
# Other tests run all the Python of these pages: test_extending.py, and one in test_docs.py.
RUN_ELSEWHERE = {"extending.md", *python_of_whole_pages.pytestmark[0].args[1]}


def code_blocks(page):
    """Each block's language and code, with the stand-in's arm in place of `frozen`."""
    text = (DOCS / page).read_text("utf-8")
    text = re.sub(r'(arm="|--arm[ =]|runs/desk/)frozen', r"\1scratch", text)
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands_of(script):
    """The arguments of each command."""
    lines = (shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines())
    commands = [words for words in lines if words]
    assert {words[0] for words in commands} == {"jaxfourier"}
    return [words[1:] for words in commands]


def files_in(path):
    return {file for file in (path, *path.rglob("*")) if file.is_file() and file.stat().st_size}


def run_command(arguments):
    is_dry_run = "--dry-run" in arguments
    assert is_dry_run or arguments[0] != "launch", "This would start a machine in the cloud."
    assert "--endpoint" not in arguments, "This would need a server."
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    assert result.stdout.strip()
    if "--out" in arguments and not is_dry_run:
        assert files_in(Path(arguments[arguments.index("--out") + 1]))


@pytest.fixture
def readers_folder(smoke, tmp_path, monkeypatch):
    """The desk study takes minutes, so a run of `smoke` stands in for it."""
    shutil.copytree(smoke, tmp_path / "runs/desk")
    monkeypatch.chdir(tmp_path)
    # With the usual cache, a block that needs a download would pass on some machines.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "no-models"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path


def test_every_how_to_page_of_the_site_is_listed_here():
    site = yaml.load((DOCS.parent / "mkdocs.yml").read_text("utf-8"), yaml.BaseLoader)
    [entries] = (group["How-to"] for group in site["nav"] if "How-to" in group)
    names = {Path(path).name for entry in entries for path in entry.values()}
    assert names - {*PAGES} <= {"testing.md"}  # Its command runs these tests.


@pytest.mark.parametrize("page", PAGES)
def test_a_page_has_code_before_its_first_section(page):
    opening, _, _ = (DOCS / page).read_text("utf-8").partition("\n## ")
    assert "\n```" in opening
    languages = ["python"] if page in RUN_ELSEWHERE else ["python", "sh", "toml"]
    assert code_blocks(page)[0][0] in languages


@pytest.mark.parametrize("page", [page for page in PAGES if page not in RUN_ELSEWHERE])
def test_the_first_block_of_a_page_runs(page, readers_folder, capsys):
    (language, code), *later_blocks = code_blocks(page)
    if language == "python":
        before = files_in(readers_folder)
        exec(code, {})
        assert capsys.readouterr().out.strip() or files_in(readers_folder) - before
        return
    if language == "toml":
        study, (language, code) = code, later_blocks[0]
        [name] = {word for words in commands_of(code) for word in words if word.endswith(".toml")}
        Path(name).write_text(study, "utf-8")
    assert language == "sh"
    for arguments in commands_of(code):
        run_command(arguments)
