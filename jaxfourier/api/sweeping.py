"""Train a study, and report on it."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from jaxfourier import distributed, storage
from jaxfourier.config.study import Study
from jaxfourier.config.study_file import study_to_resume
from jaxfourier.devices import prepare_jax, use_every_core
from jaxfourier.errors import InputError, Interrupted, listed
from jaxfourier.memory import explaining_lack_of_memory
from jaxfourier.provenance import code_digest
from jaxfourier.report.html import provenance
from jaxfourier.report.html.page import write_report
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.lineage.parents import with_inherited_keys
from jaxfourier.runs.locks import locked
from jaxfourier.storage import PathLike
from jaxfourier.studies.analysing import Analyses
from jaxfourier.studies.extras import Extras, checked_extras
from jaxfourier.studies.run_analyses import analyse_runs
from jaxfourier.studies.study_results import StudyResults, study_results
from jaxfourier.training.loop.sweep import check_finished_arms, train_arms
from jaxfourier.training.loop.trackers import require_trackers
from jaxfourier.training.planning.hardware import announce, present_hardware
from jaxfourier.training.planning.plan import require_fit
from jaxfourier.training.setup.arm_spec import UserCode, arm_specs
from jaxfourier.training.step.custom_loss import LossFunction
from jaxfourier.training.step.optimizers import Factory

logger = logging.getLogger(__name__)


@distributed.explaining_lost_peers()
@explaining_lack_of_memory()
def sweep(
    study: PathLike,
    out: PathLike,
    *,
    overrides: Mapping[str, Any] | None = None,
    arms: Sequence[str] | None = None,
    report: bool = True,
    trackers: Sequence[str] = (),
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
    extra: Extras | None = None,
    pdf: bool = False,
    optimizer: Factory | None = None,
    deterministic: bool = False,
    loss: LossFunction | None = None,
) -> dict[str, Any]:
    """Train or resume a study, and report on it.

    On several hosts, every process makes this call.

    Args:
        study: A preset's name or a TOML file.
        out: The run folder, on a disk or on gs://.
        overrides: Dotted keys to set, such as `{"train.lr": 1e-3}`.
        arms: The arms to train. By default, all.
        report: Whether the runs are then analysed.
        trackers: "tensorboard", "wandb" or both.
        coordinator, processes, process_id: The first process's address, the number of processes
            and this one's, where they are not detected.
        extra, pdf: As in `analyze`.
        optimizer: Your own optimiser: a function from a learning-rate schedule to an Optax
            transformation. Give it again to resume.
        deterministic: Whether a GPU uses only kernels that always give the same result, so that a
            resumed run is bit-identical to an unbroken one. CPUs and TPUs do so anyway.
        loss: Your own loss: a function from logits (batch, classes), targets (batch,) and the
            weights by name to a scalar. It must be a mean over the batch, plus any term of the
            weights. Give it again to resume.

    Returns:
        The summary, as `status` gives it. A seed that fails raises nothing: its status is "failed".

    Raises:
        InputError: If the study is invalid, or the folder holds another.
        StorageError: If the folder cannot be written. What was saved is intact.
        Interrupted: If a signal stopped the sweep. The same call resumes it.

    >>> one = {"overrides": {"seeds": [0]}, "arms": ["scratch"], "report": False}
    >>> sweep("smoke", "runs/smoke", **one)["runs"][0]["status"]
    'finished'
    """
    use_every_core()
    distributed.join(coordinator, processes, process_id, repr((study, out, overrides, arms)))
    prepare_jax()
    trackers, extra = listed(trackers), checked_extras(extra)
    code = UserCode(optimizer=optimizer, loss=loss)
    if (extra or pdf) and not report:
        raise InputError("extra and --pdf are for the report, so they do not go with --no-report.")
    folder = distributed.together(lambda: RunFolder(out))
    described = distributed.together(
        lambda: with_inherited_keys(
            study_to_resume(study, overrides, folder.holds_another, code.keys), folder
        )
    )
    chosen = distributed.together(lambda: described.with_parents(arms))
    _require_one_command(described, list(chosen), report, deterministic)
    distributed.on_primary(lambda: require_trackers(trackers))
    distributed.on_primary(lambda: folder.check_accepts(described))

    if unfinished := distributed.on_primary(lambda: folder.unfinished(chosen)):
        logger.info("Preparing the data and the weights.")
    finished = {name: arm for name, arm in chosen.items() if name not in unfinished}
    distributed.on_primary(lambda: check_finished_arms(folder, finished, code))
    hardware = present_hardware()
    if wanted := {name: chosen[name] for name in unfinished}:
        announce(hardware, [arm.train.precision for arm in wanted.values()])
    specs = distributed.together(lambda: arm_specs(wanted, folder.arm_records(), folder, code))
    require_fit(specs, hardware, report)  # Before a download of gigabytes.
    distributed.together(lambda: [spec.record for spec in specs])  # Reads the initial weights.

    with _holding(folder):
        distributed.on_primary(
            lambda: folder.check_accepts(described)
        )  # Another may have come first.
        distributed.on_primary(lambda: folder.describe(described.description))
        if not specs:
            logger.info("Nothing is left to train.")
        else:
            try:
                for stage in described.stages(arms):
                    if due := [spec for spec in specs if spec.name in stage]:
                        train_arms(folder, described, due, hardware, trackers, deterministic)
            except Interrupted:
                distributed.on_primary(folder.refresh_summary)
                raise
        summary = distributed.on_primary(folder.refresh_summary)
        has_report = distributed.on_primary(
            lambda: storage.exists(folder.report) and not provenance.left_runs_out(folder.report)
        )
        if report and (extra or pdf or not has_report):
            results = distributed.together(lambda: study_results(folder))
            analyses = analyse_runs(folder, results.arms, together=True, extra=extra)
            distributed.on_primary(lambda: _write_unless_current(folder, results, analyses, pdf))
        return summary


@explaining_lack_of_memory()
def rebuild_report(
    folder: PathLike, *, extra: Extras | None = None, pdf: bool = False
) -> dict[str, Any]:
    """Bring the summary, results, figures and report of a run `folder` up to date.

    Only runs whose analyses are not kept are analysed. `extra` and `pdf` are as in `analyze`. It
    returns the summary.

    >>> rebuild_report("runs/smoke") == status("runs/smoke")
    True
    """
    prepare_jax()
    run_folder, extra = RunFolder(folder), checked_extras(extra)
    if not run_folder.study().arms:
        raise InputError(f"No arm of {folder} has started. Run the sweep first.")
    way_out = "Copy it to where you can write, or use `jaxfourier analyze`, which only reads it."
    storage.require_writable(run_folder.path, way_out)
    while True:
        summary, results = run_folder.summary(), study_results(run_folder)
        analyses = analyse_runs(run_folder, results.arms, together=False, extra=extra)
        _write_unless_current(run_folder, results, analyses, pdf)
        run_folder.write_summary(summary)
        # A sweep that ended meanwhile must not be left with this older report.
        if summary == run_folder.summary() or not all(run.has_ended for run in run_folder.runs()):
            return summary


def _write_unless_current(
    folder: RunFolder, results: StudyResults, analyses: Analyses, pdf: bool
) -> None:
    """A user's own analysis may have changed unseen, so a report with one is never current."""
    earlier = folder.report_files()
    earlier_key = provenance.current_key(folder.report, earlier)
    # The files of an earlier --pdf are kept up to date, unless the user has deleted just those.
    pdfs = [folder.path / name for name in earlier if name.endswith(".pdf")]
    pdf = pdf or any(map(storage.exists, pdfs)) or bool(pdfs and not storage.exists(folder.report))
    dynamics = [(run.onsets, run.strength.tobytes()) for run in results.dynamics]
    shown = folder.path.name, replace(results, dynamics=[]), dynamics, analyses.left_out, pdf
    key = hashlib.sha256(repr((shown, analyses.keys, code_digest())).encode()).hexdigest()
    has_extras = any(arm.first.extras for arm in analyses.arms)
    if key == earlier_key and not has_extras:
        logger.info("The report is up to date.")
        return
    _, files = write_report(folder.report, folder.path.name, analyses, results, pdf)
    provenance.record_files(folder.report, files, earlier, None if has_extras else key)


def _require_one_command(study: Study, *options: object) -> None:
    digest = hashlib.sha256(json.dumps([study.to_table(), *options]).encode()).hexdigest()
    if len(set(distributed.each(lambda: digest))) > 1:
        raise InputError(
            "The processes were given different studies, arms or options. Run the same command in "
            "each."
        )


@contextmanager
def _holding(folder: RunFolder) -> Iterator[None]:
    """The writer takes the lock, and the other processes show that they see the same folder."""
    with ExitStack() as stack:
        distributed.on_primary(lambda: stack.enter_context(locked(folder.path)))
        if distributed.process_count() > 1:
            token = distributed.on_primary(folder.leave_token)
            try:
                distributed.each(lambda: folder.require_token(token))
            finally:
                if distributed.is_primary():
                    storage.remove(folder.path / token)
        yield
