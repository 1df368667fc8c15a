"""The default analyses of each finished run of a study, as far as they are not kept already."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxfourier import distributed
from jaxfourier.analyses.core.eval_set import PromptRequest
from jaxfourier.analyses.core.runner import RunAnalysis, examine
from jaxfourier.analyses.core.table import ABLATION, CIRCUIT, Request, analyses_of
from jaxfourier.errors import InputError, Unanalysable
from jaxfourier.inference.model import Model
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.loading import load_model
from jaxfourier.runs.run import Run
from jaxfourier.studies import kept_analyses
from jaxfourier.studies.analysing import Analyses, analyse_each, history_of
from jaxfourier.studies.arm_results import ArmResults, SeedResults
from jaxfourier.studies.extras import Extras, with_extras
from jaxfourier.studies.pooling import by_arm


@dataclass
class _Job:
    run: Run
    names: set[str]
    key: str = ""
    kept: RunAnalysis | None = None
    """Only the writer has these two."""
    is_kept: bool = False
    model: Model | None = None


def analyse_runs(
    folder: RunFolder, arms: Sequence[ArmResults], together: bool, extra: Extras
) -> Analyses:
    """With `together`, every process makes this call, and the writer's result is whole."""
    prompts, clustered, keys = PromptRequest(), set[str](), list[str]()
    arm_digests: dict[str, int] = {}

    def agreed(action: Callable[[], Any]) -> Any:
        """A run that one process cannot read must be left out by all."""
        return distributed.together(action) if together else action()

    def on_primary(action: Callable[[], Any]) -> Any:
        return distributed.on_primary(action) if together else action()

    def look_up(job: _Job, arm: ArmResults, seed: SeedResults) -> bool:
        if arm.name not in arm_digests:
            arm_digests[arm.name] = kept_analyses.arm_digest(job.run)
        reads_history = CIRCUIT in job.names
        steps = job.run.checkpoints.steps() if reads_history else [seed.summary.step]
        settings = {key: value for key, value in arm.settings.items() if key != "seeds"}
        inputs = settings, arm_digests[arm.name], seed.summary, reads_history and seed.metrics
        job.key = kept_analyses.key_of(job.run, steps, job.names, inputs)
        job.kept = kept_analyses.read(job.run, job.key)
        return job.kept is not None

    def load(job: _Job) -> Model:
        is_modular = CIRCUIT in job.names
        hosts = distributed.devices_by_host() if together and not is_modular else None
        model = load_model(folder, job.run, hosts=hosts)
        if not is_modular:
            prompts.eval_set_for(model)  # Reads the tokenizer, once for each arm.
        return model

    def prepare(arm: ArmResults, seed: SeedResults) -> _Job:
        names = {*analyses_of("analyze", defaults_only=True), ABLATION}
        if arm.name in clustered:
            names.remove("clusters")  # t-SNE is slow, and only the first seed's is drawn.
        names = {CIRCUIT} if arm.settings["task.modulus"] else names
        job = _Job(folder.run(arm.name, seed.seed), names)
        with _naming(job.run.name):
            if seed.summary.status == "damaged":
                raise InputError(seed.summary.error)
            job.is_kept = on_primary(partial(look_up, job, arm, seed))
            if extra or not job.is_kept:
                job.model = agreed(partial(load, job))
        return job

    def circuit_of(model: Model) -> RunAnalysis | None:
        request = Request([CIRCUIT], history=partial(history_of, folder, True))
        return examine(model, request) if distributed.is_primary() or not together else None

    def analyse(job: _Job) -> RunAnalysis | None:
        found = job.kept
        if job.model and not job.is_kept:
            with _naming(job.run.name):
                if CIRCUIT in job.names:
                    found = agreed(partial(circuit_of, job.model))
                else:
                    found = examine(job.model, Request(job.names, prompts))
            on_primary(partial(kept_analyses.write, job.run, job.key, found))
        clustered.add(job.run.arm)
        keys.append(job.key)
        if job.model and extra:  # In every process, since the model's devices may be those of all.
            own = with_extras(found or RunAnalysis(job.run.name, {}, {}), job.model, extra)
            return found and own
        return found

    seeds = [(arm, seed) for arm in arms for seed in arm.seeds]
    ended = [(arm, seed) for arm, seed in seeds if seed.summary.status in ("finished", "damaged")]
    runs, left_out = analyse_each((partial(prepare, *each) for each in ended), analyse, False)
    return Analyses(by_arm(filter(None, runs)), left_out, keys)


@contextmanager
def _naming(run: str) -> Iterator[None]:
    """The request is the default one, so any fault is the run's."""
    try:
        yield
    except InputError as error:
        raise Unanalysable(str(error) if run in str(error) else f"{run}: {error}") from error
