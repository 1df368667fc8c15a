"""Runs the default analyses on each finished run of a study, unless they are already cached."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jaxfourier import distributed
from jaxfourier.analyses.core.eval_set import PromptRequest
from jaxfourier.analyses.core.runner import RunAnalysis, analyse_model
from jaxfourier.analyses.core.table import ABLATION, CIRCUIT, Request, analyses_of
from jaxfourier.config.study import flat_settings
from jaxfourier.errors import InputError, Unanalysable
from jaxfourier.inference.model import Model
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.loading import load_model
from jaxfourier.runs.run import Metrics, Run, RunSummary
from jaxfourier.studies import kept_analyses
from jaxfourier.studies.analysing import Analyses, analyse_each, history_of
from jaxfourier.studies.arm_results import ArmResults, SeedResults
from jaxfourier.studies.extras import Extras, with_extras
from jaxfourier.studies.pooling import by_arm


@dataclass
class _Job:
    """One run to analyse, with the names of its analyses and what has been loaded for it."""

    run: Run
    names: set[str]
    cache_key: str = ""
    """The key of the run's cached analyses. It is set only in the primary process."""
    cached: RunAnalysis | None = None
    """The analyses that were read from the cache. They are set only in the primary process."""
    is_cached: bool = False
    model: Model | None = None


def analyse_runs(
    folder: RunFolder, arms: Sequence[ArmResults], together: bool, extra: Extras
) -> Analyses:
    """Analyse the finished runs of the arms, and cache the results in the runs' folders.

    Args:
        folder: The study's run folder.
        arms: The training results of the arms. Damaged runs are reported as left out.
        together: Whether every process makes this call. If so, only the primary process is sure to
            get the complete result.
        extra: The user's own analyses. Their results are not cached.

    Returns:
        The analyses. Only the first run of each arm has the details that figures draw, such as the
        neurons' maps. The cache has them for every run.
    """
    prompts = PromptRequest()
    started_arms: set[str] = set()
    keys: list[str] = []
    arm_digests: dict[str, int] = {}

    def on_all_processes(action: Callable[[], Any]) -> Any:
        """Run the action. If one process cannot read a run, all must leave that run out."""
        return distributed.together(action) if together else action()

    def on_primary(action: Callable[[], Any]) -> Any:
        return distributed.on_primary(action) if together else action()

    def read_cache(job: _Job, arm: ArmResults, seed: SeedResults) -> bool:
        if arm.name not in arm_digests:
            arm_digests[arm.name] = kept_analyses.arm_digest(job.run)
        history = seed.metrics if CIRCUIT in job.names else None
        digest = _run_digest(job.run, arm.settings, arm_digests[arm.name], seed.summary, history)
        job.cache_key = kept_analyses.key_of(digest, job.names)
        job.cached = kept_analyses.read(job.run, job.cache_key)
        return job.cached is not None

    def load(job: _Job) -> Model:
        is_modular = CIRCUIT in job.names
        hosts = distributed.devices_by_host() if together and not is_modular else None
        model = load_model(folder, job.run, hosts=hosts)
        if not is_modular:
            prompts.eval_set_for(model)  # Reads the tokenizer, once for each arm.
        return model

    def prepare(arm: ArmResults, seed: SeedResults) -> _Job:
        names = _default_names(is_first_seed=arm.name not in started_arms)
        names = {CIRCUIT} if arm.settings["task.modulus"] else names
        job = _Job(folder.run(arm.name, seed.seed), names)
        with _blame_run(job.run.name):
            if seed.summary.status == "damaged":
                raise InputError(seed.summary.error)
            job.is_cached = on_primary(partial(read_cache, job, arm, seed))
            if extra or not job.is_cached:
                job.model = on_all_processes(partial(load, job))
        return job

    def analyse_circuit(model: Model) -> RunAnalysis | None:
        request = Request([CIRCUIT], history=partial(history_of, folder, True))
        return analyse_model(model, request) if distributed.is_primary() or not together else None

    def analyse(job: _Job) -> RunAnalysis | None:
        analysis = job.cached
        if job.model and not job.is_cached:
            with _blame_run(job.run.name):
                if CIRCUIT in job.names:
                    analysis = on_all_processes(partial(analyse_circuit, job.model))
                else:
                    analysis = analyse_model(job.model, Request(job.names, prompts))
            on_primary(partial(kept_analyses.write, job.run, job.cache_key, analysis))
        if analysis and job.run.arm in started_arms:
            results = {name: result.without_details() for name, result in analysis.results.items()}
            analysis = replace(analysis, results=results)
        started_arms.add(job.run.arm)
        keys.append(job.cache_key)
        # Every process runs the extras, since the model may use the devices of all processes.
        if job.model and extra:
            extended = with_extras(analysis or RunAnalysis(job.run.name, {}, {}), job.model, extra)
            return analysis and extended
        return analysis

    seeds = [(arm, seed) for arm in arms for seed in arm.seeds]
    ended = [(arm, seed) for arm, seed in seeds if seed.summary.status in ("finished", "damaged")]
    loaders = (partial(prepare, arm, seed) for arm, seed in ended)
    runs, left_out = analyse_each(loaders, analyse, needs_one=False)
    return Analyses(by_arm(filter(None, runs)), left_out, keys)


def cached_analysis(folder: RunFolder, run: Run, step: int | None) -> RunAnalysis | None:
    """Return the default analyses of this step of the run, if a report has cached current ones."""
    summary = folder.inspect(run).summary
    if summary.status != "finished" or summary.step != step:
        return None
    settings = flat_settings(folder.arm(run.arm))
    digest = _run_digest(run, settings, kept_analyses.arm_digest(run), summary)
    keys = (kept_analyses.key_of(digest, _default_names(is_first)) for is_first in (False, True))
    return next(filter(None, (kept_analyses.read(run, key) for key in keys)), None)


def _default_names(is_first_seed: bool) -> set[str]:
    names = {*analyses_of("analyze", defaults_only=True), ABLATION}
    # t-SNE is slow, and only the first seed's clusters are drawn.
    return names if is_first_seed else names - {"clusters"}


def _run_digest(
    run: Run,
    arm_settings: Mapping[str, Any],
    arm_digest: int,
    summary: RunSummary,
    history: Sequence[Metrics] | None = None,
) -> str:
    """Return a hash of what the analyses read. With a history, they read every checkpoint."""
    steps = [summary.step] if history is None else run.checkpoints.steps()
    settings = {key: value for key, value in arm_settings.items() if key != "seeds"}
    return kept_analyses.run_digest(run, steps, (settings, arm_digest, summary, history))


@contextmanager
def _blame_run(run: str) -> Iterator[None]:
    """Report an `InputError` as a fault of this run, with the run's name in the message.

    The request is the default one, so it cannot be the cause.
    """
    try:
        yield
    except InputError as error:
        raise Unanalysable(str(error) if run in str(error) else f"{run}: {error}") from error
