"""Deciding how each array of latent variables is updated."""

from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.kernel.move import Move, MoveInfo
from pymc_mhext.latent.units import continuous_units, integer_units, is_small, paired_units
from pymc_mhext.moves.block import Units, block_move
from pymc_mhext.moves.collapsed import Labels
from pymc_mhext.native.graphs import compile_graph
from pymc_mhext.native.indices import confine
from pymc_mhext.native.routine import Routine
from pymc_mhext.stats import Kind
from pymc_mhext.target import Slot, Target
from pymc_mhext.target.forest import Forest, plant
from pymc_mhext.target.likelihood import run_stages
from pymc_mhext.target.structure import Structure
from pymc_mhext.target.sums import in_equations
from pymc_mhext.target.support import Support, find_support
from pymc_mhext.target.variables import is_circular, keeps_sum, list_names

FEW = 6  # So few integers can be fitted together with the parameters.
_MANY_EFFECTS = 100  # Fewer continuous elements than this are better fitted together,
_SOME_EFFECTS = 25  # but beside so many, an array of this size is swept too.
_MOST_COLOURS, _EVALUATIONS_A_LAYER = 12, 3
_JITTER = 0.3  # A default start has many zeros, which could hide a dependence from the check.
_CHECKS, _MOST_SWEEPS = 3, 40


@dataclass
class Latents:
    """The moves that update whole arrays, and the reasons why other arrays have none."""

    structure: Structure
    summed: list[Slot] = field(default_factory=list)  # These share the first of the `labels`.
    labels: list[Labels] = field(default_factory=list)
    effects: list[Units] = field(default_factory=list)  # Continuous elements alone.
    jumps: list[Units] = field(default_factory=list)  # An integer, and any that it shifts.
    handled: list[Slot] = field(default_factory=list)
    obstacles: dict[Slot, str] = field(default_factory=dict)  # To summing an integer out.

    @property
    def collapses(self) -> bool:
        """Whether the labels can be summed out to leave a posterior of few dimensions."""
        whole = self.structure.target.layout.covers_model
        return whole and set(self.handled) == set(self.summed) and bool(self.parameters)

    @property
    def parameters(self) -> list[Slot]:
        """The step's other variables."""
        return [slot for slot in self.structure.target.layout.slots if slot not in self.handled]

    @cached_property
    def prior(self) -> Routine:
        """The part of the log prior that no latent variable enters, from the whole state."""
        target, names = self.structure.target, {slot.name for slot in self.parameters}
        hidden = {target.layout.natural[slot.variable] for slot in self.handled}
        own = [graph for name, graph in target.summands if name in names]
        total = pt.add(0.0, *(graph for graph in own if hidden.isdisjoint(ancestors([graph]))))
        return compile_graph(target.layout.state, returns=[confine(total)[0]])

    def copy(self) -> Latents:
        """One that a chain may tune for itself."""
        own = copy(self)
        own.effects, own.jumps = deepcopy(self.effects), deepcopy(self.jumps)
        return own

    def aim_walks(self, acceptance: float) -> None:
        """Adapt each integer's step size to this acceptance from now on. Zero freezes it."""
        for units in self.jumps:
            units.walks["target_accept"] = acceptance

    def drop_windows(self, state: Floats) -> None:
        """Leave to their walks any counts that are too large at this state."""
        before, self.labels = self.labels, []
        for labels in before:
            forest = labels.forest
            if not labels.is_cut_short(state):
                self.labels.append(labels)
            elif (kept := np.isfinite(forest.lengths)).any():
                rest = forest.elements[kept], forest.values[0, kept], forest.lengths[kept]
                self.labels.append(
                    Labels(self.structure, cast(Forest, plant(self.structure, *rest)))
                )

    def infos(self) -> list[MoveInfo]:
        """The kinds of the sweeps."""
        blocks = [u.continuous.size + len(u.integers) for u in [*self.effects, *self.jumps]]
        sizes = {
            Kind.GIBBS: [len(each.forest.elements) for each in self.labels],
            Kind.BLOCK: blocks,
        }
        return [MoveInfo(kind, max(own)) for kind, own in sizes.items() if own]

    def sweeps(self, exploring: bool = False) -> list[Move]:
        """Moves that between them update every element that is handled."""
        blocks = [block_move(self.structure, u, exploring) for u in [*self.effects, *self.jumps]]
        return [*blocks, *(labels.sweep() for labels in self.labels)]


def find_latents(target: Target) -> tuple[Latents | None, str]:
    """What the structure allows, if anything, and in words what it does not."""
    integers, reals = _candidates(target)
    latents, problem = _analyse(target, integers, reals, _arrange)
    obstacles = latents.obstacles if latents else dict.fromkeys(integers, problem)
    note = " ".join(
        f"Did not collapse {list_names(s for s in obstacles if obstacles[s] == reason)}: {reason}."
        for reason in dict.fromkeys(obstacles.values())
    )
    return (latents if latents and latents.handled else None), note


def find_integer_walks(target: Target) -> Latents | None:
    """The integers whose walks can be made all at once, as ``jumps``."""
    latents, _ = _analyse(target, _candidates(target)[0], [], _arrange_walks)
    return latents if latents and latents.handled else None


def _analyse(
    target: Target,
    integers: list[Slot],
    reals: list[Slot],
    arrange: Callable[[Structure, list[Slot], list[Slot]], Latents],
) -> tuple[Latents | None, str]:
    """Moves that have passed their check, or else why there are none."""
    if not integers and not reals:
        return None, ""
    if target.calls_python or target.draws_noise:
        return None, "the likelihood calls Python or draws random numbers"
    try:
        structure = Structure(target, [*integers, *reals])
    except Exception as error:  # A graph may hold any operation, and nothing needs the answer.
        return None, f"the model's graph could not be read ({type(error).__name__})"
    latents = arrange(structure, integers, reals)
    if latents.handled and not _passes_check(latents):
        return None, "the density could not be confirmed as the sum of its terms"
    return latents, ""


def _candidates(target: Target) -> tuple[list[Slot], list[Slot]]:
    """The integer and the continuous variables that are worth a look, largest first."""
    layout = target.layout
    slots = sorted(layout.slots, key=lambda slot: -slot.size)
    integers = [slot for slot in slots if slot.integer and not keeps_sum(slot.variable)]
    if sum(slot.size for slot in integers if slot.size <= FEW) <= FEW:
        integers = [slot for slot in integers if slot.size > FEW]
    reals = [slot for slot in slots if not slot.integer and slot.size > FEW]
    reals = [slot for slot in reals if not is_circular(layout.transform(slot.variable))]
    return integers, reals if integers or _size(reals) >= _MANY_EFFECTS else []


def _arrange(structure: Structure, integers: list[Slot], reals: list[Slot]) -> Latents:
    latents = Latents(structure)
    supports: dict[Slot, Support] = {}
    every_real = [slot for slot in structure.target.layout.slots if not slot.integer]
    for slot in integers:
        if slot in structure.linked:
            latents.obstacles[slot] = (
                f"a term of {structure.linked[slot]!r} has many of its elements"
            )
        elif children := [real for real in every_real if _switches(structure, slot, real)]:
            latents.obstacles[slot] = f"it switches the prior of {list_names(children)}"
        elif (support := find_support(structure, slot)) is None:
            latents.obstacles[slot] = "its possible values could not be listed"
        else:
            supports[slot] = support

    groups = _group(structure, [slot for slot in reals if slot not in structure.linked])
    least = _SOME_EFFECTS if sum(map(_size, groups)) >= _MANY_EFFECTS else _MANY_EFFECTS
    for group in groups:
        pairs = {
            slot: units
            for slot in supports
            if (units := paired_units(structure, slot, elements_of(group)))
        }
        if pairs or _size(group) >= least:
            latents.handled += group
            latents.effects.append(continuous_units(structure, elements_of(group)))
            latents.jumps += pairs.values()

    forest = None
    for slot in supports:
        together = {s: supports[s] for s in [*latents.summed, slot]}
        if (larger := _plant(structure, together, elements_of(list(together)))) is not None:
            forest = larger
            latents.summed.append(slot)
    small = [slot for slot in integers if slot.size <= FEW]
    if any(slot not in latents.summed for slot in small):
        # As with indicators that are written one by one: they must stay together to be swapped.
        return _arrange(structure, [slot for slot in integers if slot not in small], reals)
    if forest is not None:
        latents.labels.append(Labels(structure, forest))
    for slot, support in supports.items():
        _add_layers(latents, slot, support)
    if others := [slot for slot in latents.handled if slot not in latents.summed]:
        reason = f"the many elements of {list_names(others)} would remain"
        latents.obstacles |= dict.fromkeys(latents.summed, reason)
    return latents


def _switches(structure: Structure, slot: Slot, real: Slot) -> bool:
    """As in a spike and slab. Summed out, it would leave a mode for each of its combinations."""
    parents = ancestors(real.variable.owner.inputs, blockers=structure.target.layout.model.free_RVs)
    if real.size != slot.size or slot.variable not in parents:
        return False
    if real.size <= FEW or real in structure.linked:
        return True
    return len(set(structure.components(elements_of([real])))) < real.size


def _add_layers(latents: Latents, slot: Slot, support: Support) -> None:
    """Update a variable in sets of independent elements, unless its forest is sure to serve."""
    structure, summed = latents.structure, slot in latents.summed
    layers = [] if summed and support.certain else structure.colour(elements_of([slot]))
    if not summed:
        latents.obstacles[slot] = "too many values depend on each other, and not as a chain"
        # No element of a fixed sum can change alone.
        if not _are_few(layers, slot) or slot.variable in in_equations(structure.target.layout):
            return
    latents.handled.append(slot)
    for layer in layers:
        forest = None if summed else _plant(structure, {slot: support}, layer)
        if forest is not None:
            latents.labels.append(Labels(structure, forest))
        if forest is None or not support.certain:  # A walk reaches what a list of values misses.
            latents.jumps.append(integer_units(structure, slot, layer))


def _arrange_walks(structure: Structure, integers: list[Slot], reals: list[Slot]) -> Latents:
    latents = Latents(structure)
    for slot in (slot for slot in integers if slot not in structure.linked):
        if _are_few(layers := structure.colour(elements_of([slot])), slot):
            latents.handled.append(slot)
            latents.jumps += [integer_units(structure, slot, layer) for layer in layers]
    return latents


def _are_few(layers: list[Integers], slot: Slot) -> bool:
    """Whether a move for each is cheaper than one for each element."""
    return len(layers) <= min(_MOST_COLOURS, slot.size / _EVALUATIONS_A_LAYER)


def _group(structure: Structure, slots: list[Slot]) -> list[list[Slot]]:
    """Sets of continuous variables, each of which falls into many small independent units."""
    groups: list[list[Slot]] = []
    for slot in slots:
        if is_small(structure.components(elements_of([slot]))):
            joins = (g for g in groups if is_small(structure.components(elements_of([*g, slot]))))
            if (group := next(joins, None)) is None:
                groups.append([slot])
            else:
                group.append(slot)
    return groups


def _plant(
    structure: Structure, supports: dict[Slot, Support], elements: Integers
) -> Forest | None:
    lowest, lengths = np.zeros((2, len(structure.example)))
    for slot, support in supports.items():
        lowest[slot.span], lengths[slot.span] = support.lowest, support.length
    return plant(structure, elements, lowest[elements], lengths[elements])


def _passes_check(latents: Latents) -> bool:
    """Whether each move's Hastings term cancels the change in the whole density, as it should."""
    target, rng, moves = latents.structure.target, np.random.default_rng(0), latents.sweeps()
    tolerance = 1e-5 if pytensor.config.floatX == "float32" else 1e-9
    reals = np.flatnonzero(~target.layout.integers)
    for jitter in (_JITTER, 0.0):
        state, checks = latents.structure.example.copy(), 0
        state[reals] += rng.normal(0, jitter, len(reals))
        logp = _log_density(target, state)
        for move in moves * _MOST_SWEEPS:
            candidate = state.copy()
            [[forward, reverse]] = move.routine.over_rows(state[None], candidate[None], rng)
            expected = float(logp) + float(forward) - float(reverse)
            state, logp = candidate, _log_density(target, candidate)
            if not np.isfinite(expected):  # The sweeps must first mend an impossible start.
                continue
            if not np.isclose(logp, expected, rtol=tolerance, atol=100 * tolerance):
                return False
            if (checks := checks + 1) == _CHECKS * len(moves):
                return True
    return False


def _log_density(target: Target, state: Floats) -> float:
    return float(run_stages(target.stages, state[None])[0, :2].sum())


def elements_of(slots: list[Slot]) -> Integers:
    """The places of these variables in the state."""
    return np.concatenate([np.arange(0), *(np.arange(s.start, s.span.stop) for s in slots)])


def _size(slots: list[Slot]) -> int:
    return sum(slot.size for slot in slots)
