"""Where a chain begins: checking the start, dispersing it, and finding out about noise."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.chain import Chain
from pymc_mhext.target.likelihood import agree

_NOISY_RETRIES = 100
_JITTER_CALLS = 16  # The most that dispersing a start may cost.
_INTEGER_TRIES = 6
_MOST_CARRIED = 64  # Continuous elements. Each costs four evaluations of the prior for each try.


def start_chain(chain: Chain, values: Floats, jitter: bool = False) -> None:
    """Put the chain at PyMC's values, and set ``chain.noisy``.

    With ``jitter``, a default start may be left for a point nearby. It often has equal parameters,
    and a formula may divide by their difference.
    """
    target, layout = chain.target, chain.layout
    chain.set_position(values)
    point = chain.current[: layout.size].copy()
    densities = chain.evaluate(np.tile(point, (2, 1)))
    if not np.isfinite(densities.sum(axis=1)).any() and jitter and is_default_start(chain):
        nearby = (state[: layout.size] for state in _jittered(chain, _JITTER_CALLS))
        point = next((p for p in nearby if chain.logps(p[None])[0] > -np.inf), point)
        densities = chain.evaluate(np.tile(point, (2, 1)))
    chain.noisy = target.draws_noise or not agree(*densities[:, 0])
    if chain.noisy and not layout.covers_model:
        raise noisy_beside_others()
    density = densities[np.isfinite(densities[:, 0]).argmax()]
    for _ in range(_NOISY_RETRIES if target.draws_noise else 0):
        if not np.isfinite(density.sum()):  # A simulator may miss the data by chance.
            [density] = chain.evaluate(point[None])
    if not np.isfinite(density.sum()):
        raise ValueError(
            f"The chain cannot start at {layout.describe(chain.current)}: "
            f"{target.blame(chain.current)} there. Pass pm.sample(initvals=...) a start with "
            "positive density."
        )
    chain.set_state(point, density)


def noisy_beside_others() -> ValueError:
    """The error for a noisy likelihood that would have to be evaluated at the current state."""
    return ValueError(
        "The likelihood is noisy: it gave two different values at one point. The chain is then "
        "exact only if the current state is never evaluated again, so use one step, and no other, "
        "for all the variables."
    )


def is_default_start(chain: Chain) -> bool:
    """Whether the step's variables are where the model puts them if given no ``initvals``."""
    own = slice(chain.layout.value_size)
    return np.allclose(chain.given[own], chain.layout.default_values[own], rtol=1e-6, atol=1e-12)


def jitter_start(chain: Chain) -> None:
    """Disperse the start, but no further down the density than a walk soon climbs back."""
    floor, tries = chain.log_density - 5 - 2 * chain.layout.size, _JITTER_CALLS
    if chain.layout.integers.any():
        move_to_first(chain, islice(_other_integers(chain), _INTEGER_TRIES), floor)
        tries -= _INTEGER_TRIES
    move_to_first(chain, _jittered(chain, tries), floor)


def _other_integers(chain: Chain) -> Iterator[Floats]:
    """States with ever fewer integers changed. R-hat sees a stuck one only if chains differ."""
    layout, rng = chain.layout, chain.rng
    # Half stay put, or every chain would flip a binary variable alike.
    integers = np.flatnonzero(layout.integers & (rng.random(layout.size) < 0.5))
    if not len(integers):
        return
    for count in np.geomspace(len(integers), 1, _INTEGER_TRIES).round().astype(int):
        states = np.tile(chain.current, (3, 1))
        chosen = rng.choice(integers, count, replace=False)
        steps = rng.choice([-1, 1], count) * rng.geometric(0.7, count)
        states[0, chosen] += steps
        states[1, chosen] -= steps
        for slot in layout.slots:  # A shuffle keeps a constraint on a sum, or on a permutation.
            if slot.integer:
                states[2, slot.span] = rng.permutation(states[2, slot.span])
        states[0] = _allowed_part(chain, states[0], states[1], chosen)
        for state in rng.permutation(states[::2]):
            if (state != chain.current).any() and chain.target.log_prior(state[None])[0] > -np.inf:
                yield _carry_along(chain, state)


def _allowed_part(chain: Chain, first: Floats, second: Floats, chosen: Integers) -> Floats:
    """The first state, or else the second, or else as much of the first as the prior allows."""
    allowed = chain.target.log_prior(np.array([first, second])) > -np.inf
    if allowed.any():
        return (first, second)[allowed.argmax()]
    chosen = chosen[:_MOST_CARRIED]
    singles, state = np.tile(chain.current, (len(chosen), 1)), chain.current.copy()
    singles[np.arange(len(chosen)), chosen] = first[chosen]
    chosen = chosen[chain.target.log_prior(singles) > -np.inf]
    state[chosen] = first[chosen]
    return state


def _carry_along(chain: Chain, state: Floats) -> Floats:
    """Move each continuous element as far as the new integers have moved its prior's mode."""
    elements = np.flatnonzero(~chain.layout.integers)
    if not 0 < len(elements) <= _MOST_CARRIED:
        return state
    offsets = np.zeros((2 * len(elements) + 1, len(state)))
    offsets[np.arange(2 * len(elements)), np.tile(elements, 2)] = np.repeat([1, -1], len(elements))
    with np.errstate(all="ignore"):
        modes = []
        for centre in chain.current, state:  # A Newton step, on differences of one.
            logp = chain.target.log_prior(centre + offsets)
            up, down = logp[:-1].reshape(2, -1)
            curvature = 2 * logp[-1] - up - down
            modes.append(np.where(curvature > 0, (up - down) / 2 / curvature, np.nan))
        carried = state.copy()
        carried[elements] += np.nan_to_num(modes[1] - modes[0], posinf=0, neginf=0)
    before, after = chain.target.log_prior(np.array([state, carried]))
    return carried if after > before else state


def _jittered(chain: Chain, tries: int) -> Iterator[Floats]:
    """States ever closer to the start, from a uniform jitter of one in the unconstrained space."""
    layout = chain.layout
    movable = np.zeros(len(chain.given))
    for slot in layout.value_slots[: len(layout.slots)]:
        movable[slot.span] = not slot.integer
    for reach in 0.25 ** np.linspace(0, 15, tries if movable.any() else 0):
        values = chain.given + reach * movable * chain.rng.uniform(-1, 1, len(movable))
        yield layout.states_from_values(values[None])[0]


def move_to_first(chain: Chain, states: Iterable[Floats], floor: float = -np.inf) -> None:
    """Move to the first state whose log density is above the floor, if there is one."""
    for state in states:
        point = state[: chain.layout.size]
        [density] = chain.evaluate(point[None])
        if floor < density.sum() < np.inf:
            chain.set_state(point, density)
            return
