"""The commands. Each imports the library only when it runs, so that help is quick."""

from pathlib import Path
from typing import Annotated

import typer

import jaxfourier
from jaxfourier.cli import analyses, asking, launch, study_text
from jaxfourier.cli.options import (
    Arms,
    Assignments,
    NoReport,
    Study,
    Trackers,
    option,
    overrides_of,
)
from jaxfourier.cli.output import (
    EXIT_FAILED,
    AsJson,
    exit_statuses,
    point_to_report,
    show,
    stdout_kept_clear,
    stop,
)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    # Without a default for its own --help, Typer imports pydantic before it shows a command's.
    context_settings={"help_option_names": ["-h", "--help"], "default_map": {"help": False}},
)

Folder = Annotated[str, typer.Argument(metavar="DIR", help="A run folder.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"jaxfourier {jaxfourier.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Study how transformers do arithmetic. Start with: jaxfourier sweep desk"""


@app.command()
def sweep(
    study: Study,
    out: Annotated[str | None, option("DIR", "The run folder. Default: runs/STUDY.")] = None,
    assignments: Assignments = None,
    arms: Arms = None,
    no_report: NoReport = False,
    trackers: Trackers = None,
    coordinator: Annotated[str | None, option("HOST:PORT", "Where process 0 listens.")] = None,
    processes: Annotated[
        int | None,
        option("N", "How many take part. Detected on TPUs and under Slurm."),
    ] = None,
    process_id: Annotated[int | None, option("I", "Which one this is, from 0.")] = None,
    as_json: AsJson = False,
) -> None:
    """Train or resume a study, analyse it, and write its report."""
    out = out or str(Path("runs", Path(study).stem))
    with exit_statuses(), stdout_kept_clear():
        from jaxfourier import cluster
        from jaxfourier.runs.folder import RunFolder

        summary = jaxfourier.sweep(
            study,
            out,
            overrides=overrides_of(assignments),
            arms=arms,
            report=not no_report,
            trackers=trackers or (),
            coordinator=coordinator,
            processes=processes,
            process_id=process_id,
        )
        chosen = RunFolder(out).study().select(arms)
    if cluster.speaks():
        show(summary, study_text.runs, as_json)
        if not no_report:
            point_to_report(out)
    runs = [run for run in summary["runs"] if run["arm"] in chosen]
    if failed := sum(run["status"] == "failed" for run in runs):
        stop(
            f"{failed} of {len(runs)} runs failed; each keeps its last good checkpoint. "
            "Try a lower train.lr, or train.clip_norm, in a new folder.",
            EXIT_FAILED,
        )


@app.command()
def plan(
    study: Study,
    devices: Annotated[
        str | None,
        option("NAME", "Such as v5e-8, 8xh100 or 4x24GB. Default: those here."),
    ] = None,
    assignments: Assignments = None,
    arms: Arms = None,
    as_json: AsJson = False,
) -> None:
    """Show a study's layout, memory and cost, without training it."""
    with exit_statuses():
        overrides = overrides_of(assignments)
        planned = jaxfourier.plan(study, devices=devices, overrides=overrides, arms=arms)
    show(planned, study_text.plan, as_json)


@app.command()
def presets(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A preset.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the built-in studies, or print one as TOML."""
    from jaxfourier.study_file import preset_names, preset_text, read_study

    def entry(preset: str) -> dict[str, str]:
        text = preset_text(preset)
        return {"name": preset, "description": read_study(preset).description, "toml": text}

    with exit_statuses():
        if name is None:
            show({"presets": [entry(each) for each in preset_names()]}, study_text.presets, as_json)
        else:
            show(entry(name), lambda preset: preset["toml"].rstrip("\n"), as_json)


@app.command()
def status(folder: Folder, as_json: AsJson = False) -> None:
    """Show how far each run is."""
    with exit_statuses():
        show(jaxfourier.status(folder), study_text.runs, as_json)


@app.command()
def report(folder: Folder, as_json: AsJson = False) -> None:
    """Rebuild a run folder's summary, figures and report."""
    with exit_statuses():
        show(jaxfourier.rebuild_report(folder), study_text.runs, as_json)
    point_to_report(folder)


for command in (
    analyses.embeddings,
    analyses.analyze,
    analyses.ablate,
    analyses.circuit,
    analyses.export,
    asking.ask,
    asking.errors,
    launch.launch,
):
    app.command()(command)
