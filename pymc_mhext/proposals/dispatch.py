"""Recognising what the user gave as ``proposal``."""

from collections.abc import Mapping, Sequence
from typing import Any

from pytensor.graph.basic import Variable

from pymc_mhext.proposals import symbolic
from pymc_mhext.proposals.handwritten import handwritten
from pymc_mhext.proposals.scipy import frozen, is_scipy
from pymc_mhext.proposals.user import UserProposal, label_of
from pymc_mhext.target import Layout, Slot


def independence_proposals(given: Any, layout: Layout) -> list[UserProposal]:
    """The proposals that together draw all of a layout's variables, whatever the state."""
    return [_independent(part, slots, layout) for part, slots in _split(given, layout)]


def walk_proposals(given: Any, layout: Layout, symmetric: bool) -> list[UserProposal]:
    """The proposals that together move all of a layout's variables from the current state."""
    return [_walk(part, slots, layout, symmetric) for part, slots in _split(given, layout)]


def _split(given: Any, layout: Layout) -> list[tuple[Any, Sequence[Slot]]]:
    if isinstance(given, Mapping):
        return [(given[slot.variable], [slot]) for slot in layout.slots]
    return [(given, layout.slots)]


def _independent(given: Any, slots: Sequence[Slot], layout: Layout) -> UserProposal:
    if isinstance(given, Variable):
        return symbolic.independent(given, slots, layout)
    if is_scipy(given):
        return frozen(given, slots)
    if _can_sample(given):
        return handwritten(given, slots, walk=False, symmetric=False)
    raise TypeError(
        f"{label_of(slots)} must be a PyMC distribution such as pm.Normal.dist(0, 1), a frozen "
        f"SciPy one, or an object with sample(rng) and logpdf(x), not {given!r:.80}. An earlier "
        "run cannot go inside a dict, and a proposal that depends on the current value belongs in "
        "RandomWalkMH."
    )


def _walk(given: Any, slots: Sequence[Slot], layout: Layout, symmetric: bool) -> UserProposal:
    if not is_scipy(given) and not isinstance(given, type):
        if _can_sample(given):
            return handwritten(given, slots, walk=True, symmetric=symmetric)
        if callable(given):
            return symbolic.walk(given, slots, layout, symmetric)
    raise TypeError(
        f"{label_of(slots)} must be a function of the current value, such as lambda x: "
        "pm.Normal.dist(x, 1), or an object with sample(rng, current) and logpdf(candidate, "
        f"current), not {given!r}. A fixed distribution belongs in IndependentMH."
    )


def _can_sample(given: Any) -> bool:
    return callable(getattr(given, "sample", None)) and not isinstance(given, type)
