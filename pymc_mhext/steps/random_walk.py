"""The random-walk sampler."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm

from pymc_mhext.chain import Chain
from pymc_mhext.evaluation.cache import EvaluationCache
from pymc_mhext.kernel.move import MoveInfo
from pymc_mhext.latent.analysis import find_integer_walks
from pymc_mhext.latent.walks import array_walks
from pymc_mhext.proposals.checks import check_moves, off_surface
from pymc_mhext.proposals.user import fingerprint
from pymc_mhext.proposals.weighted import compile_moves, settings_of
from pymc_mhext.stats import Kind
from pymc_mhext.steps.arguments import (
    choose_variables,
    read_count,
    read_covariance,
    read_flag,
    read_scale,
    read_space,
)
from pymc_mhext.steps.base import MetropolisHastings
from pymc_mhext.steps.move_list import read_moves
from pymc_mhext.steps.spec import SamplerSpec
from pymc_mhext.steps.start import jitter_start
from pymc_mhext.target import Space, Target
from pymc_mhext.target.identity import digest
from pymc_mhext.warmup.normal_walk import NormalSweep, sweep_infos, sweep_length
from pymc_mhext.warmup.support import check_support
from pymc_mhext.warmup.users_moves import tune_users_moves
from pymc_mhext.warmup.windows import Tuner

# Any narrower, and steps would round to zero so often that an integer silently stood still.
_NARROWEST_INTEGER_STEP = 0.5


class RandomWalkMH(MetropolisHastings):
    """Metropolis-Hastings with candidates that depend on the current state.

    With no ``scale``, ``cov`` or ``proposal``, it is a normal walk in PyMC's unconstrained space
    whose covariance is learned while tuning. In any normal walk, integers take integer steps, one
    element at a time.

    Parameters
    ----------
    vars : variables or their names, optional
        What to sample. By default every free variable, or the keys of a dict given as ``scale``
        or ``proposal``.
    scale : number, array or dict, optional
        The standard deviations of a normal walk. An integer's is at least 0.5, since its steps
        are rounded.
    cov : matrix, optional
        The covariance of a normal walk, over the variables flattened in the order of ``vars``.
    proposal : function, object, dict or list, optional
        A function from each variable's current value to a PyMC distribution or random expression
        for each, whose Hastings correction is derived. Or an object with ``sample(rng, current)``
        and ``logpdf(candidate, current)``. Or a dict from variable to either. Or a list of
        ``(weight, proposal)``, from which each transition picks one. A further parameter that is
        named for a variable of the model gets its current value, and the keyword-only
        ``gradient`` and ``step_size`` are supplied too.
    symmetric : bool, or one for each move of a list
        Declares that a step and its reverse are equally likely, so ``proposal`` needs no density.
    target_accept : float, or one for each move of a list, optional
        The acceptance that a proposal's ``step_size`` is tuned to. By default 0.574 with a
        gradient, and otherwise 0.44 in one dimension, falling to 0.234 in many.
    space : {"natural", "unconstrained"}
        Whether the walk is on the variables' own scale, or on PyMC's transformed one.
    adapt : bool, optional
        Whether to tune a normal walk, or a proposal's ``step_size``. By default, unless ``scale``
        or ``cov`` is given.
    steps_per_draw : int
        Transitions for each stored draw, or sweeps where a normal walk has integers.
    record : bool, default False
        Keep every transition in ``sample_stats``, for :func:`transitions` and :func:`explain`.
    jitter : bool, default True
        Disperse the model's default start while tuning. Any other start is left alone.
    check : bool, default True
        Test the proposal before trusting it.
    name : str, optional
        The prefix of this step's statistics. By default, its kind and its variables.
    executor : concurrent.futures.Executor, optional
        Evaluates candidates side by side. It needs ``pm.sample(cores=1)``.
    checkpoint : path, optional
        A file from which the same script continues a run that was killed.
    keep : dict, optional
        Tensors to store with each draw in ``sample_stats``, under these names. A simulator's
        output is taken from the likelihood call that the draw has already made.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_mhext as mh
    >>> with pm.Model():
    ...     theta = pm.Gamma("theta", alpha=11, beta=13)
    ...     step = mh.RandomWalkMH(proposal=lambda x: pm.LogNormal.dist(pm.math.log(x), 0.5))
    ...     idata = pm.sample(step=step, cores=1)
    """

    kind = "walk"

    def __init__(
        self,
        vars: Any = None,
        *,
        scale: Any = None,
        cov: Any = None,
        proposal: Any = None,
        symmetric: bool | Sequence[bool] = False,
        target_accept: float | Sequence[float | None] | None = None,
        space: Space = "natural",
        adapt: bool | None = None,
        steps_per_draw: int = 1,
        model: pm.Model | None = None,
        **options: Any,
    ) -> None:
        adapt = None if adapt is None else read_flag("adapt", adapt)
        choices = {"scale": scale, "cov": cov, "proposal": proposal}
        given = [name for name, value in choices.items() if value is not None]
        if len(given) > 1:
            raise ValueError(f"Give one of scale, cov and proposal, not {' and '.join(given)}.")
        if target_accept is not None and (proposal is None or adapt is False):
            raise ValueError(
                "target_accept is what a proposal's step_size is tuned to, "
                + ("and adapt=False turns that off." if proposal is not None else "")
                + ("but no proposal is given. A normal walk chooses its own." * (proposal is None))
            )
        model, space = pm.modelcontext(model), read_space(space)
        self._given = given[0] if given else None
        self._setting: Any
        if proposal is None:
            read_flag("symmetric", symmetric)
            variables, self._setting = choose_variables(model, vars, choices.get(self._given or ""))
            self._adapt: bool | None = not given if adapt is None else adapt
        else:
            variables, self._setting = read_moves(model, vars, proposal, symmetric, target_accept)
            self._adapt = adapt
        self._count = read_count("steps_per_draw", steps_per_draw)
        super().__init__(
            model, variables, space if given else "unconstrained", self._count, **options
        )

    def _make_spec(self, target: Target) -> SamplerSpec:
        return self._users_walk(target) if self._given == "proposal" else self._normal_walk(target)

    def _users_walk(self, target: Target) -> SamplerSpec:
        walks = compile_moves(self._setting, target, self._adapt)
        proposals = [proposal for walk in walks for proposal in walk.proposals]

        def tuner(chain: Chain, tune: int, disperse: bool, warmed: Any) -> Tuner:
            if disperse:
                jitter_start(chain)
            return tune_users_moves(chain, walks, tune, self._count)

        def check(cache: EvaluationCache | None) -> None:
            if conditionals := check_moves(walks, target, walk=True):
                check_support(conditionals, target, cache)

        return SamplerSpec(
            target,
            [MoveInfo(Kind.WALK, walk.dimension) for walk in walks],
            tuner,
            check=check,
            graphs=[graph for proposal in proposals for graph in proposal.graphs],
            settings=settings_of(walks),
            fingerprints=fingerprint(proposals, target.layout) if self._checkpoint_path else {},
        )

    def _normal_walk(self, target: Target) -> SamplerSpec:
        layout, chol = target.layout, None
        for slot in layout.slots:
            if layout.free_size(slot) < slot.size:
                raise off_surface(slot.name)
        if self._given == "cov":
            cov = read_covariance(self._setting, layout)
            scales = np.sqrt(np.diag(cov))
            chol = np.linalg.cholesky(cov[np.ix_(~layout.integers, ~layout.integers)])
        else:
            scales = read_scale(self._setting if self._given else 1.0, layout)
        scales = np.where(layout.integers, np.maximum(scales, _NARROWEST_INTEGER_STEP), scales)
        latents = None if self._record else find_integer_walks(target)

        def tuner(chain: Chain, tune: int, disperse: bool, warmed: Any) -> Tuner:
            if disperse:
                jitter_start(chain)
            arrays = array_walks(latents, scales, not self._given) if latents else []
            swept = latents.handled if latents else []
            sweep = NormalSweep(chain, scales, chol, not self._given, swept, arrays)
            steps = self._count * sweep.length
            if not self._adapt:
                return sweep.fixed(tune, steps)
            cheap = layout.covers_model and not target.calls_python
            return sweep.tuned(tune, steps, cheap=disperse and cheap)

        return SamplerSpec(
            target,
            sweep_infos(layout, None if self._adapt else scales),
            tuner,
            sweep=sweep_length(layout),
            settings={"adapt": str(bool(self._adapt))},
            fingerprints={"scale or cov": digest([scales, scales if chol is None else chol])},
        )
