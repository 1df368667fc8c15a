"""The commands that collect answers as text, and analyse them."""

import os
from typing import Annotated, Any

import typer

import jaxfourier
from jaxfourier.cli.analyses import Arm, Dtype, Out, Revision, Seed, Split, Step, Task
from jaxfourier.cli.output import EXIT_FAILED, AsJson, exit_statuses, show, stop

_UNPARSED_SHOWN = 10
_CHARACTERS_SHOWN = 60


def ask(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A Hugging Face name, a model folder or a run; with --endpoint, its name there.",
        ),
    ],
    out: Annotated[
        str, typer.Option(metavar="FILE", help="The JSON Lines file to write, or to resume.")
    ],
    shots: Annotated[
        int, typer.Option(metavar="N", help="Solved examples from the training split.")
    ] = 0,
    task: Task = None,
    split: Split = "test",
    limit: Annotated[
        int | None, typer.Option(metavar="N", help="Ask only N questions. Default: all.")
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", help="The longest reply. Default: 16, or 256 with --endpoint."),
    ] = None,
    endpoint: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="An OpenAI-compatible API, such as http://127.0.0.1:8000/v1. "
            "Its key, if it needs one, comes from OPENAI_API_KEY.",
        ),
    ] = None,
    concurrency: Annotated[
        int | None, typer.Option(metavar="N", help="Requests to an endpoint at once. Default: 8.")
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
    show(document, _as_text, as_json)
    typer.echo(f"Answers: {out}", err=True)


def errors(
    file: Annotated[
        str,
        typer.Argument(metavar="FILE", help="CSV or JSON Lines, with the columns a, b and answer."),
    ],
    out: Out = None,
    task: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="addition or multiplication. Default: the file's, or addition."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show how far off the answers in a file are."""
    with exit_statuses():
        document = jaxfourier.file_errors(file, out, task=task)
    show(document, _as_text, as_json)
    if out:
        typer.echo(f"Figure: {os.path.join(out, 'errors.png')}", err=True)


def _as_text(errors: dict[str, Any]) -> str:
    total, wrong, unparsed = errors["total"], errors["wrong"], errors["unparsed"]
    lines = [
        f"Of {total:,} answers to {errors['task']}: {total - wrong - unparsed:,} right "
        f"({errors['accuracy']:.1%}), {wrong:,} wrong, {unparsed:,} unparsed."
    ]
    if wrong:
        share = errors["multiple_of_10_share"]
        lines += [
            f"Off by a multiple of 10: {errors['multiple_of_10']:,} of {wrong:,}, or "
            "{value:.1%} (95% interval {low:.1%} to {high:.1%}; chance {chance:.0%}).".format(
                **share
            ),
            f"Off by 2 or less: {errors['within_2']:,}. By 5 or less: {errors['within_5']:,}.",
        ]
    if unparsed:
        lines += ["Unparsed:", *map(_listed, errors["unparsed_answers"][:_UNPARSED_SHOWN])]
    if unparsed > _UNPARSED_SHOWN:
        lines.append(f"  and {unparsed - _UNPARSED_SHOWN:,} more, which --json lists.")
    return "\n".join(lines)


def _listed(row: dict[str, Any]) -> str:
    # Escaped, since a reply may hold what a console would obey or cannot show.
    answer = ascii(row["answer"][:_CHARACTERS_SHOWN])
    more = "..." * (len(row["answer"]) > _CHARACTERS_SHOWN)
    return f"  line {row['line']}, {row['reason']}: {answer}{more}"
