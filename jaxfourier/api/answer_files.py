"""Analyse a file of answers."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from jaxfourier.analyses.behaviour.file_errors import FileErrors, score_rows
from jaxfourier.answers.reading import read_rows
from jaxfourier.errors import InputError
from jaxfourier.report.data.document import Document
from jaxfourier.storage import PathLike, locate, require_writable, write_json


def file_errors(
    file: PathLike,
    out: PathLike | None = None,
    *,
    task: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The error analysis of a CSV, JSON Lines or JSON `file` with the columns a, b and answer.

    `columns` gives the file's own names for a, b, operands, answer, task or model. A file that
    has both `answer` and a column such as `response` needs it, to say which holds the reply.
    `task` defaults to the one that the rows name; rows of another are left out. A file that names
    none is taken for addition, or refused if its answers fit another operation far better. With
    `out`, that folder also gets errors.json, errors.png and errors.svg.

    >>> _ = Path("replies.csv").write_text("a,b,answer\\n15,93,118\\n")
    >>> file_errors("replies.csv")["multiple_of_10"]
    1
    """
    path = locate(file)
    if out is not None:
        require_writable(locate(out))
        if locate(out) / "errors.json" == path:
            raise InputError(f"The results would overwrite {file}. Choose another --out.")
    errors = score_rows(read_rows(path, columns), task)
    document = asdict(errors)
    for counts in (document, *document["by_model"].values()):
        counts["histogram"] = {str(miss): often for miss, often in counts["histogram"].items()}
    if out is not None:
        write_json(locate(out) / "errors.json", document)
        from jaxfourier.report.figures.style import save_figure

        save_figure(_figure(path.name, errors), locate(out), "errors")
    return Document(document, partial(_table, document), partial(_figure, path.name, errors))


# These bring in pandas, Matplotlib and JAX, which the counts alone should not wait for.


def _table(document: dict[str, Any]) -> Any:
    import pandas as pd

    rows = [{"model": name} | it for name, it in (document["by_model"] or {None: document}).items()]
    kept = [{key: it for key, it in row.items() if type(it) not in (list, dict)} for row in rows]
    return pd.DataFrame(kept)


def _figure(name: str, errors: FileErrors) -> Any:
    from jaxfourier.report.figures.errors_figure import draw_file_errors

    return draw_file_errors(name, errors)
