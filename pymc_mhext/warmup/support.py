"""Finding posterior mass that an independence proposal can never reach."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pymc_mhext.approximation.mixture import blend
from pymc_mhext.arrays import Flags, Floats
from pymc_mhext.chain import Chain
from pymc_mhext.evaluation.cache import EvaluationCache
from pymc_mhext.moves.mixture import independence_move
from pymc_mhext.proposals.user import UserProposal
from pymc_mhext.target import Layout, Target
from pymc_mhext.warmup.adaptive import AdaptiveWarmup, adaptive_infos
from pymc_mhext.warmup.windows import History, Window, run_unrecorded

_TOLERATED = 1e-4
_PROBES = 600
_STARTS = 30
_POINTS = 20_000
_SCALES = np.geomspace(0.1, 30, 6)


def check_support(
    proposals: list[UserProposal], target: Target, cache: EvaluationCache | None
) -> None:
    """Raise ``ValueError`` if the posterior has real mass where a proposal has no density."""
    rng = np.random.default_rng(0)
    layout = target.layout
    [start] = layout.states_from_values(layout.default_values[None])
    draws = np.tile(start, (_PROBES, 1))
    for proposal in proposals:
        draws = proposal.sample(draws, rng)
    probes = _probes(target, draws, start, rng)
    if gaps := [proposal for proposal in proposals if _unreachable(proposal, probes, rng).any()]:
        _weigh_gaps(gaps, target, cache, np.vstack([start, draws]))


def _probes(target: Target, draws: Floats, start: Floats, rng: np.random.Generator) -> Floats:
    """States with positive prior density, around the proposal's draws and the default start."""
    layout = target.layout
    whole = np.zeros(len(layout.default_values), dtype=bool)
    for slot in layout.value_slots:
        whole[slot.span] = slot.integer
    # In PyMC's space every nudge respects the bounds. Differences of draws keep any fixed sum.
    values = layout.values_from_states(draws)
    values = np.where(np.isfinite(values).all(axis=1, keepdims=True), values, layout.default_values)
    scales = rng.choice(_SCALES, (len(values), 1))
    noise = scales * rng.normal(size=values.shape)
    alone = noise * (rng.integers(len(whole), size=(len(values), 1)) == np.arange(len(whole)))
    differences = np.ceil(scales) * (values - rng.permutation(values))
    # The other steps' variables move too, and may open up more of the support.
    nudges = (differences, alone, noise, abs(noise), layout.default_values - values + noise)
    nudged = np.vstack([values + nudge for nudge in nudges])
    states = np.vstack([start, layout.states_from_values(np.where(whole, np.rint(nudged), nudged))])
    prior, drawn = target.log_prior(states), target.log_prior(np.vstack([start, draws]))
    # Far beyond its own draws, a proposal's density may merely have underflowed.
    return states[prior > min(drawn[np.isfinite(drawn)], default=0.0) - 500]


def _unreachable(proposal: UserProposal, states: Floats, rng: np.random.Generator) -> Flags:
    return proposal.logpdf(states, states, rng) == -np.inf


def _weigh_gaps(
    gaps: list[UserProposal], target: Target, cache: EvaluationCache | None, starts: Floats
) -> None:
    layout, rng, whole = target.layout, np.random.default_rng(0), target
    if not layout.covers_model or any(layout.free_size(s) < s.size for s in layout.slots):
        # What counts is the mass over all the variables, and the pilot needs room to move.
        variables = [layout.model.values_to_rvs[slot.variable] for slot in layout.value_slots]
        whole, cache = Target(Layout(layout.model, variables, "unconstrained")), None
    chain = Chain(whole, adaptive_infos(whole.layout), np.random.SeedSequence(0), cache)
    if not _start(chain, layout.values_from_states(starts)):
        return  # The step's own chain will say why it cannot start.

    points, weigh = _pilot(chain)
    states = layout.states_from_values(whole.layout.values_from_states(points))
    log_total = weigh(np.ones(len(points), dtype=bool))[0]
    for proposal in gaps:
        if (missed := _unreachable(proposal, states, rng)).any():
            log_mass, heaviest = weigh(missed)
            if (mass := np.exp(min(log_mass - log_total, 0.0))) > _TOLERATED:
                raise ValueError(
                    f"{proposal.label} misses part of the posterior's support: it has zero density "
                    f"at {layout.describe(states[heaviest])}, in a region with about {mass:.2g} of "
                    "the mass. The chain could never go there. Widen the proposal."
                )


def _start(chain: Chain, values: Floats) -> bool:
    """Begin at the best of the first few rows that the prior allows."""
    states = chain.layout.states_from_values(values[np.isfinite(values).all(axis=1)])
    states = states[chain.target.log_prior(states) > -np.inf][:_STARTS]
    chain.set_position(chain.layout.default_values)
    densities = chain.evaluate(states)
    logps = np.nan_to_num(densities.sum(axis=1), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
    if found := bool((logps > -np.inf).any()):
        chain.set_state(states[logps.argmax()], densities[logps.argmax()])
    return found


def _pilot(chain: Chain) -> tuple[Floats, Callable[[Flags], tuple[float, int]]]:
    """Points, and a function that gives the log mass of some of them and the heaviest of those."""
    layout, cheap = chain.layout, not chain.target.calls_python
    warmup = AdaptiveWarmup(chain, 1000, None, 200_000 if cheap else 100 + 200 * layout.size)
    warmup.run()
    if warmup.proposal.fit is None or warmup.proposal.fit.means.shape[1] < layout.size:
        history = History(every=1)
        run_unrecorded(chain, Window(_POINTS if cheap else 1000, 1, history))
        return history.states, lambda chosen: (np.log(chosen.sum()), int(chosen.argmax()))

    # Importance sampling sees a small mass with few calls: only chosen points are evaluated.
    fit = warmup.proposal.proposal
    wide = blend((0.7, fit), (0.3, replace(fit, chols=fit.chols * (1 + 2 / np.sqrt(layout.size)))))
    move = independence_move(wide, np.arange(layout.size), layout.integers)
    move = warmup.proposal.chart.wrap(move)
    points = np.tile(chain.current, (_POINTS, 1))
    logq = move.routine.over_rows(points.copy(), points, chain.rng)[:, 0]
    possible = (chain.target.log_prior(points) > -np.inf) & (logq < np.inf)
    points, logq = points[possible], logq[possible]

    def weigh(chosen: Flags) -> tuple[float, int]:
        rows = np.flatnonzero(chosen)[: 4000 if cheap else 150]
        log_weights = chain.evaluate(points[rows]).sum(axis=1) - logq[rows]
        log_weights[~np.isfinite(log_weights)] = -np.inf
        log_mass = np.logaddexp.reduce(log_weights) + np.log(chosen.sum() / len(rows))
        return log_mass, rows[log_weights.argmax()]

    return points, weigh
