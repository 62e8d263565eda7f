"""The independence sampler."""

from typing import Any

import numpy as np
import pymc as pm

from pymc_mhext.approximation.defence import with_defensive_components
from pymc_mhext.chain import Chain
from pymc_mhext.evaluation.cache import EvaluationCache
from pymc_mhext.kernel.move import Move, MoveInfo
from pymc_mhext.moves.mixture import independence_move
from pymc_mhext.proposals.checks import check_moves
from pymc_mhext.proposals.dispatch import independence_proposals
from pymc_mhext.proposals.user import UserProposal, fingerprint, joint_move
from pymc_mhext.proposals.weighted import UserMove
from pymc_mhext.stats import Kind
from pymc_mhext.steps.arguments import choose_variables, read_count, read_space
from pymc_mhext.steps.base import MetropolisHastings
from pymc_mhext.steps.earlier_run import EarlierRun, is_run
from pymc_mhext.steps.spec import SamplerSpec
from pymc_mhext.steps.start import is_default_start, move_to_first
from pymc_mhext.target import Space, Target
from pymc_mhext.target.variables import keeps_sum, list_names
from pymc_mhext.warmup.support import check_support
from pymc_mhext.warmup.windows import Tuner, WarmupResult, Window

_START_ATTEMPTS = 100


class IndependentMH(MetropolisHastings):
    """Metropolis-Hastings with candidates from a fixed distribution, whatever the current state.

    It gives nearly one effective draw for each likelihood call when the proposal resembles the
    posterior and has heavier tails.

    Parameters
    ----------
    vars : variables or their names, optional
        What to sample. By default every free variable, or the keys of ``proposal`` if it is a dict.
    proposal : distribution, object, dict or DataTree
        A PyMC distribution such as ``pm.Normal.dist(0, 1)``, a frozen SciPy one, an object with
        ``sample(rng)`` and ``logpdf(x)``, or a dict from variable to any of those. A scalar
        distribution is drawn independently for each element, and a multivariate one covers the
        variables flattened in the order of ``vars``. The result of an earlier run gives a
        heavy-tailed fit to its draws.
    space : {"natural", "unconstrained"}
        Whether the proposal is on the variables' own scale, or on PyMC's transformed one.
    steps_per_draw : int
        Transitions for each stored draw.
    **options
        ``record``, ``jitter``, ``check``, ``name``, ``executor``, ``checkpoint`` and ``keep``, as
        for :class:`RandomWalkMH`, and PyMC's own keywords such as ``model``.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_mhext as mh
    >>> with pm.Model():
    ...     theta = pm.Gamma("theta", alpha=11, beta=13)
    ...     step = mh.IndependentMH(proposal=pm.Normal.dist(1, 0.7))
    ...     idata = pm.sample(step=step, cores=1)
    """

    kind = "independent"

    def __init__(
        self,
        vars: Any = None,
        *,
        proposal: Any,
        space: Space = "natural",
        steps_per_draw: int = 1,
        model: pm.Model | None = None,
        **options: Any,
    ) -> None:
        model = pm.modelcontext(model)
        variables, self._proposal = choose_variables(model, vars, proposal)
        space = read_space(space)
        if is_run(proposal):
            self._proposal, space = (
                EarlierRun(proposal, model, variables, "proposal"),
                "unconstrained",
            )
        self._count = read_count("steps_per_draw", steps_per_draw)
        super().__init__(model, variables, space, self._count, **options)

    def _make_spec(self, target: Target) -> SamplerSpec:
        if isinstance(self._proposal, EarlierRun):
            return self._fitted(target, self._proposal)
        return self._users_own(target)

    def _fitted(self, target: Target, run: EarlierRun) -> SamplerSpec:
        layout, elements = target.layout, np.arange(target.layout.size)
        if tied := [slot for slot in layout.slots if keeps_sum(slot.variable)]:
            raise ValueError(
                f"A fit cannot keep the sum of {list_names(tied)} fixed. Use AdaptiveMH(start=...)."
            )
        draws = run.states(layout)
        mixture = with_defensive_components(run.fit(draws, layout, elements))

        def tuner(chain: Chain, tune: int, disperse: bool, warmed: Any) -> Tuner:
            # The default start may lie far out, where its weight would hold the chain for long.
            if self._jitter and is_default_start(chain):
                move_to_first(chain, chain.rng.permutation(draws)[:_START_ATTEMPTS])
            return self._repeat(chain, independence_move(mixture, elements, layout.integers), tune)

        tallies = [MoveInfo(Kind.INDEPENDENCE, layout.size)]
        return SamplerSpec(target, tallies, tuner, fingerprints={"proposal": run.digest()})

    def _users_own(self, target: Target) -> SamplerSpec:
        proposals = independence_proposals(self._proposal, target.layout)

        def tuner(chain: Chain, tune: int, disperse: bool, warmed: Any) -> Tuner:
            _start_within_reach(chain, proposals, disperse)
            own = [p.for_chain(chain.rng, chain.counters) if p.for_chain else p for p in proposals]
            return self._repeat(chain, joint_move(own, Kind.INDEPENDENCE), tune)

        def check(cache: EvaluationCache | None) -> None:
            check_moves([UserMove(proposals)], target, walk=False)
            check_support(proposals, target, cache)

        return SamplerSpec(
            target,
            [MoveInfo(Kind.INDEPENDENCE, target.layout.size)],
            tuner,
            check=check,
            normalised=all(proposal.normalised for proposal in proposals),
            graphs=[graph for proposal in proposals for graph in proposal.graphs],
            fingerprints=fingerprint(proposals, target.layout) if self._checkpoint_path else {},
        )

    def _repeat(self, chain: Chain, move: Move, tune: int) -> Tuner:
        chain.set_moves([move])
        yield Window(tune, self._count)
        return WarmupResult(self._count)


def _start_within_reach(chain: Chain, proposals: list[UserProposal], disperse: bool) -> None:
    """A chain never leaves a state that the proposal cannot draw, so it must not start at one."""

    def draw(state: np.ndarray) -> np.ndarray:
        for proposal in proposals:
            [state] = proposal.sample(state[None], chain.rng)
        return state

    if disperse:
        move_to_first(chain, (draw(chain.current) for _ in range(_START_ATTEMPTS)))
    here = chain.current[None].copy()
    for proposal in proposals:
        if proposal.logpdf(here, here, chain.rng)[0] == -np.inf:
            raise ValueError(
                f"{proposal.label} has zero density at the start, "
                f"{chain.layout.describe(chain.current)}, so the chain could never leave it. Widen "
                "the proposal to cover the posterior's support, or pass other initvals."
            )
