"""The commands that read models."""

from typing import Annotated, Any

import typer

import jaxfourier
from jaxfourier.cli import tables
from jaxfourier.cli.options import (
    SOURCE_HELP,
    Arm,
    Basis,
    Dtype,
    Head,
    Limit,
    Out,
    Revision,
    Seed,
    Shots,
    Source,
    Split,
    Step,
    Task,
    Unembedding,
    option,
)
from jaxfourier.cli.output import AsJson, exit_statuses, point_to_figure, point_to_report, show


def embeddings(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help=SOURCE_HELP)],
    step: Step = None,
    revision: Revision = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Show which periods stand out in number embeddings."""
    with exit_statuses():
        spectra = jaxfourier.embeddings(*sources, step=step, revision=revision, out=out)
    show(spectra, tables.embeddings, as_json)
    if out:
        point_to_figure(out, "embeddings")


def analyze(
    source: Source,
    out: Out = None,
    only: Annotated[
        list[str] | None,
        option(
            "NAME,...",
            "Some of: embeddings, clusters, errors, lens, spectra, heads, probes, patching, helix, "
            "steering, prompt, reconstruction. Default: all but patching.",
        ),
    ] = None,
    prompt: Annotated[str | None, option("TEXT", "The one prompt to take apart.")] = None,
    unembedding: Unembedding = "raw",
    basis: Basis = "default",
    task: Task = None,
    split: Split = "test",
    limit: Limit = None,
    head: Head = None,
    shots: Shots = 0,
    arm: Arm = None,
    seed: Seed = None,
    step: Step = None,
    revision: Revision = None,
    dtype: Dtype = "float32",
    as_json: AsJson = False,
) -> None:
    """Run the lens, the spectra, the error analysis, probes, the helix and steering."""
    with exit_statuses():
        documents = jaxfourier.analyze(
            source,
            out,
            only=only,
            prompt=prompt,
            unembedding=unembedding,
            basis=basis,
            task=task,
            split=split,
            limit=limit,
            head=head,
            shots=shots,
            arm=arm,
            seed=seed,
            step=step,
            revision=revision,
            dtype=dtype,
        )
    show(documents, tables.analyses, as_json)
    point_to_report(out)


def ablate(
    source: Source,
    out: Out = None,
    bands: Annotated[
        list[str] | None,
        option(
            "BAND",
            "low, high, modular, or periods such as 10,5. keep:BAND removes all else. "
            "Repeat it for more rows. Default: the three names.",
            "--band",
        ),
    ] = None,
    sites: Annotated[
        list[str] | None, option("NAME,...", "attn, mlp or both. Default: each.", "--site")
    ] = None,
    layers: Annotated[
        str | None, option("FIRST-LAST", "The layers to filter, from 0. Default: all.")
    ] = None,
    by_layer: Annotated[
        bool, typer.Option("--by-layer", help="Filter one layer at a time.")
    ] = False,
    position: Annotated[str, option("NAME", "answer or all.")] = "answer",
    tau: Annotated[
        int | None, option("K", "The high band's first component. Default: period 10.4.")
    ] = None,
    controls: Annotated[int | None, option("N", "Random subspaces a row. Default: 5.")] = None,
    unembedding: Unembedding = "raw",
    basis: Basis = "default",
    task: Task = None,
    split: Split = "test",
    limit: Limit = None,
    head: Head = None,
    shots: Shots = 0,
    arm: Arm = None,
    seed: Seed = None,
    step: Step = None,
    revision: Revision = None,
    dtype: Dtype = "float32",
    as_json: AsJson = False,
) -> None:
    """Filter Fourier bands out of the modules, beside random controls."""
    chosen: dict[str, Any] = {"bands": bands, "sites": sites, "controls": controls}
    with exit_statuses():
        table = jaxfourier.ablate(
            source,
            out,
            layers=layers,
            by_layer=by_layer,
            position=position,
            tau=tau,
            **{name: value for name, value in chosen.items() if value is not None},
            unembedding=unembedding,
            basis=basis,
            task=task,
            split=split,
            limit=limit,
            head=head,
            shots=shots,
            arm=arm,
            seed=seed,
            step=step,
            revision=revision,
            dtype=dtype,
        )
    show(table, tables.ablation, as_json)
    point_to_report(out, "ablation.html")


def circuit(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="A run folder, an ARM/seed-N in one, or a safetensors file."
        ),
    ],
    out: Out = None,
    no_progress: Annotated[
        bool, typer.Option("--no-progress", help="Skip the earlier checkpoints' progress measures.")
    ] = False,
    arm: Arm = None,
    seed: Seed = None,
    step: Step = None,
    as_json: AsJson = False,
) -> None:
    """Explain how a one-layer model computes modulo P."""
    with exit_statuses():
        # Plain text has no use for the progress measures.
        progress = not no_progress and (as_json or out is not None)
        document = jaxfourier.circuit(source, out, progress=progress, arm=arm, seed=seed, step=step)
    show(document, tables.circuit, as_json)
    point_to_report(out, "circuit.html")


def export(
    source: Source,
    out: Annotated[str, option("DIR", "A new or empty folder.")],
    arm: Arm = None,
    seed: Seed = None,
    step: Step = None,
    revision: Revision = None,
    dtype: Annotated[str, option("NAME", "float32, bfloat16 or float16.")] = "float32",
    as_json: AsJson = False,
) -> None:
    """Write one model as a folder that transformers loads."""
    with exit_statuses():
        exported = jaxfourier.export(
            source, out, arm=arm, seed=seed, step=step, revision=revision, dtype=dtype
        )
    show(exported, "{name} is in {out}".format_map, as_json)
