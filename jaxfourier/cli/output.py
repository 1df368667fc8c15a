"""Formats and prints the output of the commands, and sets their exit statuses."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn

import typer

import jaxfourier
from jaxfourier.errors import PeerLost

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_PREEMPTED = 75

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]


def show(document: dict[str, Any], as_text: Callable[[Any], str], as_json: bool) -> None:
    typer.echo(json.dumps(document, indent=2, allow_nan=False) if as_json else as_text(document))


def point_to_report(folder: str | None, page: str = "report.html") -> None:
    hint = "Add --out DIR to save the figures and the numbers."
    typer.echo(f"Report: {os.path.join(folder, page)}" if folder else hint, err=True)


def point_to_figure(folder: str, name: str) -> None:
    typer.echo(f"Figure: {os.path.join(folder, name)}.png", err=True)


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect stdout to stderr, including what libraries such as the CPU collectives print.

    The file descriptor is redirected, since those collectives print from C++.
    """
    original_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original_stdout, 1)
        os.close(original_stdout)


@contextmanager
def exit_statuses() -> Iterator[None]:
    """Turn the library's errors and Ctrl-C into a message on stderr and an exit status."""
    try:
        yield
    except jaxfourier.InputError as error:
        stop(f"Error: {error}", EXIT_BAD_INPUT)
    except (jaxfourier.StorageError, jaxfourier.LaunchError) as error:
        stop(f"Error: {error}", EXIT_FAILED)
    except PeerLost as error:
        typer.echo(str(error), err=True)
        os._exit(EXIT_PREEMPTED)  # JAX's exit handler would wait for the peer, and then abort.
    except jaxfourier.Interrupted as error:
        stop(str(error), EXIT_PREEMPTED)
    except KeyboardInterrupt:
        stop("Stopped. Nothing that was saved is lost.", EXIT_PREEMPTED)


def stop(message: str, exit_status: int) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(exit_status)


def spread(value: dict[str, float | None], form: str) -> str:
    """Format a mean, followed by its standard deviation if it has one."""
    deviation = "" if value["deviation"] is None else f" +-{value['deviation']:{form}}"
    return number(value["mean"], form) + deviation


def number(value: float | None, form: str) -> str:
    """Format a number, or return "-" for None."""
    return "-" if value is None else format(value, form)


def aligned(rows: list[list[str]], sides: str) -> str:
    """Format rows as a table. `sides` has "<" or ">" for the alignment of each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(sides, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
