"""The error analysis of a file of answers."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from jaxfourier.analyses.behaviour.file_errors import FileErrors, score_rows
from jaxfourier.analyses.behaviour.reply_errors import score_replies
from jaxfourier.answers.own_problems import own_records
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
    """Analyse the errors in a file of answers.

    Args:
        file: A CSV, JSON Lines or JSON file with the columns a, b and answer, or any file that
            `ask` has written.
        out: A folder to write errors.json, errors.png and errors.svg into. By default, nothing is
            written.
        task: The task's name. By default, the one that the rows name. Rows of another task are left
            out. If the file names no task, it is read as addition, or refused if its answers fit
            another operation far better.
        columns: A dictionary from "a", "b", "operands", "answer", "task" or "model" to the file's
            own name for that column. If the file has both `answer` and a column such as `response`,
            this must say which of them holds the model's reply.

    Returns:
        A dictionary with the fields of the record `FileErrors`, such as "total", "accuracy" and
        "histogram". Its "by_model" has the same counts for each model in the file. Its `to_frame()`
        method gives a table, and `plot` draws it.

    Raises:
        InputError: If the file cannot be read, lacks a column or does not fit the task, or if the
            results would overwrite it.

    >>> _ = Path("replies.csv").write_text("a,b,answer\\n15,93,118\\n")
    >>> file_errors("replies.csv")["multiple_of_10"]
    1
    """
    path = locate(file)
    if out is not None:
        require_writable(locate(out))
        if locate(out) / "errors.json" == path:
            raise InputError(f"The results would overwrite {file}. Choose another --out.")
    if records := own_records(path):
        if task or columns:
            raise InputError(f"{file} has its own right answers. Leave out --task and --column.")
        errors = score_replies(records)
    else:
        errors = score_rows(read_rows(path, columns), task)
    document = asdict(errors)
    for counts in (document, *document["by_model"].values()):
        if records and records[0]["expected"] is None:  # The problems had no answers.
            counts["accuracy"] = None
        counts["histogram"] = {str(offset): count for offset, count in counts["histogram"].items()}
    if out is not None:
        write_json(locate(out) / "errors.json", document)
        from jaxfourier.report.figures.style import save_figure

        save_figure(_figure(path.name, errors), locate(out), "errors")
    return Document(document, partial(_table, document), partial(_figure, path.name, errors))


# These import pandas, Matplotlib and JAX only when called, since the counts need none of them.


def _table(document: dict[str, Any]) -> Any:
    import pandas as pd

    by_model = document["by_model"] or {None: document}
    rows = [{"model": name} | counts for name, counts in by_model.items()]
    scalar_rows = [
        {key: value for key, value in row.items() if type(value) not in (list, dict)}
        for row in rows
    ]
    return pd.DataFrame(scalar_rows)


def _figure(name: str, errors: FileErrors) -> Any:
    from jaxfourier.report.figures.errors_figure import draw_file_errors

    return draw_file_errors(name, errors)
