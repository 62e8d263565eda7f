"""The user's moves: one, or a weighted list that makes a mixture of kernels (Tierney, 1994).

The choice of move ignores the state, so each needs only its own Hastings term.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pymc_mhext.moves.normal_walk import best_acceptance
from pymc_mhext.proposals.dispatch import is_fixed, walk_proposals
from pymc_mhext.proposals.user import UserProposal
from pymc_mhext.target import Target

_LANGEVIN_ACCEPTANCE = 0.574  # The best in many dimensions (Roberts and Rosenthal, 1998).
_ASK = "Ask for one with a keyword-only parameter, as in lambda x, *, step_size: ..."


class GivenMove(NamedTuple):
    """A move as the user wrote it."""

    proposal: Any
    weight: float
    symmetric: bool
    target_accept: float | None


@dataclass
class UserMove:
    """Proposals that draw their variables at once, to be accepted or rejected together."""

    proposals: Sequence[UserProposal]
    weight: float = 1.0
    symmetric: bool = False
    target_accept: float = 0.0  # Zero if nothing is tuned.

    @property
    def step_size(self) -> float | None:
        """Where tuning starts. The proposals share it."""
        return next(filter(None, (proposal.step_size for proposal in self.proposals)), None)

    @property
    def dimension(self) -> int:
        """How many elements it may change."""
        spans = sum(p.span.stop - p.span.start for p in self.proposals)
        return max(1, spans - sum(int(p.kept.sum()) for p in self.proposals if p.kept is not None))


def compile_moves(given: Sequence[GivenMove], target: Target, adapt: bool | None) -> list[UserMove]:
    """Compile each move, and settle what its step size is tuned to."""
    mixed, moves = len(given) > 1, []
    if mixed and all(is_fixed(move.proposal) for move in given if move.weight):
        raise TypeError(
            "Every move of this list is a fixed distribution. Use IndependentMH, with "
            "pm.Mixture.dist(weights, components)."
        )
    for number, (proposal, weight, symmetric, goal) in enumerate(given):
        with naming_move(number, len(given)):
            move = UserMove(walk_proposals(proposal, target, symmetric, mixed), weight, symmetric)
        if move.step_size is not None and adapt is not False:
            langevin = any(proposal.uses_gradient for proposal in move.proposals)
            default = _LANGEVIN_ACCEPTANCE if langevin else best_acceptance(move.dimension)
            move.target_accept = goal or default
        moves.append(move)
    if not any(move.target_accept for move, g in zip(moves, given, strict=True) if g.target_accept):
        if any(move.target_accept for move in given):
            raise ValueError(f"target_accept is given, but there is no step_size to tune. {_ASK}")
        if adapt and not any(move.target_accept for move in moves):
            raise ValueError(f"adapt=True, but the proposal has no step_size to tune. {_ASK}")
    return moves


def settings_of(moves: Sequence[UserMove]) -> dict[str, str]:
    """What a checkpoint must match, beside the proposals' own draws."""
    weights = np.array([move.weight for move in moves])
    return {
        "symmetric": ", ".join(str(move.symmetric) for move in moves),
        "weights": ", ".join(f"{weight:.12g}" for weight in weights / weights.sum()),
        "target_accept": ", ".join(f"{move.target_accept:.12g}" for move in moves),
    }


@contextmanager
def naming_move(number: int, count: int) -> Iterator[None]:
    """Make an error say which move of a list it is about."""
    try:
        yield
    except Exception as error:
        place = f"Move {number + 1} of {count}"
        if count > 1 and str(error).startswith("The proposal"):
            flags = " In a list, symmetric may be a list too, with one flag for each move."
            error.args = (f"{place}: {error}" + flags * ("symmetric=True" in str(error)),)
        elif count > 1:
            error.add_note(f"{place} in the list of proposals raised this.")
        raise
