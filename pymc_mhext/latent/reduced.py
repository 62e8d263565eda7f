"""The posterior as the parameters see it, in coordinates that take care of the latent variables."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_mhext.arrays import Floats, Integers, Table
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import Move, MoveInfo
from pymc_mhext.kernel.state import AT_RANDOM, Counter
from pymc_mhext.kernel.transition import log_density
from pymc_mhext.latent.analysis import Latents
from pymc_mhext.moves.carried import Carriage, carried
from pymc_mhext.moves.collapsed import MEDIAN
from pymc_mhext.moves.reparameterised import Coordinates, reparameterised
from pymc_mhext.native.packing import unpack
from pymc_mhext.native.routine import Pair, Rng, Routine, addresses, routine, run
from pymc_mhext.stats import Kind
from pymc_mhext.target import Layout, Slot, Target
from pymc_mhext.warmup.adaptive import adaptive_infos
from pymc_mhext.warmup.scaling import Scaling

_CHEAP_DATA = 1000  # A call that reads so few numbers is cheap, however often it passes over them.


def marginal_target(latents: Latents) -> ReducedTarget:
    """The posterior of the parameters alone."""
    layout, places = _restrict(latents, omitted=latents.summed)
    marginal = ReducedTarget(latents, layout, places, latents.labels[0].coordinates)
    passes = 1 + latents.labels[0].forest.typical_rows
    marginal.data_size *= passes
    marginal.thrift = float(np.clip(marginal.data_size / _CHEAP_DATA, 1, passes))
    return marginal


def carried_target(latents: Latents, carriage: Carriage) -> ReducedTarget:
    """The posterior of the parameters, given the labels and the standardised effects."""
    layout, places = _restrict(latents, omitted=[])
    return ReducedTarget(latents, layout, places, carried(carriage, places))


def parameter_infos(latents: Latents) -> list[MoveInfo]:
    """The kinds of move that the parameters may make."""
    if not latents.parameters:
        return []
    infos = adaptive_infos(_restrict(latents, omitted=[])[0])
    infos += Scaling.infos(latents.structure.target.layout) if latents.effects else []
    infos += [MoveInfo(Kind.JUMP, 1)] * latents.structure.target.layout.covers_model
    return list({info.kind: info for info in infos}.values())


def _restrict(latents: Latents, omitted: Sequence[Slot]) -> tuple[Layout, Integers]:
    own, hidden = ([slot.variable for slot in slots] for slots in (latents.parameters, omitted))
    return latents.structure.target.layout.restrict(own, hidden)


class ReducedTarget(Target):
    """The density of the coordinates, whose elements lie at ``places`` in the whole state.

    It is the whole density over the Jacobian. Where the coordinates leave the labels out, that is
    Chib's (1995) identity: at any labels, the marginal is the joint over their conditional.
    """

    def __init__(
        self, latents: Latents, layout: Layout, places: Integers, coordinates: Coordinates
    ) -> None:
        whole, prior = latents.structure.target, latents.prior
        self.layout, self.whole, self.coordinates, self.places = layout, whole, coordinates, places
        self.calls_python = self.draws_noise = False
        self.data_size = whole.data_size + whole.layout.size
        state = np.zeros(whole.layout.state.type.shape[0])
        arrays = _Arrays(places, prior, coordinates.up, whole.stages, state)
        self._routines = [Routine(_prior, arrays), Routine(_remainder, arrays)]
        self.stages, self.first_costly = addresses(self._routines), 1

    def shadow(self, chain: Chain) -> Chain:
        """A chain on this target, at the state of one on the whole. Their calls count together."""
        seed = np.random.SeedSequence(chain.rng.integers(2**63))
        shadow = Chain(self, adaptive_infos(self.layout), seed)
        hand_over(chain, shadow)
        shadow.progress = chain.progress
        chain.progress.follow(shadow.counters)
        shadow.set_position(self.values_at(chain.current))
        density = np.array(
            [chain.log_density - self.coordinates.from_states(chain.current[None])[1][0], 0]
        )
        if not np.isfinite(density[0]):  # A count is outside its window.
            [density] = shadow.evaluate(shadow.current[None])
        shadow.set_state(shadow.current, density)
        return shadow

    def values_at(self, state: Floats) -> Floats:
        """This layout's values, at a whole state."""
        return self.layout.values_from_states(self.coordinates.from_states(state[None])[0])[0]

    def lift(self, points: Floats, rng: Rng) -> Floats:
        """A whole state for each row of coordinates."""
        states = np.zeros((len(points), self.whole.layout.state.type.shape[0]))
        self.coordinates.up.over_rows(np.ascontiguousarray(points), states, rng)
        return states


def hand_over(source: Chain, chain: Chain, places: Integers | None = None) -> None:
    """Pass on the counts of calls and NaNs, and from a shadow at ``places`` its example of one."""
    if places is not None and source.counters[Counter.NANS] > chain.counters[Counter.NANS]:
        chain.nan_example[:] = chain.current
        chain.nan_example[places] = source.nan_example
    for counter in Counter.CALLS, Counter.NANS:
        chain.counters[counter] = source.counters[counter]


def with_sweeps(
    sweeps: list[Move], moves: list[Move], probs: Floats, steps: int, coordinates: Coordinates
) -> tuple[list[Move], Floats, list[int]]:
    """The moves, probabilities and order of a cycle: each sweep, and then ``steps`` of the rest."""
    lifted = [reparameterised(move, coordinates) for move in moves]
    order = [*range(len(lifted), len(lifted) + len(sweeps)), *[AT_RANDOM] * steps]
    return [*lifted, *sweeps], np.append(probs, np.zeros(len(sweeps))), order


class _Arrays(NamedTuple):
    places: Integers
    prior: Routine
    up: Routine
    stages: Table
    state: Floats


@routine
def _prior(u: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    places, prior, _, _, state = unpack(context, _Arrays)
    for i, place in enumerate(places):
        state[place] = u[i]
    return run(prior, state, state, rng, 0, 0.0)


@routine
def _remainder(u: Floats, y: Floats, context: int, rng: Rng, index: int, step_size: float) -> Pair:
    _, prior, up, stages, state = unpack(context, _Arrays)
    log_jacobian = run(up, u, state, rng, MEDIAN, 0.0)[0]
    if not np.isfinite(log_jacobian):
        return -np.inf, 0.0
    logp, own_jacobian, _ = log_density(stages, state, rng)
    return logp + own_jacobian - log_jacobian - run(prior, state, state, rng, 0, 0.0)[0], 0.0
