"""The arithmetic of a transition, and making draws ahead without changing them."""

import models
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from battery import make_chain
from models import GAMMA, LOG_NORMAL_WALK, Written, count, gamma, mixed, pair, sample, walk_by_hand
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import pymc_mhext as mh
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.state import COLUMNS
from pymc_mhext.moves.normal_walk import element_walks
from pymc_mhext.proposals.dispatch import independence_proposals, walk_proposals
from pymc_mhext.proposals.user import joint_move
from pymc_mhext.stats import Column, Kind, Reason


def log_normal(y, x):
    return stats.lognorm.logpdf(y, 0.5, scale=x)


def wide_normal(y, x):
    return stats.norm.logpdf(y, 1, 0.5**0.5)


DENSITIES = {
    "normal": (mh.RandomWalkMH, {"scale": 0.6}, lambda y, x: stats.norm.logpdf(y, x, 0.6)),
    "in log space": (mh.RandomWalkMH, {"scale": 0.5, "space": "unconstrained"}, log_normal),
    "derived": (
        mh.RandomWalkMH,
        {"proposal": lambda x: x * pt.exp(pm.Normal.dist(0, 0.5))},
        log_normal,
    ),
    "hand-written": (mh.RandomWalkMH, {"proposal": LOG_NORMAL_WALK}, log_normal),
    "PyMC": (mh.IndependentMH, {"proposal": pm.Normal.dist(1, 0.5**0.5)}, wide_normal),
    "SciPy": (mh.IndependentMH, {"proposal": stats.norm(1, 0.5**0.5)}, wide_normal),
}


def assert_row_identities(table):
    rows = table[np.isfinite(table.logp_candidate)]
    assert_allclose(rows.log_hastings, rows.logq_reverse - rows.logq_forward, atol=1e-12)
    gain = rows.logp_candidate - rows.logp_current
    assert_allclose(rows.log_ratio, gain + rows.log_hastings, atol=1e-12)
    assert_array_equal(table.accepted, table.u < table.accept_prob)
    moves = table[table.reason != "same_state"]
    assert_allclose(moves.accept_prob, np.exp(np.minimum(moves.log_ratio, 0)))


@pytest.mark.parametrize(("kind", "options", "logq"), DENSITIES.values(), ids=DENSITIES)
def test_logged_numbers_match_scipy(kind, options, logq):
    step = kind(model=gamma(), record=True, steps_per_draw=2, name="s", **options)
    idata = sample(step)
    table = mh.transitions(idata)
    x, y = table.current_theta.to_numpy(), table.candidate_theta.to_numpy()
    assert_allclose(table.logp_current, GAMMA.logpdf(x), atol=1e-9)
    assert_allclose(table.logp_candidate, GAMMA.logpdf(y), atol=1e-9)
    assert_allclose(table.logq_forward, logq(y, x), atol=1e-7)
    assert_allclose(table.logq_reverse[y > 0], logq(x, y)[y > 0], atol=1e-7)
    assert_array_equal(table.reason == "zero_density", y <= 0)
    assert_row_identities(table)

    after = np.where(table.accepted, y, x)
    assert_array_equal(after[:-1], x[1:])
    assert_allclose(after[1::2], idata.posterior["theta"][0])
    assert_allclose(idata.sample_stats["s_log_hastings"][0], table.log_hastings[1::2])
    assert_allclose(idata.sample_stats["s_acceptance"][0], table.groupby("draw").accepted.mean())


def test_sweep_records_each_integer_and_leaves_repeats_out_of_the_acceptance():
    idata = sample(mh.RandomWalkMH(scale=1, record=True, name="s", model=mixed()))
    table = mh.transitions(idata)
    assert list(table.move[table.draw == 0]) == ["walk"] + 2 * ["element"] + 3 * ["transfer"]
    changed = table.filter(like="candidate_").to_numpy() != table.filter(like="current_").to_numpy()
    assert_array_equal(table.reason == "same_state", ~changed.any(axis=1))
    assert (changed[table.move == "element"].sum(axis=1) <= 1).all()
    assert (table.filter(like="candidate_cells").sum(axis=1) == 12).all()
    assert_row_identities(table)
    acceptance = table[table.reason != "same_state"].groupby("draw").accepted.mean()
    assert_allclose(idata.sample_stats["s_acceptance"][0], acceptance)


DRIFT = {-2: 0.1, -1: 0.2, 1: 0.4, 2: 0.2, 3: 0.1}  # A step of three cannot be reversed.


def drifting_walk(target):
    written = Written(
        lambda rng, k: k + rng.choice(list(DRIFT), p=list(DRIFT.values())),
        lambda y, k: np.log(DRIFT[y - k]) if y - k in DRIFT else -np.inf,
    )
    move = joint_move(walk_proposals(written, target, False), Kind.WALK)
    return move, lambda y, k: DRIFT.get(y - k, 0)


def rounded_walk(target):
    layout = target.layout
    [move] = element_walks(np.array([0]), np.array([2.0]), layout.integers, layout.angles)
    return move, lambda y, k: np.diff(stats.norm.cdf([y - 0.5, y + 0.5], k, 2))[0]


def geometric_draw(target):
    layout = target.layout
    move = joint_move(independence_proposals(stats.nbinom(1, 0.3), layout), Kind.INDEPENDENCE)
    return move, lambda y, k: 0.3 * 0.7**y


@pytest.mark.parametrize("make", [drifting_walk, rounded_walk, geometric_draw])
def test_detailed_balance_on_small_counts(make):
    target = models.target(count)
    move, q = make(target)
    [log] = make_chain(target, [move]).run(1, 4000, True).log
    log = log[log[:, Column.REASON] != Reason.SAME_STATE]
    flow = np.zeros((5, 5))
    for k, y, alpha in np.unique(log[:, [COLUMNS, COLUMNS + 1, Column.ACCEPT_PROB]], axis=0):
        if min(k, y) >= 0 and max(k, y) < 5:
            flow[int(k), int(y)] = stats.poisson.pmf(k, 2) * q(y, k) * alpha
    assert np.count_nonzero(flow) >= 14
    assert_allclose(flow, flow.T, rtol=1e-9)


AHEAD = {
    "tuned": lambda **options: mh.RandomWalkMH(model=pair(), steps_per_draw=3, **options),
    "swept": lambda **options: mh.RandomWalkMH(model=mixed(), **options),
    "SciPy": lambda **options: mh.IndependentMH(proposal=stats.t(4), model=pair(), **options),
    "hand-written": lambda **options: mh.RandomWalkMH(
        proposal=LOG_NORMAL_WALK, model=gamma(), check=False, **options
    ),
}


@pytest.mark.parametrize("make", AHEAD.values(), ids=AHEAD)
def test_neither_block_size_nor_recording_changes_the_draws(make, monkeypatch):
    step = make()
    expected, _ = walk_by_hand(step, 300, tune=150)
    np.testing.assert_equal(walk_by_hand(make(record=True), 300, tune=150)[0], expected)
    for size in (1, 7):
        monkeypatch.setattr(Chain, "block_size", lambda *_, size=size: size)
        np.testing.assert_equal(walk_by_hand(step, 300, tune=150)[0], expected)


@pytest.mark.parametrize("first_nudge", [20, 130])
@pytest.mark.parametrize("name", ["tuned", "SciPy"])
def test_step_rewinds_when_another_moves_the_point(name, first_nudge, monkeypatch):
    step = AHEAD[name](jitter=False, name="s")

    def run(block):
        monkeypatch.setattr(Chain, "block_size", lambda *_: block)
        step.setup_chain(np.random.default_rng(1), 100, 100)
        point, history = pair().initial_point(), []
        for draw in range(200):
            if draw >= first_nudge and draw % 10 == 0:
                point["a"][...] += 0.25  # In place, as PyMC's workers do.
            point, [statistics] = step.step(point)
            history.append((float(point["a"]), float(point["b"]), statistics["s_acceptance"]))
        return history

    assert run(block=64) == run(block=1)


def test_cached_density_follows_the_other_steps():
    with pair():
        first = mh.RandomWalkMH("b", scale=0.7, record=True)
        second = mh.IndependentMH("a", proposal=stats.t(4), record=True)
    idata = sample([first, second])
    table = mh.transitions(idata)
    assert list(table.step[:4]) == 2 * [first.name, second.name]
    a, b = (idata.posterior[name][0].to_numpy() for name in "ab")
    joint = stats.multivariate_normal(cov=[[1, 0.9], [0.9, 1]])
    assert_allclose(table.logp_current[2::2], joint.logpdf(np.c_[a, b][:-1]), atol=1e-6)
    assert_allclose(table.logp_current[3::2], joint.logpdf(np.c_[a[:-1], b[1:]]), atol=1e-6)


def test_steps_per_draw_thins_the_same_chain():
    every, third = (mh.RandomWalkMH(scale=1, steps_per_draw=n, model=pair()) for n in (1, 3))
    assert_array_equal(walk_by_hand(every, 300)[0]["a"][2::3], walk_by_hand(third, 100)[0]["a"])
