"""Defines the commands that analyse or export models."""

from functools import partial
from typing import Annotated, Any

import typer

import jaxfourier
from jaxfourier.cli import options, tables
from jaxfourier.cli.options import forwarded, option
from jaxfourier.cli.output import AsJson, point_to_figure, point_to_report, show


def embeddings(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help=options.SOURCE_HELP)],
    step: options.Step = None,
    revision: options.Revisions = None,
    tokens: Annotated[
        list[str] | None,
        option("TEXT", "A token in place of the numbers. Repeat it for each, in order.", "--token"),
    ] = None,
    out: options.Out = None,
    pdf: options.Pdf = False,
    as_json: AsJson = False,
) -> None:
    """Show which periods stand out in number embeddings."""
    document = jaxfourier.embeddings(
        *sources, step=step, revision=revision, out=out, pdf=pdf, tokens=tokens
    )
    show(document, tables.embeddings, as_json)
    if out:
        point_to_figure(out, "revisions" if "revisions" in document else "embeddings")


def analyze(
    source: options.Source,
    out: options.Out = None,
    only: Annotated[
        list[str] | None,
        option(
            "NAME,...",
            "Such as embeddings, clusters, errors, plane, groups, places, lens, spectra, heads, "
            "probes, digits, patching, helix, answer-helix, steering, neurons, prompt or "
            "reconstruction. Default: all but patching.",
        ),
    ] = None,
    prompt: Annotated[str | None, option("TEXT", "The one prompt to take apart.")] = None,
    variable: Annotated[
        str | None, option("NAME", "A column for the probes to read in place of the answer.")
    ] = None,
    by: Annotated[
        list[str] | None, option("NAME,...", "Group the accuracy by these columns.")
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
    place: options.Place = None,
    arm: options.Arm = None,
    seed: options.Seed = None,
    step: options.Step = None,
    revision: options.Revisions = None,
    dtype: options.Dtype = "float32",
    pdf: options.Pdf = False,
    as_json: AsJson = False,
) -> None:
    """Run the lens, the spectra, the error analysis, probes, helices, steering and neurons."""
    show(jaxfourier.analyze(**forwarded(locals())), tables.analyses, as_json)
    point_to_report(out)


def ablate(
    source: options.Source,
    out: options.Out = None,
    bands: Annotated[
        list[str] | None,
        option(
            "BAND",
            "low, high, modular, periods such as 10,5, or each for every single component. "
            "keep:BAND removes all else. Repeat it for more rows. Default: low, high and modular, "
            "or the classes' periods.",
            "--band",
        ),
    ] = None,
    sites: Annotated[
        list[str] | None, option("NAME,...", "attn, mlp or both. Default: each.", "--site")
    ] = None,
    layers: Annotated[
        str | None, option("FIRST-LAST", "The layers, from 0 or back from -1. Default: all.")
    ] = None,
    by_layer: Annotated[
        bool, typer.Option("--by-layer", help="Filter one layer at a time.")
    ] = False,
    position: Annotated[str, option("NAME", "answer or all.")] = "answer",
    tau: Annotated[
        list[str] | None,
        option("K,...", "The high band's first component, or several. Default: period 10.4."),
    ] = None,
    controls: Annotated[
        int | None, option("N", "Draws of the control for each row. Default: 5.")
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
    place: options.Place = None,
    arm: options.Arm = None,
    seed: options.Seed = None,
    step: Annotated[
        list[str] | None, option("N,...", "Saved steps, or all. Default: the last.")
    ] = None,
    revision: options.Revision = None,
    dtype: options.Dtype = "float32",
    pdf: options.Pdf = False,
    all_rows: Annotated[
        bool, typer.Option("--all-rows", help="Print every row of a long table, not a summary.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Filter Fourier bands out of attention and MLP outputs, and compare with random controls."""
    arguments = forwarded(locals())
    del arguments["all_rows"]
    show(jaxfourier.ablate(**arguments), partial(tables.ablation, all_rows=all_rows), as_json)
    point_to_report(out, "ablation.html")


def circuit(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A run folder, an ARM/seed-N in one, or a .safetensors, .pt or .pth file.",
        ),
    ],
    out: options.Out = None,
    no_progress: Annotated[
        bool, typer.Option("--no-progress", help="Skip the earlier checkpoints' progress measures.")
    ] = False,
    arm: options.Arm = None,
    seed: options.Seed = None,
    step: options.Step = None,
    attention_rate: Annotated[
        float | None, option("R", "A file's share of attention that is not constant. Default: 1.")
    ] = None,
    activation: Annotated[
        str | None,
        option("NAME", "A file's activation: relu, gelu, gelu_tanh or silu. Default: relu."),
    ] = None,
    pdf: options.Pdf = False,
    as_json: AsJson = False,
) -> None:
    """Explain how a one-layer model computes modulo P."""
    # The text output does not show the progress measures.
    progress = not no_progress and (as_json or out is not None)
    model_options: dict[str, Any] = {"arm": arm, "seed": seed, "step": step}
    model_options |= {"attention_rate": attention_rate, "activation": activation}
    document = jaxfourier.circuit(source, out, progress=progress, pdf=pdf, **model_options)
    show(document, tables.circuit, as_json)
    point_to_report(out, "circuit.html")


def export(
    source: options.Source,
    out: Annotated[str, option("DIR", "A new or empty folder.")],
    arm: options.Arm = None,
    seed: options.Seed = None,
    step: options.Step = None,
    revision: options.Revision = None,
    dtype: Annotated[str, option("NAME", "float32, bfloat16 or float16.")] = "float32",
    as_json: AsJson = False,
) -> None:
    """Write one model as a folder that transformers loads."""
    show(jaxfourier.export(**forwarded(locals())), "{name} is in {out}".format_map, as_json)
