"""The functions that train a study and write its report."""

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
from jaxfourier.devices import outside_users_mesh, prepare_jax, use_every_core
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
from jaxfourier.studies.headline import headline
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
@outside_users_mesh()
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
    """Train or resume a study, and write its report.

    On several hosts, every process must make this call.

    Args:
        study: The name of a preset, or the path of a TOML study file.
        out: The run folder, on a disk or on gs://.
        overrides: Study keys to change, by their dotted names, such as `{"train.lr": 1e-3}`.
        arms: The arms to train. By default, all.
        report: Whether to analyse the runs and write the report after training.
        trackers: The experiment trackers to log to: "tensorboard", "wandb" or both.
        coordinator, processes, process_id: The address of the first process, the number of
            processes, and the index of this one. They are needed only where they are not detected.
        extra, pdf: As in `analyze`.
        optimizer: Your own optimiser: a function from a learning-rate schedule to an Optax
            transformation. Give it again to resume.
        deterministic: Whether a GPU uses only kernels that always give the same result, so that a
            resumed run is bit-identical to an uninterrupted one. CPUs and TPUs do so anyway.
        loss: Your own loss: a function from logits (batch, classes), targets (batch,) and the
            weights by name to a scalar. It must be a mean over the batch, plus any term that
            depends only on the weights. Give it again to resume.

    Returns:
        The summary of the run folder, as `status` returns it. A run that fails raises no error, and
        has the status "failed" there.

    Raises:
        InputError: If the study is invalid or does not fit the devices, or the folder holds another
            study.
        StorageError: If the folder cannot be written. What was saved is intact.
        Interrupted: If a signal stopped the sweep. The same call resumes it.

    >>> one = {"overrides": {"seeds": [0]}, "arms": ["scratch"], "report": False}
    >>> sweep("smoke", "runs/smoke", **one)["runs"][0]["status"]
    'finished'
    """
    use_every_core()
    distributed.join(coordinator, processes, process_id, repr((study, out, overrides, arms)))
    prepare_jax()
    trackers = listed(trackers)
    extra = checked_extras(extra)
    code = UserCode(optimizer=optimizer, loss=loss)
    if (extra or pdf) and not report:
        raise InputError("extra and --pdf are for the report, so they do not go with --no-report.")
    folder = distributed.together(lambda: RunFolder(out))
    parsed_study = distributed.together(
        lambda: with_inherited_keys(
            study_to_resume(study, overrides, folder.holds_another, code.keys), folder
        )
    )
    chosen_arms = distributed.together(lambda: parsed_study.with_parents(arms))
    _require_same_command(parsed_study, list(chosen_arms), report, deterministic)
    distributed.on_primary(lambda: require_trackers(trackers))
    distributed.on_primary(lambda: folder.check_accepts(parsed_study))

    if unfinished := distributed.on_primary(lambda: folder.unfinished(chosen_arms)):
        logger.info("Preparing the data and the weights.")
    finished = {name: arm for name, arm in chosen_arms.items() if name not in unfinished}
    distributed.on_primary(lambda: check_finished_arms(folder, finished, code))
    hardware = present_hardware()
    if arms_to_train := {name: chosen_arms[name] for name in unfinished}:
        announce(hardware, [arm.train.precision for arm in arms_to_train.values()])
    specs = distributed.together(
        lambda: arm_specs(arms_to_train, folder.arm_records(), folder, code)
    )
    require_fit(specs, hardware, report)  # Check this before downloading gigabytes.
    distributed.together(lambda: [spec.record for spec in specs])  # Reads the initial weights.

    with _locked_folder(folder):
        # Check again, since another sweep may have written to the folder before it was locked.
        distributed.on_primary(lambda: folder.check_accepts(parsed_study))
        distributed.on_primary(lambda: folder.describe(parsed_study.description))
        if not specs:
            logger.info("Nothing is left to train.")
        else:
            try:
                for stage in parsed_study.stages(arms):
                    if stage_specs := [spec for spec in specs if spec.name in stage]:
                        train_arms(
                            folder, parsed_study, stage_specs, hardware, trackers, deterministic
                        )
            except Interrupted:
                distributed.on_primary(folder.refresh_summary)
                raise
        summary = distributed.on_primary(folder.refresh_summary)
        if distributed.shows_output() and (sentence := headline(summary)):
            logger.info("%s", sentence)
        has_report = distributed.on_primary(
            lambda: storage.exists(folder.report) and not provenance.left_runs_out(folder.report)
        )
        if report and (extra or pdf or not has_report):
            results = distributed.together(lambda: study_results(folder))
            analyses = analyse_runs(folder, results.arms, together=True, extra=extra)
            distributed.on_primary(lambda: _write_unless_current(folder, results, analyses, pdf))
        return summary


@explaining_lack_of_memory()
@outside_users_mesh()
def rebuild_report(
    folder: PathLike, *, extra: Extras | None = None, pdf: bool = False
) -> dict[str, Any]:
    """Bring the summary, results, figures and report of a run folder up to date.

    A run is analysed only if the folder has no saved analyses for it.

    Args:
        folder: The run folder.
        extra, pdf: As in `analyze`.

    Returns:
        The summary of the run folder, as `status` returns it.

    Raises:
        InputError: If `folder` is not a run folder or is read-only, or if none of its arms has
            started training.
        StorageError: If writing a file fails.

    >>> rebuild_report("runs/smoke") == status("runs/smoke")
    True
    """
    prepare_jax()
    run_folder = RunFolder(folder)
    extra = checked_extras(extra)
    if not run_folder.study().arms:
        raise InputError(f"No arm of {folder} has started. Run the sweep first.")
    advice = "Copy it to where you can write, or use `jaxfourier analyze`, which only reads it."
    storage.require_writable(run_folder.path, advice)
    while True:
        summary = run_folder.summary()
        results = study_results(run_folder)
        analyses = analyse_runs(run_folder, results.arms, together=False, extra=extra)
        _write_unless_current(run_folder, results, analyses, pdf)
        run_folder.write_summary(summary)
        # If a sweep has ended in the meantime, this report is out of date, so write it again.
        if summary == run_folder.summary() or not all(run.has_ended for run in run_folder.runs()):
            return summary


def _write_unless_current(
    folder: RunFolder, results: StudyResults, analyses: Analyses, pdf: bool
) -> None:
    """Write the report, unless it is up to date.

    A report with a user's own analysis is always written, since a change to that analysis cannot be
    detected.
    """
    earlier_files = folder.report_files()
    earlier_key = provenance.current_key(folder.report, earlier_files)
    # The files of an earlier --pdf are kept up to date, unless the user has deleted just those.
    pdfs = [folder.path / name for name in earlier_files if name.endswith(".pdf")]
    pdf = pdf or any(map(storage.exists, pdfs)) or bool(pdfs and not storage.exists(folder.report))
    dynamics = [(run.onsets, run.strength.tobytes()) for run in results.dynamics]
    contents = folder.path.name, replace(results, dynamics=[]), dynamics, analyses.left_out, pdf
    key = hashlib.sha256(repr((contents, analyses.keys, code_digest())).encode()).hexdigest()
    has_extras = any(arm.first.extras for arm in analyses.arms)
    if key == earlier_key and not has_extras:
        logger.info("The report is up to date.")
        return
    _, files = write_report(folder.report, folder.path.name, analyses, results, pdf)
    provenance.record_files(folder.report, files, earlier_files, None if has_extras else key)


def _require_same_command(study: Study, *options: object) -> None:
    digest = hashlib.sha256(json.dumps([study.to_table(), *options]).encode()).hexdigest()
    if len(set(distributed.each(lambda: digest))) > 1:
        raise InputError(
            "The processes were given different studies, arms or options. Run the same command in "
            "each."
        )


@contextmanager
def _locked_folder(folder: RunFolder) -> Iterator[None]:
    """Lock the folder in the primary process, and check that all processes see the same folder."""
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
