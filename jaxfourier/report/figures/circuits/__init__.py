"""Draws the results of the circuit analyses. They belong to one model, and to no report."""

from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure

from jaxfourier.analyses.circuits.edges import EdgeAttribution, EdgeCircuit, FaithfulnessCurve
from jaxfourier.analyses.circuits.head_patching import HeadPatching
from jaxfourier.analyses.circuits.logit_attribution import LogitAttribution
from jaxfourier.analyses.circuits.path_patching import PathPatching
from jaxfourier.analyses.circuits.patterns import AttentionPatterns
from jaxfourier.analyses.subspaces.das import CausalSubspace
from jaxfourier.report.figures.circuits import edges, heads, subspace

FIGURES: dict[type, Callable[[Any], Figure]] = {
    AttentionPatterns: heads.draw_patterns,
    LogitAttribution: heads.draw_logit_attribution,
    HeadPatching: heads.draw_head_patching,
    PathPatching: edges.draw_path_patching,
    EdgeAttribution: edges.draw_scores,
    EdgeCircuit: edges.draw_circuit,
    FaithfulnessCurve: edges.draw_faithfulness,
    CausalSubspace: subspace.draw_subspace,
}
