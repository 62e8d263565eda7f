"""A move: a compiled proposal, with the step size that the warm-up may adapt."""

from dataclasses import dataclass

import numpy as np

from pymc_mhext.native.routine import Routine
from pymc_mhext.stats import Kind


@dataclass(eq=False)
class Move:
    """One way to propose a candidate.

    The routine receives the state ``x`` and a copy ``y``. It turns ``y`` into the candidate and
    returns ``log q(y | x)`` and ``log q(x | y)``. Only their difference affects the chain. If its
    draw has no counterpart in the support, it returns an infinite ``log q(y | x)``.
    """

    routine: Routine
    kind: Kind
    # A user's walk may fail from outside the support. This routine, on the same arrays, gives its
    # reverse density once the candidate is known to be inside.
    reverse: Routine | None = None
    index: int = 0  # Passed to the routine, so that one routine can serve every element.
    element: int = -1  # The only element that it changes, or the one that it is judged by.
    variant: int = 0  # Which row counts it, where the tallies have several of its kind.
    cost: float = 1.0  # In evaluations of the density, the kernel's own included.
    step_size: float = 1.0
    min_step_size: float = 1e-150
    max_step_size: float = 1e30
    multiscale: bool = False  # Whether to try much smaller and larger step sizes now and then.
    target_accept: float = 0.0  # What the step size is adapted to. Zero leaves it alone.
    sign_changes: float = 0.0  # How often the outcome has flipped while adapting, which damps it.
    # A move of many units accepts or rejects each. It leaves their counts in `units`, as the last
    # record's `proposed` and `accepted`. The other records hold the units' own step sizes.
    units: np.ndarray | None = None
    # Totals since the chain was last told which moves to use.
    chosen: float = 0.0
    proposed: float = 0.0  # Candidates that differed from the state.
    accepted: float = 0.0
    squared_jump: float = 0.0  # Standardised by the chain's `inverse_scale`.

    @property
    def acceptance(self) -> float:
        return self.accepted / max(self.proposed, 1.0)


@dataclass(frozen=True)
class MoveInfo:
    """What a step's statistics say about one kind of its moves."""

    kind: Kind
    dimension: int
    width: float = np.nan
