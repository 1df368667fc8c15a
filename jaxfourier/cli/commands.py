"""Defines the commands. Each imports the library only when it runs, so that --help is fast."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import jaxfourier
from jaxfourier.cli import analyses, asking, exploring, options, output, study_text
from jaxfourier.cli.options import forwarded, option
from jaxfourier.cli.output import EXIT_FAILED, AsJson, point_to_report, show, stop

_ARMS_WITH_CAVEATS = 20

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    # Without a default for its own --help, Typer imports pydantic before it shows a command's.
    context_settings={"help_option_names": ["-h", "--help"], "default_map": {"help": False}},
)

Folder = Annotated[str, typer.Argument(metavar="DIR", help="A run folder.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"jaxfourier {jaxfourier.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Study how transformers do arithmetic. Start with: jaxfourier sweep desk"""


def sweep(
    study: options.Study,
    out: Annotated[str | None, option("DIR", "The run folder. Default: runs/STUDY.")] = None,
    assignments: options.Assignments = None,
    arms: options.Arms = None,
    no_report: options.NoReport = False,
    trackers: options.Trackers = None,
    coordinator: Annotated[str | None, option("HOST:PORT", "Where process 0 listens.")] = None,
    processes: Annotated[
        int | None, option("N", "How many take part. Detected on TPUs and under Slurm.")
    ] = None,
    process_id: Annotated[int | None, option("I", "Which one this is, from 0.")] = None,
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="On a GPU, make resuming bit-identical.")
    ] = False,
    pdf: options.Pdf = False,
    as_json: AsJson = False,
) -> None:
    """Train or resume a study, analyse it, and write its report."""
    out = out or str(Path("runs", Path(study).stem))
    arguments = forwarded(locals())
    with output.redirect_stdout_to_stderr():
        from jaxfourier import distributed
        from jaxfourier.runs.folder import RunFolder

        summary = jaxfourier.sweep(**arguments)
    if distributed.shows_output():
        if not no_report:
            _show_caveats(out)
        show(summary, study_text.runs, as_json)
        if not no_report:
            point_to_report(out)
    selected_arms = RunFolder(out).study().select(arms)
    runs = [run for run in summary["runs"] if run["arm"] in selected_arms]
    if failed := sum(run["status"] == "failed" for run in runs):
        stop(
            f"{failed} of {len(runs)} runs failed; each keeps its last good checkpoint. "
            "Try a lower train.lr, or train.clip_norm, in a new folder.",
            EXIT_FAILED,
        )
    if damaged := sum(run["status"] == "damaged" for run in runs):
        stop(f"{damaged} of {len(runs)} runs are damaged. `status` gives the repair.", EXIT_FAILED)


def plan(
    study: options.Study,
    devices: Annotated[
        str | None, option("NAME", "Such as v6e-8, 8xh100 or 4x24GB. Default: those here.")
    ] = None,
    assignments: options.Assignments = None,
    arms: options.Arms = None,
    as_json: AsJson = False,
) -> None:
    """Show a study's layout, memory and cost, without training it."""
    show(jaxfourier.plan(**forwarded(locals())), study_text.plan, as_json)


def launch(
    study: options.Study,
    out: Annotated[str, option("gs://BUCKET/DIR", "The run folder.")],
    devices: Annotated[
        str, option("TYPE", "The TPU, such as v6e-8.", "--devices", "--accelerator-type")
    ],
    zone: Annotated[str, option("ZONE", "Such as us-east5-b.", "--zone")],
    project: Annotated[str | None, option("ID", "Default: gcloud's.")] = None,
    name: Annotated[
        str | None, option("NAME", "The TPU's name. Default: made from --out.", "--name")
    ] = None,
    spot: Annotated[bool, typer.Option("--spot", help="Use cheaper, preemptible VMs.")] = False,
    reserved: Annotated[
        bool, typer.Option("--reserved", help="Use any matching reservation of the project.")
    ] = False,
    reservation: Annotated[str | None, option("NAME", "Use this reservation.")] = None,
    calendar_mode: Annotated[
        bool, typer.Option("--calendar-mode", help="The reservation was made in calendar mode.")
    ] = False,
    flex_start: Annotated[
        bool, typer.Option("--flex-start", help="Use flex-start VMs, which run for a limited time.")
    ] = False,
    max_run_hours: Annotated[
        int | None, option("N", "How long each flex-start TPU may run. Default: 168, the limit.")
    ] = None,
    runtime_version: Annotated[
        str | None, option("NAME", "The VM image. Default: that of the TPU's generation.")
    ] = None,
    assignments: options.Assignments = None,
    arms: options.Arms = None,
    no_report: options.NoReport = False,
    trackers: options.Trackers = None,
    max_restarts: Annotated[int, option("N", "Give up after this many restarts.")] = 10,
    expiry_hours: Annotated[int, option("N", "How long a request stays in the queue.")] = 24,
    skip_backstop_check: Annotated[
        bool,
        typer.Option("--skip-backstop-check", help="Accept a TPU that may not delete itself."),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the gcloud commands, and run none.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make a Google Cloud TPU, sweep a study on it, and delete it."""
    show(jaxfourier.launch(**forwarded(locals())), study_text.launch, as_json)


def presets(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A preset.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the built-in studies, or print one as TOML."""
    from jaxfourier.config.study_file import preset_names, preset_text, read_study

    def entry(preset: str) -> dict[str, str]:
        text = preset_text(preset)
        return {"name": preset, "description": read_study(preset).description, "toml": text}

    if name is None:
        show({"presets": [entry(preset) for preset in preset_names()]}, study_text.presets, as_json)
    else:
        show(entry(name), lambda preset: preset["toml"].rstrip("\n"), as_json)


def status(folder: Folder, as_json: AsJson = False) -> None:
    """Show the progress of each run."""
    show(jaxfourier.status(folder), study_text.runs, as_json)


def report(folder: Folder, pdf: options.Pdf = False, as_json: AsJson = False) -> None:
    """Bring a run folder's summary, figures and report up to date."""
    summary = jaxfourier.rebuild_report(folder, pdf=pdf)
    _show_caveats(folder)
    show(summary, study_text.runs, as_json)
    point_to_report(folder)


def _show_caveats(folder: str) -> None:
    """Print the caveats that the folder's report starts with.

    They are read from errors.json, which a study of modular arithmetic does not have.
    """
    from jaxfourier import storage
    from jaxfourier.cli.summaries import caveats

    with suppress(jaxfourier.InputError):
        arms = storage.read_json(storage.locate(folder) / "results" / "errors.json")["arms"]
        for arm in arms[:_ARMS_WITH_CAVEATS]:
            for line in caveats(arm["name"], arm.get("scores")):
                typer.echo(line, err=True)


def compare(
    folders: Annotated[list[str], typer.Argument(metavar="FOLDER...", help="Run folders.")],
    out: options.Out = None,
    pdf: options.Pdf = False,
    as_json: AsJson = False,
) -> None:
    """Show the arms of several studies side by side."""
    show(jaxfourier.compare(*folders, out=out, pdf=pdf), study_text.comparison, as_json)
    if out:
        output.point_to_figure(out, "compare")


for command in (
    *(sweep, plan, presets, status, report, exploring.explore, compare),
    *(analyses.embeddings, analyses.analyze, analyses.ablate, analyses.circuit, analyses.export),
    *(asking.ask, asking.errors, launch),
):
    app.command()(output.exit_statuses()(command))
