"""What every proposal of the user's is reduced to, and the move that joins several of them."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pymc_mhext.arrays import Flags, Floats, Integers, Table
from pymc_mhext.kernel.move import Move
from pymc_mhext.native.numerics import helper
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import (
    Pair,
    Rng,
    Routine,
    addresses,
    call,
    routine,
)
from pymc_mhext.stats import Kind
from pymc_mhext.target import Layout, Slot
from pymc_mhext.target.gradient import POSITIVE
from pymc_mhext.target.identity import digest
from pymc_mhext.target.variables import list_names

NAME_VARS = "To move only some of them, list those in `vars`."


@dataclass
class UserProposal:
    """A proposal for some neighbouring variables of the state."""

    slots: Sequence[Slot]
    draw: Routine  # Writes its part of `y`, given `x`.
    logq: Routine | None  # Returns log q(y | x). A symmetric proposal may have none.
    from_library: bool  # The density is PyMC's or SciPy's own, so it fits the draws.
    normalised: bool
    graphs: list[Variable] = field(default_factory=list)  # To notice when their data changes.
    # A version of the proposal for one chain, from its generator and its counters.
    for_chain: Callable[[Rng, Integers], UserProposal] | None = None
    # Like `logq`, but zero density where the user's code fails, as `math.log` does out of range.
    forgiving_logq: Routine | None = None
    kept: Flags | None = None  # The elements that it is known never to change.
    step_size: float | None = None  # If it takes one: where tuning starts, and what `sample` uses.
    uses_gradient: bool = False
    reads_others: bool = False  # Whether it may depend on variables that it does not move.
    author: object = None  # The user's own object, if it is one.

    @property
    def span(self) -> slice:
        return span_of(self.slots)

    @property
    def label(self) -> str:
        return label_of(self.slots)

    def sample(self, states: Floats, rng: Rng) -> Floats:
        """A candidate for each row of ``states``."""
        candidates = states.copy()
        self.draw.over_rows(states, candidates, rng, self.step_size or 1.0)
        return candidates

    def logpdf(self, candidates: Floats, states: Floats, rng: Rng, own: bool = False) -> Floats:
        """log q(candidate | state) for each pair of rows, with NaN read as zero density.

        So is an arithmetic error in the user's code, unless the candidates are its ``own`` draws.
        """
        density = self.logq if own else self.forgiving_logq or self.logq
        assert density is not None
        with np.errstate(all="ignore"):
            logq = density.over_rows(states, candidates, rng, self.step_size or 1.0)[:, 0]
        return np.where(np.isnan(logq), -np.inf, logq)


def span_of(slots: Sequence[Slot]) -> slice:
    """Where neighbouring variables lie in the state."""
    return slice(slots[0].start, slots[-1].span.stop)


def shape_of(slots: Sequence[Slot]) -> tuple[int, ...]:
    """The shape that a proposal sees: one variable's own, or several flattened."""
    return slots[0].shape if len(slots) == 1 else (sum(slot.size for slot in slots),)


def label_of(slots: Sequence[Slot]) -> str:
    """The opening words of a message."""
    return f"The proposal for {list_names(slots)}"


def repeats(slots: Sequence[Slot], shape: tuple[int, ...]) -> tuple[int, ...]:
    """How many independent draws of this shape make up one candidate."""
    wanted = shape_of(slots)
    if len(shape) <= len(wanted) and wanted[len(wanted) - len(shape) :] == shape:
        return wanted[: len(wanted) - len(shape)]
    if shape == (int(np.prod(wanted)),):
        return ()
    raise wrong_shape(slots, shape)


def wrong_shape(slots: Sequence[Slot], shape: tuple[int, ...]) -> ValueError:
    """The error for a candidate of this shape."""
    return ValueError(
        f"{label_of(slots)} has shape {shape}, but must have shape {shape_of(slots)}. Several "
        "variables are flattened in the order of `vars`; a dict gives each its own proposal."
        + f" {NAME_VARS}"
        * (len(slots) > 1)
    )


def require_matching_kind(slots: Sequence[Slot], discrete: bool) -> None:
    """Raise unless the variables are all integers for a discrete proposal, and none otherwise."""
    for slot in slots:
        if slot.integer != discrete:
            found, wanted = ("discrete", "continuous") if discrete else ("continuous", "discrete")
            raise TypeError(
                f"{label_of(slots)} is {found}, but {slot.name!r} is "
                f"{'an integer' if slot.integer else 'continuous'}. Give it a {wanted} proposal; "
                "a dict gives each variable its own."
            )


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    """Its annotations are not evaluated, since they may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.STRING)


def takes(function: Callable[..., object], count: int) -> bool:
    """Whether the function can be called with this many arguments, as far as Python can tell."""
    try:
        signature_of(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # A built-in function may have no signature.
        pass
    return True


def fingerprint(proposals: Sequence[UserProposal], layout: Layout) -> dict[str, str]:
    """A hash of what the proposals draw from the default start, for a checkpoint to compare."""
    states = np.tile(layout.states_from_values(layout.default_values[None]), (16, 1))
    draws = [proposal.sample(states, np.random.default_rng(0)) for proposal in proposals]
    return {"proposal": digest(draw.astype(np.float32) for draw in draws)}


def joint_move(proposals: Sequence[UserProposal], kind: Kind, symmetric: bool = False) -> Move:
    """One move that draws from all the proposals at once, and adds their log densities."""
    draws = [proposal.draw for proposal in proposals]
    densities = [] if symmetric else [p.logq for p in proposals if p.logq is not None]
    arrays = _Parts(addresses(draws), addresses(densities))
    # The kernel proposes from, and asks the way back from, only states of positive density.
    if kind == Kind.WALK and densities:
        forward, reverse = Routine(_walk, arrays, proposals), Routine(_logq, arrays)
        return Move(forward, kind, reverse=reverse, index=POSITIVE)
    return Move(Routine(_propose, arrays, proposals), kind, index=POSITIVE)


class _Parts(NamedTuple):
    draws: Table
    densities: Table


@routine
def _propose(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    draws, densities = unpack(context, _Parts)
    _add_up(draws, x, y, rng, index, step_size)
    return _add_up(densities, x, y, rng, index, step_size), _add_up(
        densities, y, x, rng, index, step_size
    )


@routine
def _walk(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    draws, densities = unpack(context, _Parts)
    _add_up(draws, x, y, rng, index, step_size)
    return _add_up(densities, x, y, rng, index, step_size), np.nan


@routine
def _logq(x: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    return _add_up(unpack(context, _Parts).densities, x, y, rng, index, step_size), 0.0


@helper
def _add_up(routines: Table, x: Floats, y: Floats, rng: Rng, index: int, step_size: float) -> float:
    total = 0.0
    for i in range(len(routines)):
        total += call(routines[i, 0], routines[i, 1], x, y, rng, index, step_size)[0]
    return total
