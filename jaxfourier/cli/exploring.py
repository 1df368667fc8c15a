"""Defines the command that writes the explorer."""

from typing import Annotated

import jaxfourier
from jaxfourier.cli import options
from jaxfourier.cli.options import forwarded, option
from jaxfourier.cli.output import AsJson, show


def explore(
    source: options.Source,
    out: Annotated[
        str | None,
        option("FILE", "The page. Default: explorer.html, in the run folder or else here."),
    ] = None,
    prompt: Annotated[
        list[str] | None, option("TEXT", "An example problem of your own. Repeat it for more.")
    ] = None,
    unembedding: options.Unembedding = "raw",
    basis: options.Basis = "default",
    task: options.Task = None,
    problems: options.Problems = None,
    columns: options.Columns = None,
    classes: options.Classes = None,
    split: options.Split = "test",
    limit: options.Limit = None,
    head: options.Head = None,
    shots: options.Shots = 0,
    place: Annotated[
        int | None, option("N", "Which token of a longer answer, from 0 for the lowest.")
    ] = None,
    arm: options.Arm = None,
    seed: options.Seed = None,
    step: options.Step = None,
    revision: Annotated[
        list[str] | None, option("NAME,...", "One or more Hugging Face revisions.", "--revision")
    ] = None,
    dtype: options.Dtype = "float32",
    as_json: AsJson = False,
) -> None:
    """Write an interactive page of spectra, attention heads, neurons and training."""
    arguments = forwarded(locals())
    from jaxfourier.api.exploring import default_page

    if out is None:
        arguments["out"] = default_page(source)
    explorer = jaxfourier.explore(**arguments)
    document = {"page": arguments["out"], "models": explorer.models, "notes": explorer.notes}
    show(document, "Explorer: {page}".format_map, as_json)
