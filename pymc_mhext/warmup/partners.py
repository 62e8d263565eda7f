"""Finding the real elements that must change when an integer does, by how the density responds."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from pymc_mhext.arrays import Flags, Floats, Integers
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.state import Counter
from pymc_mhext.native.routine import Routine, addresses
from pymc_mhext.target.likelihood import run_stages
from pymc_mhext.target.variables import count_categories
from pymc_mhext.warmup.probes import Change, LogDensity, normals_along, probe

_WINDOW = np.arange(-32.0, 33)  # The values of an integer that are tabulated, about its own.
_MOST_PARTNERS = 32  # Of one integer. A fresh draw of more would seldom be accepted.
_MOST_PROBES = 600_000  # Pairs of an integer's value and a real element.
_FAR = 4.0  # Standard deviations. A real that a change moves further holds the integer in place.


@dataclass(frozen=True)
class Units:
    """Integers with their partners. A real that answers to several integers belongs to none."""

    integers: Integers
    partners: Integers  # In the order of
    owners: Integers  # their units' numbers.
    widths: Floats  # About each element's standard deviation, for the whole state.
    log_likelihood: LogDensity


def find_units(chain: Chain, widths: Floats, calls: float) -> Units | None:
    """A partner is switched off by an integer, or has its prior changed, or is moved far."""
    layout, state, log_prior = chain.layout, chain.current.copy(), chain.target.log_prior
    integers = np.flatnonzero(layout.integers & ~layout.summed)
    reals = np.flatnonzero(~layout.integers)
    most = min(calls, _MOST_PROBES) / (len(reals) + 1) - 2
    if chain.noisy or not len(reals) or not 0 < len(integers) <= most:
        return None
    lowest, counts = value_ranges(chain, state, integers)
    here, highest = state[integers], lowest + counts - 1
    # A far value may switch what the next does not, as the order of a polynomial does.
    tried = np.clip([here - 1, here + 1, lowest, highest], lowest, highest)
    changes = np.column_stack([np.tile(integers, len(tried)), tried.ravel()])
    changes = np.unique(changes[(tried != here).ravel()], axis=0)
    if len(changes) > most:
        return None
    changed, values = changes[:, :1].astype(np.int64), changes[:, 1:]
    widths = np.append(widths, np.ones(len(state) - len(widths)))

    def responses(log_density: LogDensity, elements: Integers, values: Floats) -> Floats:
        """For each change, what a step in each real then adds. It is NaN where that is unknown."""
        before = probe(log_density, state, (elements, values))
        step = reals, state[reals] + widths[reals]
        with np.errstate(invalid="ignore"):
            added = probe(log_density, state, (elements, values), step) - before
            return np.where(np.isfinite(added), added, np.nan)

    unchanged = changed[:1], state[changed[:1]]
    [present] = responses(chain.log_likelihoods, *unchanged)
    # Under a wide prior, a value that has no effect may be one that would overflow if it had.
    idle = reals[present == 0]
    state[idle] = normals_along(log_prior, state, (idle, state[idle]), idle, widths[idle])[0]
    if len(idle) < len(reals):
        widths[idle] = np.minimum(widths[idle], np.median(widths[reals[present != 0]]))
    log_likelihood = _past_constraints(chain, state, (changed, values))
    after = responses(log_likelihood, changed, values)
    rounding = 1e-8 + 1e-13 * abs(probe(log_prior, state, (changed, values)))
    bent = abs(responses(log_prior, changed, values) - responses(log_prior, *unchanged)) > rounding
    linked = bent | ~np.isnan(after) & ((after == 0) != (present == 0))
    near = abs(values - state[changed]) == 1
    owners = _sole_owners(linked, changed)
    shifters = _sole_owners(near & (abs(after - present) > _FAR), changed)
    owners = np.where(linked.any(axis=0) | np.isin(shifters, owners), owners, shifters)

    found, sizes = np.unique(owners[owners >= 0], return_counts=True)
    if not len(found := found[sizes <= _MOST_PARTNERS]):
        return None
    order = np.argsort(owners, kind="stable")
    order = order[np.isin(owners[order], found)]
    return Units(found, reals[order], np.searchsorted(found, owners[order]), widths, log_likelihood)


def value_ranges(chain: Chain, state: Floats, integers: Integers) -> tuple[Floats, Integers]:
    """The lowest of the nearby values that each integer's prior allows, and how many there are."""
    lowest, counts = np.zeros(len(integers)), categories(chain)[integers]
    ordered = (counts == 0) | (counts > len(_WINDOW))
    elements = integers[ordered, None]
    possible = probe(chain.target.log_prior, state, (elements, state[elements] + _WINDOW)) > -np.inf
    first, last = possible.argmax(axis=1), len(_WINDOW) - possible[:, ::-1].argmax(axis=1)
    lowest[ordered], counts[ordered] = state[elements[:, 0]] + _WINDOW[first], last - first
    return lowest, np.maximum(counts, 2)


def categories(chain: Chain) -> Integers:
    """For each element, how many unordered values it takes. Zero if it has an order."""
    slots = chain.layout.slots
    return np.repeat([count_categories(s.variable) for s in slots], [s.size for s in slots])


def _sole_owners(linked: Flags, changed: Integers) -> Integers:
    """For each column, the one integer whose changes are linked to it, or else -1."""
    last = np.where(linked, changed, -1).max(axis=0)
    return np.where((linked & (changed != last)).any(axis=0), -1, last)


def _past_constraints(chain: Chain, state: Floats, changes: Change) -> LogDensity:
    """The log likelihood, but for any compiled constraint that forbids an indicator to flip.

    With exactly k on, say, no state differs from another in one indicator alone.
    """
    target = chain.target
    direct = chain.cache is None and not target.calls_python and hasattr(target, "log_likelihood")
    parts = target.log_likelihood.parts if direct else []
    if len(parts) < 2 or (categories(chain)[changes[0]] != 2).any():
        return chain.log_likelihoods

    def total(stages: list[Routine], states: Floats) -> Floats:
        logps, allowed = np.full(len(states), -np.inf), target.log_prior(states) > -np.inf
        logps[allowed] = run_stages(addresses(stages), states[allowed])[:, 0]
        chain.counters[Counter.CALLS] += np.count_nonzero(allowed)
        return logps

    def is_constraint(part: Routine) -> bool:
        logps = probe(partial(total, [part]), state, changes)
        return bool(np.isin(logps, [-np.inf, total([part], state[None])[0]]).all())

    return partial(total, [part for part in parts[:-1] if not is_constraint(part)] + parts[-1:])
