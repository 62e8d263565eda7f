"""Short runs of each step on a likelihood written in Python, which counts its calls."""

import multiprocessing
import os
import time

import arviz_stats  # noqa: F401 (It adds the accessor `azstats`.)
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

import pymc_mhext as mh

STEPS = {
    "independent": lambda **options: mh.IndependentMH(
        **{"proposal": stats.t(4, 0.5, 1.2), "steps_per_draw": 2} | options
    ),
    "walk": lambda **options: mh.RandomWalkMH(**{"steps_per_draw": 2} | options),
    "adaptive": lambda **options: mh.AdaptiveMH(**{"max_tuning_calls": 400} | options),
}
every_step = pytest.mark.parametrize("kind", STEPS)
FORK = multiprocessing.get_context("fork")


class Likelihood:
    """Of one observation ``datum`` of each element, with unit variance.

    The count covers threads and forked processes. ``hook`` is given it, and ``x``, on each call.
    """

    __name__ = "likelihood"

    def __init__(self, datum=1.0, hook=None, seconds=0.0):
        self.datum, self.hook, self.seconds = datum, hook, seconds
        self._count = FORK.Value("q")

    @property
    def calls(self):
        return self._count.get_obj().value  # With no lock, which a killed process may hold.

    def __call__(self, x):
        with self._count.get_lock():
            self._count.value = count = self._count.value + 1
        if self.seconds:
            time.sleep(self.seconds)
        extra = self.hook(count, x) if self.hook else None
        return np.array(-((x - self.datum) ** 2).sum() / 2 + (extra or 0.0))

    def __getstate__(self):
        return self.datum, self.hook, self.seconds

    def __setstate__(self, state):
        self.__init__(*state)


def as_op(function):
    return pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dscalar])(function)


def black_box(likelihood):
    """With a ``Likelihood``, each element of the posterior is N(datum / 2, 1 / 2)."""
    with pm.Model(model=None) as model:
        pm.Potential("likelihood", as_op(likelihood)(pm.Normal("x", 0, 1, shape=2)))
    return model


def sample(step, draws=60, **options):
    defaults = {"tune": 60, "chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}
    return pm.sample(draws, step=step, compute_convergence_checks=False, **defaults | options)


def run(kind, likelihood=None, *, step=(), executor=None, checkpoint=None, **options):
    """What a user's script would do, from the model on."""
    with black_box(likelihood or Likelihood()):
        made = STEPS[kind](executor=executor, checkpoint=checkpoint, **dict(step))
        return sample(made, **options)


def assert_same_run(first, second):
    for group in ("posterior", "sample_stats"):
        xr.testing.assert_equal(first[group].to_dataset(), second[group].to_dataset())


def assert_moments(draws, mean, sd):
    """The first two moments of each element are within five Monte Carlo standard errors."""
    z = (draws - np.asarray(mean)) / np.asarray(sd)
    for deviation in z, z**2 - 1:
        error = deviation.azstats.mcse()
        assert (abs(deviation.mean(("chain", "draw"))) < 5 * error).all(), draws.name
        assert (error < 0.2).all(), f"{draws.name} mixed too slowly to be judged"


def in_own_process_group(function):
    """Call the function in a forked child that leads a new group. Returns its exit code."""

    def lead():
        os.setsid()
        function()

    child = FORK.Process(target=lead)
    child.start()
    child.join()
    return child.exitcode
