"""Defines the commands that collect answers as text and analyse them."""

from typing import Annotated, Any

import typer

import jaxfourier
from jaxfourier.cli import options
from jaxfourier.cli.options import forwarded, option
from jaxfourier.cli.output import EXIT_FAILED, AsJson, aligned, point_to_figure, show, stop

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
    out: Annotated[str, option("FILE", "The JSON Lines file to write, or to resume.")],
    shots: Annotated[int, option("N", "Solved examples from the training split.")] = 0,
    task: options.Task = None,
    problems: options.Problems = None,
    columns: options.Columns = None,
    classes: options.Classes = None,
    split: options.Split = "test",
    limit: Annotated[int | None, option("N", "Ask only N questions. Default: all.")] = None,
    max_tokens: Annotated[
        int | None, option("N", "The longest reply. Default: 16, or 256 in a chat.")
    ] = None,
    endpoint: Annotated[
        str | None,
        option(
            "URL",
            "An OpenAI-compatible API, such as http://127.0.0.1:8000/v1. "
            "Its key, if it needs one, comes from OPENAI_API_KEY.",
        ),
    ] = None,
    completions: Annotated[
        bool,
        typer.Option("--completions", help="Ask an endpoint's base model, in plain text."),
    ] = False,
    chat: Annotated[
        bool, typer.Option("--chat", help="Ask a local model through its chat template.")
    ] = False,
    reasoning_effort: Annotated[
        str | None, option("LEVEL", "How long a reasoning model thinks, such as low or high.")
    ] = None,
    enable_thinking: Annotated[
        bool | None,
        typer.Option(
            "--enable-thinking/--no-enable-thinking",
            help="Turn a model's reasoning on or off. Default: the model's own choice.",
            show_default=False,
        ),
    ] = None,
    concurrency: Annotated[
        int | None, option("N", "Requests to an endpoint at once. Default: 8.")
    ] = None,
    arm: options.Arm = None,
    seed: options.Seed = None,
    step: options.Step = None,
    revision: options.Revision = None,
    dtype: options.Dtype = "float32",
    as_json: AsJson = False,
) -> None:
    """Collect a local model's or an endpoint's answers in a file."""
    try:
        show(jaxfourier.ask(**forwarded(locals())), _as_text, as_json)
    except ConnectionError as error:
        stop(f"Error: {error}", EXIT_FAILED)
    typer.echo(f"Answers: {out}", err=True)


def errors(
    file: Annotated[
        str,
        typer.Argument(metavar="FILE", help="CSV or JSON, with the columns a, b and answer."),
    ],
    out: options.Out = None,
    task: Annotated[
        str | None,
        option(
            "NAME", "addition, subtraction or multiplication. Default: the file's, or addition."
        ),
    ] = None,
    columns: Annotated[
        list[str] | None,
        option(
            "NAME=THEIRS",
            "The file's own name for a, b, operands, answer, task or model.",
            "--column",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show how far off the answers in a file are."""
    names = options.column_names(columns)
    show(jaxfourier.file_errors(file, out, task=task, columns=names), _as_text, as_json)
    if out:
        point_to_figure(out, "errors")


def _as_text(errors: dict[str, Any]) -> str:
    total, wrong, unparsed = errors["total"], errors["wrong"], errors["unparsed"]
    if errors["accuracy"] is None:
        return f"The file has {total:,} replies. Their problems have no answers to score them by."
    lines = [
        f"Of {total:,} answers to {errors['task']}: {total - wrong - unparsed:,} right "
        f"({errors['accuracy']:.1%}), {wrong:,} wrong, {unparsed:,} unparsed."
    ]
    if other_tasks := errors["other_tasks"]:
        lines.append(f"Left out, as of other tasks: {sum(other_tasks.values()):,} rows.")
    if (last_numbers := errors["last_number_accuracy"]) is not None:
        lines.append(f"The last number is right in {last_numbers:.1%}.")
    if wrong and errors["multiple_of_10"] is not None:
        share = errors["multiple_of_10_share"]
        lines += [
            f"Off by a multiple of 10: {errors['multiple_of_10']:,} of {wrong:,}, or "
            "{value:.1%} (95% interval {low:.1%} to {high:.1%}; chance {chance:.0%}).".format(
                **share
            ),
            f"Off by 2 or less: {errors['within_2']:,}. By 5 or less: {errors['within_5']:,}.",
        ]
    if len(by_model := errors["by_model"]) > 1:
        lines.insert(0, f"The file holds {len(by_model):,} models. Pooled:")
        lines += ["", _model_table(by_model)]
        if unparsed:
            lines.append("")
    if unparsed:
        lines += ["Unparsed:", *map(_unparsed_line, errors["unparsed_answers"][:_UNPARSED_SHOWN])]
    if unparsed > _UNPARSED_SHOWN:
        lines.append(f"  and {unparsed - _UNPARSED_SHOWN:,} more, which --json lists.")
    return "\n".join(lines)


def _model_table(by_model: dict[str, dict[str, Any]]) -> str:
    rows = [["model", "answers", "right", "wrong", "unparsed", "off by tens", "95% interval"]]
    for name, counts in by_model.items():
        total, wrong, unparsed = counts["total"], counts["wrong"], counts["unparsed"]
        numbers = total, total - wrong - unparsed, wrong, unparsed, counts["multiple_of_10"]
        share = counts["multiple_of_10_share"]
        interval = "{low:.1%} to {high:.1%}".format(**share) if wrong else "-"
        rows.append(
            [ascii(name)[1:-1] or "(no name)", *(f"{count:,}" for count in numbers), interval]
        )
    return aligned(rows, "<>>>>>>")


def _unparsed_line(row: dict[str, Any]) -> str:
    # The reply is escaped, since it may hold control codes or characters a console cannot show.
    answer = ascii(row["answer"][:_CHARACTERS_SHOWN])
    ellipsis = "..." if len(row["answer"]) > _CHARACTERS_SHOWN else ""
    return f"  line {row['line']}, {row['reason']}: {answer}{ellipsis}"
