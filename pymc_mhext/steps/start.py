"""Where a chain begins: checking the start, dispersing it, and finding out about noise."""

from collections.abc import Iterable, Iterator

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Chain
from pymc_mhext.target.likelihood import agree

_NOISY_RETRIES = 100


def start_chain(chain: Chain, values: Floats) -> None:
    """Put the chain at PyMC's values, and set ``chain.noisy``."""
    target, layout = chain.target, chain.layout
    chain.place(values)
    point = chain.current[: layout.size].copy()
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
    chain.jump(point, density)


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
    return np.array_equal(chain.given[own], chain.layout.default_values[own])


def jitter_start(chain: Chain) -> None:
    """Disperse the start, but no further down the density than a walk soon climbs back."""
    move_to_first(chain, _jittered(chain), floor=chain.log_density - 5 - 2 * chain.layout.size)


def _jittered(chain: Chain) -> Iterator[Floats]:
    """States ever closer to the start, from a uniform jitter of one in the unconstrained space."""
    layout = chain.layout
    movable = np.zeros(len(chain.given))
    for slot in layout.value_slots[: len(layout.slots)]:
        movable[slot.span] = not slot.integer
    for reach in 0.25 ** np.arange(16 if movable.any() else 0):
        values = chain.given + reach * movable * chain.rng.uniform(-1, 1, len(movable))
        yield layout.states_from_values(values[None])[0]


def move_to_first(chain: Chain, states: Iterable[Floats], floor: float = -np.inf) -> None:
    """Move to the first state whose log density is above the floor, if there is one."""
    for state in states:
        point = state[: chain.layout.size]
        [density] = chain.evaluate(point[None])
        if floor < density.sum() < np.inf:
            chain.jump(point, density)
            return
