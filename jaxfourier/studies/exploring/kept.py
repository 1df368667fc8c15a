"""Finds the analyses that a run folder's report has kept, so that the explorer need not wait."""

from jaxfourier.analyses.core.runner import RunAnalysis
from jaxfourier.analyses.core.table import ABLATION, analyses_of
from jaxfourier.config.study import flat_settings
from jaxfourier.runs.folder import RunFolder
from jaxfourier.runs.run import Run
from jaxfourier.studies import kept_analyses


def kept_analysis(folder: RunFolder, run: Run, step: int | None) -> RunAnalysis | None:
    """Return what `analyse_runs` has kept for this step of the run, if that is still current."""
    summary = folder.inspect(run).summary
    if summary.status != "finished" or summary.step != step:
        return None
    settings = flat_settings(folder.arm(run.arm))
    del settings["seeds"]
    inputs = settings, kept_analyses.arm_digest(run), summary, False
    names = {*analyses_of("analyze", defaults_only=True), ABLATION}
    # Only an arm's first seed has the clusters.
    choices = names - {"clusters"}, names
    keys = (kept_analyses.key_of(run, [summary.step], choice, inputs) for choice in choices)
    return next(filter(None, (kept_analyses.read(run, key) for key in keys)), None)
