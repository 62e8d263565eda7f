"""Exact, fast and explainable Metropolis-Hastings step methods for PyMC."""

from pymc_mhext.diagnostics.compare import compare, scan_scale
from pymc_mhext.diagnostics.evidence import log_evidence
from pymc_mhext.diagnostics.explain import explain
from pymc_mhext.diagnostics.report import report
from pymc_mhext.diagnostics.transitions import transitions
from pymc_mhext.plots.animation import animate
from pymc_mhext.plots.diagnostics import plot_diagnostics
from pymc_mhext.plots.scan import plot_scan
from pymc_mhext.plots.transitions import plot_transitions
from pymc_mhext.steps.adaptive import AdaptiveMH
from pymc_mhext.steps.independent import IndependentMH
from pymc_mhext.steps.random_walk import RandomWalkMH

__all__ = [
    "AdaptiveMH",
    "IndependentMH",
    "RandomWalkMH",
    "animate",
    "compare",
    "explain",
    "log_evidence",
    "plot_diagnostics",
    "plot_scan",
    "plot_transitions",
    "report",
    "scan_scale",
    "transitions",
]
