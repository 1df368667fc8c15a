"""The commands that collect answers as text, and analyse them."""

from typing import Annotated

import typer

import jaxfourier
from jaxfourier.cli import answer_text
from jaxfourier.cli.options import Arm, Dtype, Out, Revision, Seed, Split, Step, Task, option
from jaxfourier.cli.output import EXIT_FAILED, AsJson, exit_statuses, point_to_figure, show, stop


def ask(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A Hugging Face name, a model folder or a run; with --endpoint, its name there.",
        ),
    ],
    out: Annotated[str, option("FILE", "The JSON Lines file to write, or to resume.")],
    shots: Annotated[int, option("N", "Solved examples from the training split.")] = 0,
    task: Task = None,
    split: Split = "test",
    limit: Annotated[int | None, option("N", "Ask only N questions. Default: all.")] = None,
    max_tokens: Annotated[
        int | None,
        option("N", "The longest reply. Default: 16, or 256 with --endpoint."),
    ] = None,
    endpoint: Annotated[
        str | None,
        option(
            "URL",
            "An OpenAI-compatible API, such as http://127.0.0.1:8000/v1. "
            "Its key, if it needs one, comes from OPENAI_API_KEY.",
        ),
    ] = None,
    concurrency: Annotated[
        int | None, option("N", "Requests to an endpoint at once. Default: 8.")
    ] = None,
    arm: Arm = None,
    seed: Seed = None,
    step: Step = None,
    revision: Revision = None,
    dtype: Dtype = "float32",
    as_json: AsJson = False,
) -> None:
    """Collect a local model's or an endpoint's answers in a file."""
    with exit_statuses():
        try:
            document = jaxfourier.ask(
                model,
                out,
                shots=shots,
                task=task,
                split=split,
                limit=limit,
                max_tokens=max_tokens,
                endpoint=endpoint,
                concurrency=concurrency,
                arm=arm,
                seed=seed,
                step=step,
                revision=revision,
                dtype=dtype,
            )
        except ConnectionError as error:
            stop(f"Error: {error}", EXIT_FAILED)
    show(document, answer_text.summary, as_json)
    typer.echo(f"Answers: {out}", err=True)


def errors(
    file: Annotated[
        str,
        typer.Argument(metavar="FILE", help="CSV or JSON Lines, with the columns a, b and answer."),
    ],
    out: Out = None,
    task: Annotated[
        str | None,
        option("NAME", "addition or multiplication. Default: the file's, or addition."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show how far off the answers in a file are."""
    with exit_statuses():
        document = jaxfourier.file_errors(file, out, task=task)
    show(document, answer_text.summary, as_json)
    if out:
        point_to_figure(out, "errors")
