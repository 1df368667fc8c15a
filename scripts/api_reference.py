"""Write docs/api.md from the public API's signatures and docstrings, and the commands' help.

Run it as `python -m scripts.api_reference`.
"""

import ast
import dataclasses
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import typer

import jaxfourier
from jaxfourier.analyses.behaviour.file_errors import FileErrors
from jaxfourier.analyses.causal.ablation_rows import AblationRow, ArmRow
from jaxfourier.analyses.circuits.edges import EdgeAttribution
from jaxfourier.analyses.modular.circuits import Circuit
from jaxfourier.analyses.spectral.embedding_spectra import Spectrum
from jaxfourier.api.datasets import Dataset
from jaxfourier.cli.commands import app
from jaxfourier.studies.claims.verdicts import Claim
from jaxfourier.studies.contrasts import Contrast, GridRow
from jaxfourier.studies.dynamics import Onset

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

_OPENING = """# API reference

`python -m scripts.api_reference` writes this page from the docstrings, so change those.
[python.md](python.md) shows the calls in use. `jaxfourier.__version__` is the version."""
_NOTES = {
    "Result classes": "An analysis's result is frozen, its arrays are NumPy's, and `to_frame()` "
    "gives its table.",
    "JSON records": "Objects in the commands' JSON, which have these keys. Arrays are lists there.",
}
# Those that other pages link to. The records inside them follow by themselves.
_RECORDS = Spectrum, AblationRow, ArmRow, FileErrors, Contrast, GridRow, Onset, Claim, Circuit


def page() -> str:
    public = {name: getattr(jaxfourier, name) for name in jaxfourier.__all__}
    functions = {name: it for name, it in public.items() if inspect.isfunction(it)}
    members = {
        f"Subject.{name}": getattr(member, "__func__", member)
        for name, member in vars(jaxfourier.Subject).items()
        if not name.startswith("_")
    }
    model = {
        "class Transformer": jaxfourier.Transformer,
        "class TransformerConfig": jaxfourier.TransformerConfig,
    }
    for name, member in vars(jaxfourier.Transformer).items():
        if (name == "__call__" or not name.startswith("_")) and member.__doc__:
            model[f"Transformer.{name}"] = getattr(member, "__func__", member)
    kernels = {
        f"fourier.{name}": getattr(jaxfourier.fourier, name) for name in jaxfourier.fourier.__all__
    }
    edge_methods = {
        f"EdgeAttribution.{name}": getattr(EdgeAttribution, name)
        for name in ("to_frame", "circuit", "faithfulness_curve")
    }
    errors = {
        name: it
        for name, it in public.items()
        if inspect.isclass(it) and issubclass(it, BaseException)
    }
    results = {
        f"class {kind.__name__}": kind
        for call in (members | functions | edge_methods).values()
        for kind in _with_parts(_returned(call))
        if kind not in (jaxfourier.Subject, *model.values())
    }
    records = {
        f"record {kind.__name__}": kind
        for record in _RECORDS
        for kind in _with_parts(record)
        if kind not in results.values()
    }
    commands = typer.main.get_command(app).commands
    groups = {
        "Functions": functions,
        "The Flax model": model,
        "A model to study": {"class Subject": jaxfourier.Subject} | members,
        "Result classes": results | edge_methods,
        "Fourier kernels": kernels,
        "Errors": errors,
        "Commands": {f"jaxfourier {name}": command for name, command in commands.items()},
        "JSON records": records,
    }
    contents = (f"- **{title}**: {', '.join(map(_link, it))}" for title, it in groups.items())
    parts = [_OPENING, _markdown(jaxfourier), "\n".join(contents)]
    for title, entries in groups.items():
        parts += [f"## {title}", _NOTES.get(title, "")]
        for name, entry in entries.items():
            described = _options(entry) if title == "Commands" else _described(name, entry)
            parts += [f"### `{name}`", *described]
    return "\n\n".join(filter(None, parts)) + "\n"


def _described(name: str, entry: Any) -> Iterator[str]:
    if inspect.isfunction(entry):
        yield f"```python\n{_signature(name, entry)}\n```"
        if (kind := _returned(entry)) and not name.startswith("fourier."):
            yield f"Returns {_link(f'class {kind.__name__}')}."
    elif inspect.isclass(entry) and issubclass(entry, BaseException):
        yield f"Derives from `{entry.__base__.__name__}`."
    if dataclasses.is_dataclass(entry) and "Attributes:" not in entry.__doc__:
        yield from _fields(entry)
    else:
        yield _markdown(entry)


def _signature(name: str, function: Any) -> str:
    """Without the annotations, which name private aliases."""
    parameters = inspect.signature(function).parameters.values()
    bare = [it.replace(annotation=it.empty) for it in parameters if it.name not in ("self", "cls")]
    lines = [name]
    for word in re.split(r"(?<=,) ", str(inspect.Signature(bare))):
        if lines == [name]:
            lines[0] += word
        elif len(lines[-1]) + len(word) < 100:
            lines[-1] += f" {word}"
        else:
            lines.append(f"    {word}")
    return "\n".join(lines)


def _markdown(entry: Any) -> str:
    """An example becomes a block of code, and a section such as Args a list."""
    paragraphs = []
    for text in (inspect.getdoc(entry) or "").split("\n\n"):
        if text.startswith(">>>"):
            text = f"```pycon\n{text}\n```"
        elif re.match(r"\w+:\n", text):
            items = re.findall(r"^ {4}(\w[\w, ]*): (.*(?:\n {5,}.*)*)", text, re.MULTILINE)
            bullets = "\n".join(
                f"- `{names.replace(', ', '`, `')}`: {' '.join(meaning.split())}"
                for names, meaning in items
            )
            heading, _, body = text.partition("\n")
            text = f"{heading}\n\n{bullets}" if items else " ".join([heading, *body.split()])
        paragraphs.append(text)
    return "\n\n".join(paragraphs)


def _fields(kind: type) -> Iterator[str]:
    """From the source, since Python keeps no docstring of a field."""
    bases = filter(dataclasses.is_dataclass, reversed(kind.__mro__))
    sources = [ast.parse(inspect.getsource(base)).body[0] for base in bases]
    yield ast.get_docstring(sources[-1]) or ""
    rows: list[list[str]] = []
    pairs = (pair for source in sources for pair in itertools.pairwise([None, *source.body]))
    for before, node in pairs:
        if isinstance(node, ast.AnnAssign):
            # Float[np.ndarray, "layers neurons"] becomes array (layers, neurons).
            shown = re.sub(
                r"\w+\[np\.ndarray, '(.*?)'\]",
                lambda shape: f"array ({', '.join(shape[1].split())})",
                ast.unparse(node.annotation),
            )
            shown = shown.replace("np.ndarray", "array").replace(" | ", " or ")
            rows.append([f"`{ast.unparse(node.target)}`", f"`{shown}`", ""])
        elif isinstance(node, ast.Expr) and isinstance(before, ast.AnnAssign):
            rows[-1][2] = " ".join(ast.literal_eval(node.value).split())
    yield _table(["field", "type", "note"], rows)


def _options(command: Any) -> Iterator[str]:
    yield command.help
    rows = []
    for option in command.params:
        is_flag = getattr(option, "is_flag", False)
        flags = [", ".join(option.opts)] if option.param_type_name == "option" else []
        usage = " ".join([*flags, *([] if is_flag else [option.metavar or option.name.upper()])])
        default = "" if is_flag or option.default is None else f" Default: {option.default}."
        rows.append([f"`{usage}`", f"{option.help}{' Required.' if option.required else default}"])
    yield _table(["argument", "meaning"], rows)


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _returned(call: Any) -> type | None:
    kind = inspect.signature(call).return_annotation if inspect.isfunction(call) else None
    return kind if _is_ours(kind) else None


def _with_parts(kind: Any) -> Iterator[type]:
    """Our classes in an annotation, and those in their fields."""
    if _is_ours(kind):
        yield kind
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    # These describe their fields in their docstrings.
    if kind in (Dataset, EdgeAttribution, jaxfourier.Problems, jaxfourier.TransformerConfig):
        return
    for part in (*get_args(kind), *(field.type for field in fields)):
        yield from _with_parts(part)


def _is_ours(kind: Any) -> bool:
    return inspect.isclass(kind) and kind.__module__.startswith("jaxfourier.")


def _link(name: str) -> str:
    anchor = name.lower().replace(".", "").replace(" ", "-")
    return f"[`{name.split()[-1]}`](#{anchor})"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
