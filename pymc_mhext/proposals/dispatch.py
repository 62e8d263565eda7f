"""Recognising what the user gave as ``proposal``."""

from collections.abc import Mapping, Sequence
from typing import Any

from pytensor.graph.basic import Variable

from pymc_mhext.proposals import symbolic
from pymc_mhext.proposals.handwritten import handwritten
from pymc_mhext.proposals.scipy import frozen, is_scipy
from pymc_mhext.proposals.user import UserProposal, label_of, takes
from pymc_mhext.target import Layout, Slot, Target


def independence_proposals(given: Any, layout: Layout) -> list[UserProposal]:
    """The proposals that together draw all of a layout's variables, whatever the state."""
    if isinstance(given, list | tuple):
        raise TypeError(
            "IndependentMH takes one distribution, not a list. For a mixture of distributions use "
            "pm.Mixture.dist(weights, components), which accepts more candidates than choosing "
            "among them would. For one distribution to each variable, use a dict. To mix it with "
            "local steps, put it in RandomWalkMH(proposal=[(weight, move), ...])."
        )
    return [_independent(part, slots, layout) for part, slots in _split(given, layout)]


def walk_proposals(
    given: Any, target: Target, symmetric: bool, mixed: bool = False
) -> list[UserProposal]:
    """The proposals that together make one move from the current state.

    A move that is ``mixed`` with others may be a fixed distribution, or leave variables out.
    """
    return [
        _independent(part, slots, target.layout)
        if mixed and is_fixed(part)
        else _walk(part, slots, target, symmetric, mixed)
        for part, slots in _split(given, target.layout)
    ]


def is_fixed(given: Any) -> bool:
    """Whether this is a distribution, or a dict of them, that ignores the current value."""
    if isinstance(given, Mapping):
        return all(map(is_fixed, given.values()))
    ignores = _can_sample(given) and takes(given.sample, 1) and not takes(given.sample, 2)
    return isinstance(given, Variable) or is_scipy(given) or ignores


def _split(given: Any, layout: Layout) -> list[tuple[Any, Sequence[Slot]]]:
    if isinstance(given, Mapping):
        return [(given[slot.variable], [slot]) for slot in layout.slots if slot.variable in given]
    return [(given, layout.slots)]


def _independent(given: Any, slots: Sequence[Slot], layout: Layout) -> UserProposal:
    if isinstance(given, Variable):
        return symbolic.independent(given, slots, layout)
    if is_scipy(given):
        return frozen(given, slots)
    if _can_sample(given):
        return handwritten(given, slots)
    raise TypeError(
        f"{label_of(slots)} must be a PyMC distribution such as pm.Normal.dist(0, 1), a frozen "
        f"SciPy one, or an object with sample(rng) and logpdf(x), not {given!r:.80}. An earlier "
        "run cannot go inside a dict, and a proposal that is a function, of the current value or "
        "of other variables, belongs in RandomWalkMH."
    )


def _walk(
    given: Any, slots: Sequence[Slot], target: Target, symmetric: bool, mixed: bool
) -> UserProposal:
    if isinstance(given, list | tuple):
        raise TypeError(
            f"{label_of(slots)} is a list inside a dict or a list. Put the one list outermost, as "
            "in [(0.8, {'a': small_step}), (0.2, {'a': long_jump})]."
        )
    if not is_scipy(given) and not isinstance(given, type):
        if _can_sample(given):
            return handwritten(given, slots, target, symmetric)
        if callable(given):
            return symbolic.walk(given, slots, target, symmetric, mixed)
    raise TypeError(
        f"{label_of(slots)} must be a function of the current value, such as lambda x: "
        "pm.Normal.dist(x, 1), or an object with sample(rng, current) and logpdf(candidate, "
        f"current), not {given!r}. A fixed distribution belongs in IndependentMH."
    )


def _can_sample(given: Any) -> bool:
    return callable(getattr(given, "sample", None)) and not isinstance(given, type)
