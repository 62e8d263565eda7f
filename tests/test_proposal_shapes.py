"""A shape that ``animate`` draws is the proposal's own, whatever the proposal."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from pymc_mhext.plots.proposal import Proposal

# From the current point to a distribution, and whether it must be known far from the draws too.
PROPOSALS = {
    "normal": (lambda x: stats.norm(x, 0.3), True),
    "timid": (lambda x: stats.norm(x, 1e-4), True),
    "log-normal": (lambda x: stats.lognorm(0.5, scale=x), True),
    "autoregressive": (lambda x: stats.norm(0.4 + 0.5 * x, 0.3), True),
    "student": (lambda x: stats.t(3, x, 0.3), True),
    "uniform": (lambda x: stats.uniform(x - 0.4, 0.8), True),
    "multiplicative gamma": (lambda x: stats.gamma(8, scale=x / 8), True),
    "independent": (lambda x: stats.t(4, 1 + 0 * x, 0.5), False),
    "truncated": (lambda x: stats.truncnorm(-x / 0.6, np.inf, x, 0.6), False),
    "langevin": (lambda x: stats.norm(x + 0.02 * (10 / x - 13), 0.2), False),
    "wider far out": (lambda x: stats.norm(x, np.where(x > 1.4, 0.9, 0.3)), False),
    "changing shape": (lambda x: stats.gamma(10 * x, scale=0.1), False),
}


def record(proposal, count, logq=lambda y, x, exact: exact, states=stats.gamma(11, scale=1 / 13)):  # noqa: B008
    """Transitions from typical states. The first starts far out."""
    rng = np.random.default_rng(0)
    x = states.rvs(count, random_state=rng)
    x[0] = 3 * states.mean()
    y = proposal(x).rvs(random_state=rng)
    log = "logpdf" if x.dtype.kind == "f" else "logpmf"
    with np.errstate(all="ignore"):
        forward, reverse = getattr(proposal(x), log)(y), getattr(proposal(y), log)(x)
        columns = {"logq_forward": logq(y, x, forward), "logq_reverse": logq(x, y, reverse)}
    columns |= {"logp_candidate": getattr(states, log)(y), "move": "walk"}
    return pd.DataFrame({"current_a": x, "candidate_a": y, **columns})


def shapes(table, steady=True):
    proposal = Proposal(table, ["a"], ["a"], steady)
    for index in range(12):
        for side in ("current", "candidate"):
            shape = proposal.around(table.iloc[[index]], side == "candidate")
            yield table[f"{side}_a"][index], shape


def assert_true(shape, law):
    values, density = shape.points.T
    if shape.exact:
        np.testing.assert_allclose(density, law.pdf(values), atol=0.06 * density.max())
    else:
        masses = np.cumsum(np.diff(values) * density[1:])
        np.testing.assert_allclose(masses, law.cdf(values[1:]), atol=0.2)


@pytest.mark.parametrize("count", [200, 4000])
@pytest.mark.parametrize("name", PROPOSALS)
def test_a_shape_is_true_or_left_out(name, count):
    proposal, everywhere = PROPOSALS[name]
    found = list(shapes(record(proposal, count)))
    for origin, shape in found:
        if shape is not None:
            assert_true(shape, proposal(origin))
    if count > 1000:
        assert np.mean([shape is not None for _, shape in found]) > 0.6
        assert not everywhere or found[0][1].exact


@pytest.mark.parametrize("count", [200, 4000])
@pytest.mark.parametrize(
    ("name", "logq"),
    [
        ("normal", lambda y, x, exact: 0 * y),
        ("log-normal", lambda y, x, exact: 0 * y),
        ("normal", lambda y, x, exact: -((y - x) ** 2)),
        ("log-normal", lambda y, x, exact: -np.log(y)),
        ("student", lambda y, x, exact: exact + 7),
    ],
)
def test_a_logpdf_that_omits_what_cancels_gives_no_false_shape(name, logq, count):
    proposal = PROPOSALS[name][0]
    found = [pair for pair in shapes(record(proposal, count, logq)) if pair[1] is not None]
    for origin, shape in found:
        assert_true(shape, proposal(origin))
    assert found or count < 1000


def test_draws_alone_show_nothing_of_a_proposal_that_may_have_changed():
    table = record(PROPOSALS["normal"][0], 4000, lambda y, x, exact: 0 * y)
    assert all(shape is None for _, shape in shapes(table, steady=False))


def test_an_integers_masses():
    def proposal(k):
        return stats.poisson(k + 0.5)

    found = [p for p in shapes(record(proposal, 4000, states=stats.poisson(3))) if p[1] is not None]
    assert len(found) > 15
    for origin, (points, exact, discrete) in found:
        assert discrete
        expected = proposal(origin).pmf(points[:, 0])
        np.testing.assert_allclose(points[:, 1], expected, atol=0.01 if exact else 0.1)


def test_long_steps_of_an_integer_make_a_curve():
    def proposal(k):
        return stats.randint(k - 500, k + 501)

    table = record(proposal, 4000, lambda y, x, exact: 0 * y, stats.poisson(1e4))
    heights = [np.median(shape.points[:, 1]) for _, shape in shapes(table) if shape is not None]
    assert len(heights) > 5
    np.testing.assert_allclose(heights, 1e-3, rtol=0.25)


def test_the_outlines_of_a_correlated_walk_hold_half_and_nine_tenths():
    rng, step = np.random.default_rng(0), stats.multivariate_normal([0, 0], [[1, 0.6], [0.6, 0.5]])
    x, jump = rng.normal(size=(300, 2)), step.rvs(300, rng)
    y = np.c_[x[:, 0] + jump[:, 0], np.exp(x[:, 1] + jump[:, 1])]
    x[:, 1] = np.exp(x[:, 1])
    names = ["current_a", "current_b", "candidate_a", "candidate_b"]
    table = pd.DataFrame(np.c_[x, y], columns=names).assign(
        logq_forward=step.logpdf(jump) - np.log(y[:, 1]),
        logq_reverse=step.logpdf(jump) - np.log(x[:, 1]),
        logp_candidate=0.0,
        move="walk",
    )
    a, b = Proposal(table, "ab", "ab", True).around(table.iloc[[5]], candidate=True).points.T
    offsets = np.c_[a - y[5, 0], np.log(b / y[5, 1])][np.isfinite(a)]
    outside = step.pdf(offsets) / step.pdf([0, 0])
    np.testing.assert_allclose(outside, np.repeat([0.5, 0.1], 100), rtol=1e-6)
