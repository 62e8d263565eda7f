"""Runs that the tests of the readers and the plots share."""

from functools import cache

import models
import numpy as np
import pymc as pm
from arviz_base import from_dict

import pymc_mhext as mh
from pymc_mhext.stats import Column, Tally

QUIET = {"cores": 1, "quiet": True, "compute_convergence_checks": False}


def sample(step, draws=1000, **options):
    return pm.sample(
        draws, step=step, **{"chains": 2, "tune": 100, "random_seed": 1} | QUIET | options
    )


@cache
def gamma_run():
    with models.gamma():
        step = mh.IndependentMH(proposal=pm.Normal.dist(1, 0.7), record=True)
        return sample(step, 2000, discard_tuned_samples=False)


@cache
def two_step_run():
    """The steps' names sort against the order in which they run."""
    with pm.Model(coords={"term": ["intercept", "slope"]}):
        pm.Normal("beta", [0, 5], dims="term")
        pm.Poisson("k", 4)
        count = mh.RandomWalkMH("k", scale=2, record=True, name="z")
        vector = mh.RandomWalkMH("beta", scale=1.5, record=True, name="a", steps_per_draw=2)
        return sample([count, vector], 200)


def made_up(reasons, name="x", dtype=float, **columns):
    """One chain, with a transition from 1 to 2 in each draw."""
    log = np.zeros((1, len(reasons), 1, len(Column)))
    log[0, :, 0, Column.REASON] = reasons
    for column, value in columns.items():
        log[..., Column[column.upper()]] = value
    ones = np.ones(log.shape[:3])
    statistics = {
        "s_transitions": log,
        "s_moves": np.ones((*ones.shape, len(Tally))),
        "s_log_hastings": ones[..., 0],
        f"s_current_{name}": ones,
        f"s_candidate_{name}": 2 * ones,
    }
    return from_dict({"posterior": {name: ones[..., 0].astype(dtype)}, "sample_stats": statistics})


def draws_only(**variables):
    return from_dict({"posterior": variables})
