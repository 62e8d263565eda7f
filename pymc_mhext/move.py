"""A move: a compiled proposal, with the width that tuning may steer."""

from dataclasses import dataclass

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.native.routine import Routine
from pymc_mhext.stats import Kind


@dataclass(eq=False)
class Move:
    """One way to propose a candidate.

    The routine receives the state ``x`` and a copy ``y``. It turns ``y`` into the candidate and
    returns ``log q(y | x)`` and ``log q(x | y)``. Only their difference affects the chain.
    """

    routine: Routine
    kind: Kind
    # A user's walk may fail from outside the support. This routine, on the same arrays, gives its
    # reverse density once the candidate is known to be inside.
    reverse: Routine | None = None
    index: int = 0  # Passed to the routine, so that one routine can serve every element.
    width: float = 1.0
    narrowest: float = 1e-150
    widest: float = 1e30
    goal: float = 0.0  # The acceptance that the width is steered to. Zero freezes the width.
    turns: float = 0.0  # How often the outcome has flipped while steering, which damps it.
    # Totals since the chain was last told which moves to use.
    proposed: float = 0.0
    accepted: float = 0.0
    distance: float = 0.0  # Squared and standardised.

    @property
    def acceptance(self) -> float:
        return self.accepted / max(self.proposed, 1.0)


@dataclass(frozen=True)
class Trap:
    """The states where the target exceeds an independence proposal by more than ``level``, in logs.

    The proposal's candidates are nearly all rejected there, so moves are chosen by other shares.
    The Hastings term of a move into or out of a trap includes the ratio of its two shares.
    """

    proposal: Routine
    level: float
    shares: Floats


@dataclass(frozen=True)
class TallyRow:
    """What a step's statistics say about one kind of its moves."""

    kind: Kind
    dimension: int
    width: float = np.nan
