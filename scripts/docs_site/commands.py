"""A mkdocs hook that puts Typer's own documentation of the commands in place of a marker."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig

_MARKER = "<!-- The site lists the commands here. -->"


def on_page_markdown(markdown: str, config: MkDocsConfig, **_: Any) -> str:
    if _MARKER not in markdown:
        return markdown
    # In a process of its own, so that a preview follows changes to the commands.
    typer = [sys.executable, "-X", "utf8", "-m", "typer", "jaxfourier.cli.commands"]
    text = subprocess.check_output(
        [*typer, "utils", "docs", "--name", "jaxfourier"],
        cwd=Path(config.config_file_path).parent,
        encoding="utf-8",
    )
    # The page has its own opening, and the type of every argument is text.
    commands = re.sub(r" <\w+>`:", "`:", text[text.index("\n## ") :])
    return markdown.replace(_MARKER, commands)
