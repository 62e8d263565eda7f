"""The sampler that needs no settings."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pymc as pm
import xarray as xr

from pymc_mhext.chain import Chain
from pymc_mhext.latent.alternate import AlternatingWarmup
from pymc_mhext.latent.analysis import find_latents
from pymc_mhext.latent.collapse import learn_collapsed
from pymc_mhext.latent.reduced import marginal_target, parameter_infos
from pymc_mhext.steps.arguments import choose_variables, read_count
from pymc_mhext.steps.base import MetropolisHastings
from pymc_mhext.steps.earlier_run import EarlierRun
from pymc_mhext.steps.spec import SamplerSpec
from pymc_mhext.steps.start import is_default_start, jitter_start, move_to_first
from pymc_mhext.target import Slot, Target
from pymc_mhext.target.variables import list_names
from pymc_mhext.warmup.adaptive import AdaptiveWarmup, adaptive_infos
from pymc_mhext.warmup.fitted_proposal import fitted_elements
from pymc_mhext.warmup.learned import Learned
from pymc_mhext.warmup.windows import Tuner

_START_CALLS = 2  # Each chain's own, which show whether the likelihood is noisy.
_TYPICAL_CALLS = 500  # For each element: a first guess at a warm-up, for the time to go.
_START_TRIES = 100
_MOST_FITTED = 1000  # Tuning then takes millions of calls, and each move a million operations.


class AdaptiveMH(MetropolisHastings):
    """Metropolis-Hastings that learns its proposals while tuning, with no gradient.

    One warm-up searches for the modes, fits a heavy-tailed mixture, and divides the effort between
    independence moves from that fit, random walks and discrete moves. All of that is frozen when
    tuning ends, so the draws come from an exact chain.

    Parameters
    ----------
    vars : variables or their names, optional
        What to sample. By default every free variable.
    start : DataTree, optional
        The result of an earlier run. Tuning begins from a fit to its draws, and skips the search.
    max_tuning_calls : int, optional
        The most likelihood calls that each chain may make before its first kept draw.
    steps_per_draw : int or "auto"
        Transitions for each stored draw, each of at most one likelihood call. "auto" picks enough
        for nearly independent draws, up to a cap. With ``record=True`` the default is 1.
    **options
        ``record``, ``jitter``, ``check``, ``name``, ``executor``, ``checkpoint`` and ``keep``, as
        for :class:`RandomWalkMH`, and PyMC's own keywords such as ``model``.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_mhext as mh
    >>> with pm.Model():
    ...     theta = pm.Gamma("theta", alpha=11, beta=13)
    ...     idata = pm.sample(step=mh.AdaptiveMH(), cores=1)
    """

    kind = "adaptive"

    def __init__(
        self,
        vars: Any = None,
        *,
        start: xr.DataTree | None = None,
        max_tuning_calls: int | None = None,
        steps_per_draw: int | Literal["auto"] | None = None,
        model: pm.Model | None = None,
        **options: Any,
    ) -> None:
        if options.get("record"):
            if steps_per_draw == "auto":
                raise ValueError(
                    'record=True keeps a fixed number of transitions for each draw, so "auto" '
                    "cannot be used. Give steps_per_draw a number."
                )
            steps_per_draw = 1 if steps_per_draw is None else steps_per_draw
        model = pm.modelcontext(model)
        variables, _ = choose_variables(model, vars, None)
        self._start = None if start is None else EarlierRun(start, model, variables, "start")
        self._calls = np.inf
        if max_tuning_calls is not None:
            self._calls = read_count("max_tuning_calls", max_tuning_calls)
            if self._calls < 2:
                raise ValueError(
                    "max_tuning_calls must be at least 2, which the start alone takes."
                )
        steps = None if steps_per_draw == "auto" else steps_per_draw
        super().__init__(model, variables, "unconstrained", steps, **options)

    def _make_spec(self, target: Target) -> SamplerSpec:
        layout, start, steps, calls = target.layout, self._start, self._steps, self._calls
        latents, notes = find_latents(target)
        _require_fittable(latents.parameters if latents else layout.slots)
        marginal = marginal_target(latents) if latents and latents.collapses else None
        # What one warm-up can learn for all chains, unless latent variables stay in each.
        learnable = marginal or (None if latents else target)
        fitted = fitted_elements(learnable.layout) if learnable else np.arange(0)
        draws, earlier = None, None
        if start is not None:
            draws = start.states(layout)
            if learnable and len(fitted):
                own = draws[:, marginal.places] if marginal else draws
                earlier = start.fit(own, learnable.layout, fitted)

        def begin(chain: Chain, disperse: bool) -> None:
            spare = int(np.clip(calls - chain.calls, 0, _START_TRIES))
            if draws is not None and is_default_start(chain):
                move_to_first(chain, chain.rng.permutation(draws)[:spare])
            elif disperse and spare == _START_TRIES:
                jitter_start(chain)

        def warm_up(chain: Chain, tune: int) -> Learned | None:
            chain.progress.update(expected_calls=min(calls, _TYPICAL_CALLS * len(fitted)))
            begin(chain, bool(self._jitter and tune and is_default_start(chain)))
            budget = calls - _START_CALLS
            if latents and marginal:
                return learn_collapsed(latents, marginal, chain, tune, steps, budget, earlier)
            return AdaptiveWarmup(chain, tune, steps, budget).run(earlier)

        def tuner(chain: Chain, tune: int, disperse: bool, learned: Learned | None) -> Tuner:
            if learned is None or not tune:
                begin(chain, disperse)
            if learned is not None:
                if draws is not None and chain.rng.random() < 0.5:
                    # Should the moves have lost one of its modes, R-hat can then show it.
                    learned = replace(learned, starts=draws)
                result = yield from learned.tuner(chain, tune, calls)
            elif latents is None:
                result = yield from AdaptiveWarmup(chain, tune, steps, calls).learn(earlier)
            else:
                result = yield from AlternatingWarmup(latents, chain, steps, calls).tuner(tune)
            return result._replace(notes=f"{result.notes} {notes}".strip())

        shared = learnable is not None and layout.covers_model and calls > 2 * _START_CALLS
        return SamplerSpec(
            target,
            parameter_infos(latents) + latents.infos() if latents else adaptive_infos(layout),
            tuner,
            warm_up=warm_up if shared else None,
            learns=True,
            draws_all=learnable is not None and len(fitted) == learnable.layout.size,
            settings={"max_tuning_calls": str(calls)},
            fingerprints={"start": "" if start is None else start.digest()},
        )


def _require_fittable(slots: list[Slot]) -> None:
    reals = sorted((slot for slot in slots if not slot.integer), key=lambda slot: -slot.size)
    if (size := sum(slot.size for slot in reals)) > _MOST_FITTED:
        raise ValueError(
            f"AdaptiveMH would have to fit a full covariance to {size:,} continuous elements, and "
            f"it can fit {_MOST_FITTED:,}. Those of {list_names(reals[:1])} are the most, and they "
            "cannot be updated apart: they share terms of the density, or it calls Python. Leave "
            "them to NUTS, by giving AdaptiveMH only the other variables."
        )
