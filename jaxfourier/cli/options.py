"""Defines the arguments and options that several commands share."""

from typing import Annotated, Any

import typer

from jaxfourier.errors import InputError

SOURCE_HELP = "A Hugging Face name, a model folder or file, a run folder, or an ARM/seed-N."


def option(metavar: str, help: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help)


Study = Annotated[str, typer.Argument(metavar="STUDY", help="A preset, or a TOML file.")]
Assignments = Annotated[
    list[str] | None, option("KEY=VALUE", "Set a study key to a TOML value.", "--set")
]
Arms = Annotated[list[str] | None, option("NAME", "Only this arm.", "--arm")]
NoReport = Annotated[bool, typer.Option("--no-report", help="Skip the analyses and the report.")]
Trackers = Annotated[
    list[str] | None, option("NAME", "Also log to tensorboard or wandb.", "--tracker")
]

Source = Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE_HELP)]
Out = Annotated[str | None, option("DIR", "Save the figures and the numbers here.")]
Pdf = Annotated[bool, typer.Option("--pdf", help="Save the figures as PDF too.")]
Task = Annotated[
    str | None,
    option("NAME", "A task's name, or a study. Default: the run's, or addition."),
]
Problems = Annotated[
    str | None, option("FILE", "Your own problems: CSV, JSON Lines, or lines such as 12+7=19.")
]
Columns = Annotated[
    list[str] | None,
    option(
        "NAME=THEIRS",
        "The file's own name for prompt, answer, corrupt_prompt, corrupt_answer or split.",
        "--column",
    ),
]
Classes = Annotated[
    list[str] | None,
    option("TEXT", "One of the ordered answers, with any space. Repeat it for each.", "--class"),
]
Split = Annotated[str, option("NAME", "train, validation, test or all.")]
Limit = Annotated[int | None, option("N", "Use only N prompts of the split.")]
Head = Annotated[
    str | None, option("NAME", "numbers or vocabulary. Default: the run's, or numbers.")
]
Shots = Annotated[int, option("N", "Put N solved training examples before each prompt.")]
Place = Annotated[
    int | None,
    option(
        "N",
        "Which token of a longer answer, from 0 for the lowest. Default: 0, but the whole "
        "answer in patching, helices and steering.",
    ),
]
Unembedding = Annotated[str, option("FORM", "raw, or folded with the final norm.")]
Basis = Annotated[str, option("NAME", "default or paper.")]
Arm = Annotated[str | None, option("NAME", "Only this arm of a run folder.")]
Seed = Annotated[int | None, option("N", "Only this seed.")]
Step = Annotated[int | None, option("N", "A saved step. Default: the last.")]
Revision = Annotated[
    str | None, option("NAME", "A Hugging Face revision, or a folder in a folder.")
]
Revisions = Annotated[
    list[str] | None,
    option("NAME,...", "A Hugging Face revision. Several show when features appear.", "--revision"),
]
Dtype = Annotated[str, option("NAME", "Hold a Hugging Face model in float32, bfloat16 or float16.")]


def column_names(flags: list[str] | None) -> dict[str, str]:
    """Convert the values of --column to a dictionary."""
    pairs = [flag.partition("=")[::2] for flag in flags or ()]
    if len(dict(pairs)) < len(pairs):
        raise InputError("--column gives one name twice. Keep one.")
    return dict(pairs)


def forwarded(arguments: dict[str, Any]) -> dict[str, Any]:
    """Convert a command's `locals()` to the keyword arguments of its library function.

    Arguments that are None are left out, so that the function's own defaults apply.
    """
    keywords = {name: value for name, value in arguments.items() if value is not None}
    del keywords["as_json"]
    if "no_report" in keywords:
        keywords["report"] = not keywords.pop("no_report")
    if "columns" in keywords:
        keywords["columns"] = column_names(keywords["columns"])
    if "assignments" in keywords:
        from jaxfourier.config.study_file import parse_assignment

        keywords["overrides"] = dict(map(parse_assignment, keywords.pop("assignments")))
    return keywords
