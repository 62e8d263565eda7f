"""AdaptiveMH's effective draws per likelihood call, tuning included, on densities it cannot see."""

from collections.abc import Iterator

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pymc.blocking import DictToArrayBijection

import pymc_mhext as mh
from benchmarks.models import POSTERIORS, flat_density
from benchmarks.timing import QUIET, Row, least_ess

EMCEE_CALLS = 20_000  # For each dimension.


class Hidden:
    """A model's whole density as a Python function of one vector."""

    def __init__(self, model: pm.Model) -> None:
        flat, logp = flat_density(model)
        self._logp = pm.compile([flat], logp)
        self._start, self._calls = DictToArrayBijection.map(model.initial_point()).data, 0

    def _density(self, offset: np.ndarray) -> np.ndarray:
        self._calls += 1
        return np.nan_to_num(self._logp(self._start + offset), nan=-np.inf, neginf=-np.inf)

    def _per_call(self, chains: np.ndarray) -> float:
        calls, self._calls = self._calls, 0
        return least_ess(xr.Dataset({"x": (("chain", "draw", "i"), chains)})) / calls

    def ours(self) -> float:
        with pm.Model():
            density = pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dscalar])(self._density)
            pm.Potential("density", density(pm.Flat("x", shape=len(self._start))))
            idata = pm.sample(5000, step=mh.AdaptiveMH(), random_seed=1, **QUIET)
        return self._per_call(idata.posterior["x"].values)

    def emcee(self) -> float:
        """With its differential-evolution move, and a quarter of burn-in."""
        import emcee

        size, rng = len(self._start), np.random.RandomState(1)
        walkers = max(16, 4 * size)
        steps = EMCEE_CALLS * size // walkers
        sampler = emcee.EnsembleSampler(walkers, size, self._density, moves=emcee.moves.DEMove())
        start = emcee.State(rng.normal(0, 0.1, (walkers, size)), random_state=rng.get_state())
        sampler.run_mcmc(start, steps)
        return self._per_call(sampler.get_chain(discard=steps // 4).swapaxes(0, 1))


def rows() -> Iterator[Row]:
    ratios = []
    for label, build in POSTERIORS.items():
        hidden = Hidden(build())
        ratios.append(hidden.ours() / hidden.emcee())
        yield f"ESS/call: {label}", ratios[-1], "emcee"
    yield "**ESS/call: geometric mean**", np.exp(np.log(ratios).mean()), "emcee"
