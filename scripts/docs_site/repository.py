"""A mkdocs hook that lays the site out like the repository, so that links work in both.

The README is the home page, and the files in docs/ stay in docs/. A notebook becomes a page, and so
does every script, text file or folder outside docs/ that a page links to. No link is rewritten, so
mkdocs checks them all.
"""

import json
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

_LINKED_PATH = re.compile(r"\]\(([\w./-]+)[)# ]")
_LANGUAGES = {".cff": "yaml", ".py": "python", ".sbatch": "sh", ".toml": "toml", ".yml": "yaml"}


class ConvertedPage(File):
    """A page whose source is not Markdown. It keeps the source's path, which the links use."""

    def is_documentation_page(self) -> bool:
        return True


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.config_file_path).parent
    site = Files(file for file in files if file.src_dir != config.docs_dir)
    for file in files:
        if file.src_dir == config.docs_dir and file.inclusion.is_included():
            site.append(_site_file(root, f"docs/{file.src_uri}", config))
    for page_at_root in ("README.md", "CHANGELOG.md"):
        site.append(_site_file(root, page_at_root, config))

    unread = list(site.documentation_pages())
    while unread:
        for path in _linked_paths(unread.pop()):
            is_outside_docs = not path.startswith(("docs/", "."))
            if is_outside_docs and path not in site.src_uris and (root / path).exists():
                page = _site_file(root, path, config)
                page.inclusion = InclusionLevel.NOT_IN_NAV
                site.append(page)
                unread.append(page)
    return site


def _linked_paths(page: File) -> Iterator[str]:
    for link in _LINKED_PATH.findall(page.content_string):
        yield posixpath.normpath(posixpath.join(posixpath.dirname(page.src_uri), link))


def _site_file(root: Path, path: str, config: MkDocsConfig) -> File:
    source = root / path
    if source.is_dir():
        markdown = _folder_as_markdown(source, path)
    elif source.suffix == ".ipynb":
        markdown = _notebook_as_markdown(source)
    elif source.suffix == ".md" or path.startswith("docs/"):
        return File(path, str(root), config.site_dir, config.use_directory_urls)
    else:
        code = _code_block(source.read_text("utf-8"), _LANGUAGES.get(source.suffix, "text"))
        markdown = f"# `{path}`\n\n{code}"
    page = ConvertedPage.generated(config, path, content=markdown)
    page.dest_uri = f"{path.removesuffix('.ipynb')}.html"
    return page


def _folder_as_markdown(folder: Path, path: str) -> str:
    names = sorted(entry.name for entry in folder.iterdir())
    links = [
        f"- [`{name}`]({folder.name}/{name})"
        for name in names
        if not name.startswith((".", "__pycache__"))
    ]
    return "\n".join([f"# `{path}/`", "", *links])


def _notebook_as_markdown(notebook: Path) -> str:
    blocks = []
    for cell in json.loads(notebook.read_text("utf-8"))["cells"]:
        text = "".join(cell["source"])
        blocks.append(_code_block(text, "python") if cell["cell_type"] == "code" else text)
    return "\n\n".join(blocks)


def _code_block(code: str, language: str) -> str:
    # Four backticks, since the code may hold a block of three.
    return f"````{language}\n{code.rstrip()}\n````"
