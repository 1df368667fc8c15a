"""The arguments of the commands that take a study."""

from typing import Annotated, Any

import typer

Study = Annotated[str, typer.Argument(metavar="STUDY", help="A preset, or a TOML file.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set a study key to a TOML value."),
]
Arms = Annotated[list[str] | None, typer.Option("--arm", metavar="NAME", help="Only this arm.")]
NoReport = Annotated[bool, typer.Option("--no-report", help="Skip the analyses and the report.")]
Trackers = Annotated[
    list[str] | None,
    typer.Option("--tracker", metavar="NAME", help="Also log to tensorboard or wandb."),
]


def overrides_of(assignments: list[str] | None) -> dict[str, Any]:
    from jaxfourier.study_file import parse_assignment

    return dict(map(parse_assignment, assignments or ()))
