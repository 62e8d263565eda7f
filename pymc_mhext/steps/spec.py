"""What a step hands to the base class, and the compiled form of a step."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytensor.graph.basic import Variable

from pymc_mhext.chain import Chain
from pymc_mhext.evaluation.cache import EvaluationCache
from pymc_mhext.kernel.move import MoveInfo
from pymc_mhext.native.python_ops import python_ops
from pymc_mhext.stats import Evidence
from pymc_mhext.steps.data_watch import DataWatch
from pymc_mhext.target import Target
from pymc_mhext.target.identity import mutable_data
from pymc_mhext.target.kept import KeptTensors
from pymc_mhext.target.variables import list_names, prior_normalisation
from pymc_mhext.warmup.windows import Tuner


@dataclass
class SamplerSpec:
    """A step's moves on one compiled target."""

    target: Target
    tallies: Sequence[MoveInfo]
    # From a started chain, the number of tuning draws, whether the start may be dispersed, and
    # the result of the warm-up, which the chains share and so must not change.
    tuner: Callable[[Chain, int, bool, Any], Tuner]
    # What is learned once for all chains, from a started chain of its own and the tuning draws.
    warm_up: Callable[[Chain, int], Any] | None = None
    sweep: int = 1  # The transitions that `steps_per_draw` counts as one.
    check: Callable[[EvaluationCache | None], None] | None = None  # Refuses an unsafe proposal.
    learns: bool = False  # Whether its statistics say what the warm-up found.
    normalised: bool = True  # Whether the independence proposal is known to integrate to one.
    draws_all: bool = True  # Whether it covers all of the step's variables.
    graphs: Sequence[Variable] = ()  # Those of the proposal, whose data is compiled in too.
    settings: dict[str, str] = field(default_factory=dict)  # A checkpoint must match these,
    fingerprints: dict[str, str] = field(default_factory=dict)  # and these within a release.
    kept: KeptTensors | None = None

    def __post_init__(self) -> None:
        kept = self.kept.graphs if self.kept else []
        self.data = DataWatch(mutable_data([*self.target.data, *self.graphs, *kept]))

    def evidence(self) -> Evidence:
        """Whether the mean weight of the independence candidates is the evidence."""
        if not (self.target.layout.covers_model and self.draws_all):
            return Evidence.PARTIAL_STEP
        proposal = Evidence.VALID if self.normalised else Evidence.UNNORMALISED_PROPOSAL
        return prior_normalisation(self.target.layout.model) or proposal


def warn_of_costly_deterministics(target: Target) -> None:
    """PyMC's trace computes each ``Deterministic`` again for every draw, where no step sees it."""
    deterministics = target.layout.model.deterministics if target.calls_python else []
    if costly := [v for v in deterministics if python_ops([v]) & target.python_ops]:
        warnings.warn(
            f"PyMC will call your Python function once more for every draw, outside any executor "
            f"or checkpoint, to store the Deterministic {list_names(costly)}. To avoid that, give "
            "the tensor to the step instead, as in keep={'curve': tensor}, or pass "
            "pm.sample(var_names=[...]) without it.",
            stacklevel=4,
        )
