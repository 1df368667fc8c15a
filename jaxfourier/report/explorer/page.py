"""Renders an exploration as one HTML file, which can be saved or shown in a notebook."""

import base64
import html
import json
import os
from dataclasses import is_dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from jaxfourier import storage
from jaxfourier.analyses.spectral.module_spectra import EXPLAINED
from jaxfourier.errors import InputError
from jaxfourier.fourier.basis import HIGH_BAND_PERIOD
from jaxfourier.fourier.significance import LEVEL
from jaxfourier.provenance import provenance
from jaxfourier.storage import PathLike
from jaxfourier.studies.exploring.exploration import Exploration

PAGE_NAME = "explorer.html"
_SIGNATURE = '<!doctype html>\n<!-- An explorer, written by "jaxfourier explore". -->\n'
_SCRIPTS = "data", "charts", "waves", "spectra", "heads", "neurons", "training", "main"
_FRAME_HEIGHT = 900


class Explorer:
    """An interactive page, as `explore` returns it. A notebook shows it as a cell's result.

    Attributes:
        html: The whole page. It needs no server and no network.
        models: The names of the models on the page.
        notes: A sentence about each model that is left out.
    """

    def __init__(self, title: str, exploration: Exploration) -> None:
        self.html = _render(title, exploration)
        self.models = [model.name for model in exploration.models]
        self.notes = exploration.notes
        self._title = title

    def __repr__(self) -> str:
        return f"<Explorer of {self._title}, with {', '.join(self.models)}>"

    def _repr_html_(self) -> str:
        """Return the page in a frame, which keeps its script and styles from the notebook's."""
        return (
            f'<iframe title="Explorer" sandbox="allow-scripts allow-downloads" width="100%" '
            f'height="{_FRAME_HEIGHT}" style="border: 0" srcdoc="{html.escape(self.html)}">'
            "</iframe>"
        )

    def save(self, path: PathLike) -> None:
        """Write the page to a file.

        Args:
            path: A file name that ends in .html, on a disk or on gs://. It may be that of an
                earlier explorer, which is replaced.

        Raises:
            InputError: If `path` cannot be written, or holds anything other than an explorer.
            StorageError: If writing the file fails.

        >>> explore(subject, limit=32).save("page.html")
        """
        storage.write_file(checked_page_path(path), self.html)


def checked_page_path(out: PathLike) -> Path:
    """Return the path for a page, after checking that writing there loses nothing."""
    path = storage.locate(out)
    with storage.reaching(path):
        is_folder = path.is_dir()
    if is_folder or path.suffix.lower() not in (".html", ".htm"):
        example = os.path.join(out, PAGE_NAME) if is_folder else "page.html"
        raise InputError(
            f"The explorer is one HTML file, and {out} does not name one. Give a file such as "
            f"{example}."
        )
    content = storage.read_if_present(path)
    if content is not None and not content.startswith(_SIGNATURE.encode()):
        raise InputError(
            f"{out} exists and is not an explorer, so it is left as it is. Choose another file "
            "with --out."
        )
    storage.require_writable(path.parent)
    return path


def _render(title: str, exploration: Exploration) -> str:
    assets = resources.files("jaxfourier.report.explorer") / "assets"

    def read(name: str) -> str:
        return (assets / name).read_text("utf-8")

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    models = exploration.models
    page = environment.from_string(read("page.html.jinja")).render(
        title=title,
        notes=exploration.notes,
        index=_to_json([{"arm": model.arm or model.name, "seed": model.seed} for model in models]),
        models=map(_to_json, models),
        style=read("page.css"),
        plotly=get_plotlyjs(),
        script="\n".join(read(f"{name}.js") for name in _SCRIPTS),
        provenance=provenance(),
        explained=EXPLAINED,
        level=LEVEL,
        high_band_period=HIGH_BAND_PERIOD,
    )
    # A file's name may hold bytes that are not UTF-8.
    return (_SIGNATURE + page).encode(errors="replace").decode()


def _to_json(value: object) -> str:
    """Return JSON that is safe inside a script element, whatever the user's texts are."""
    text = json.dumps(value, default=_encode, separators=(",", ":"), allow_nan=False)
    return text.replace("<", "\\u003c")


def _encode(value: Any) -> Any:
    """Convert what JSON lacks. An array of floats becomes float32 in base64, for data.js."""
    if is_dataclass(value):
        return vars(value)
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        content = base64.b64encode(value.astype("<f4").tobytes()).decode()
        return {"float32": content, "shape": value.shape}
    return value.tolist()
