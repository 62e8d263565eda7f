"""Arrays of latent variables: the moves through the battery, and the steps on known answers."""

import logging
from dataclasses import replace
from functools import cache

import arviz as az
import latent_models as models
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from battery import STANDARD_ERRORS, assert_invariant, drive_moves, exact_points, measure
from latent_models import abundance, hidden_chain, hierarchy, shifted
from models import assert_mean, sample
from scipy import special, stats

import pymc_mhext as mh
from pymc_mhext.latent import analysis
from pymc_mhext.latent.analysis import elements_of, find_latents
from pymc_mhext.latent.reduced import carried_target, marginal_target
from pymc_mhext.latent.walks import array_walks
from pymc_mhext.moves.block import block_move
from pymc_mhext.moves.carried import Carriage
from pymc_mhext.moves.normal_walk import joint_walk
from pymc_mhext.moves.reparameterised import reparameterised
from pymc_mhext.native.routine import python_routine
from pymc_mhext.target import Layout, Target


@cache
def latents_of(build):
    return find_latents(Target(Layout(build(), build().free_RVs, "unconstrained")))[0]


@cache
def starts_of(build):
    draws = getattr(models, f"{build.__name__}_draws")(np.random.default_rng(0), 2000)
    return exact_points(build(), draws)


def walk_in(reduced):
    walk = joint_walk(np.arange(1), np.ones(1), reduced.layout.angles)
    return reparameterised(walk, reduced.coordinates)


def collapsed(latents):
    return walk_in(marginal_target(latents))


def carried(latents):
    """With arbitrary slopes."""
    effects = elements_of([slot for slot in latents.handled if not slot.integer])
    carriage = Carriage.at_rest(elements_of(latents.parameters), effects)
    carriage.shifts[:], carriage.stretches[:], carriage.centres[:] = 0.8, 0.1, 3.0
    return walk_in(carried_target(latents, carriage))


def block(field):
    return lambda latents: block_move(latents.structure, getattr(latents, field)[0])


def gibbs(latents):
    return latents.labels[0].sweep()


def walks(latents):
    return array_walks(latents, np.full(len(latents.structure.example), 2.0), True)[0]


MOVES = {
    "collapsed counts": (abundance, collapsed, ["p_interval__", "present", "animals"]),
    "collapsed chain": (hidden_chain, collapsed, ["stay_interval__", "z"]),
    "gibbs": (hidden_chain, gibbs, ["z"]),
    "integer walks": (abundance, walks, ["animals"]),
    "block": (shifted, block("effects"), ["a", "b"]),
    "block with an integer": (shifted, block("jumps"), ["k", "a", "b"]),
    "carried": (shifted, carried, ["m", "a", "b"]),
}


def without_hastings(move):
    def propose(x, y, rng):
        move.routine.over_rows(x[None], y[None], rng)
        return 0.0, 0.0

    return replace(move, routine=python_routine(propose))


@pytest.mark.parametrize(("build", "make_move", "moving"), MOVES.values(), ids=MOVES)
def test_a_move_passes_the_battery_only_with_its_hastings_term(build, make_move, moving):
    latents, starts = latents_of(build), starts_of(build)
    target, move = latents.structure.target, make_move(latents)
    least = 0.0 if build is abundance else 0.1  # A site where animals were seen is never empty.
    assert_invariant(
        drive_moves(target, [move], transitions=15), starts, moving=moving, least_moved=least
    )
    control = drive_moves(target, [without_hastings(move)], transitions=15)
    assert measure(control, starts).drift > STANDARD_ERRORS


def run(step, caplog, draws=2000, **options):
    with caplog.at_level(logging.INFO, "pymc"):
        return sample(step, draws, tune=500, **options)


def test_counts_and_indicators_are_summed_out(caplog):
    idata, exact = run(mh.AdaptiveMH(model=abundance()), caplog), models.abundance_posterior()
    assert "Collapsed 'present', 'animals'." in caplog.text
    assert_mean(idata.posterior["p"], exact.mean)
    assert_mean(idata.posterior["present"][..., 0], exact.cases[0] @ models.PRESENT)
    assert_mean(idata.posterior["animals"][..., 7], exact.cases[7] @ models.ANIMALS)
    assert az.ess(idata, var_names="p")["p"] > 1000
    evidence = mh.log_evidence(idata)
    assert abs(evidence.estimate - exact.log_evidence) < 5 * evidence.standard_error < 0.2


def test_a_chain_is_summed_out_and_its_transitions_are_explained(caplog):
    step = mh.AdaptiveMH(model=hidden_chain(), record=True, steps_per_draw=2)
    idata, exact = run(step, caplog), models.hidden_chain_posterior()
    assert_mean(idata.posterior["stay"], exact.mean)
    assert_mean(idata.posterior["z"][..., 1], exact.cases[0] @ models.PATHS[:, 1])
    table = mh.transitions(idata)
    sweeps = table[table["move"] == "gibbs"]
    assert len(sweeps) == 2000  # One in every draw, whatever the parameters do.
    np.testing.assert_allclose(sweeps["log_ratio"], 0, atol=1e-9)
    assert "gibbs move" in mh.explain(idata)


def test_beside_another_step_a_draw_is_one_exact_sweep(caplog):
    model = hidden_chain()
    steps = [mh.AdaptiveMH(["z"], model=model), mh.RandomWalkMH(["stay"], model=model)]
    idata, exact = run(steps, caplog), models.hidden_chain_posterior()
    assert "sweeps of 'z'. Each draw now makes 1 transition" in caplog.text
    assert_mean(idata.posterior["z"][..., 1], exact.cases[0] @ models.PATHS[:, 1])


def test_a_walk_takes_an_array_at_once_and_still_counts_each_element(caplog):
    exact, rates = models.abundance_posterior(), []
    for record in False, True:
        idata = run(mh.RandomWalkMH(model=abundance(), scale=1.0, record=record), caplog, 4000)
        assert_mean(idata.posterior["animals"][..., 7], exact.cases[7] @ models.ANIMALS)
        rates.append(mh.report(idata).acceptance.droplevel("step").loc["element"])
    np.testing.assert_allclose(*rates, rtol=0.15)


def test_an_integer_takes_its_continuous_variables_along(caplog):
    posterior = run(mh.AdaptiveMH(model=shifted()), caplog).posterior
    assert "Did not collapse 'k': the many elements of 'a', 'b' would remain." in caplog.text
    assert_mean(posterior["k"][..., 0], 1.0)
    assert_mean(posterior["m"] ** 2, 1.0)
    assert az.ess(posterior["k"][..., 0].values) > 300


def test_hundreds_of_effects_take_a_few_calls_for_each_effective_draw(caplog):
    idata = run(mh.AdaptiveMH(model=hierarchy()), caplog, 1000)
    tau, effects = models.hierarchy_means()
    assert_mean(idata.posterior["tau"], tau)
    assert_mean(idata.posterior["u"][..., 0], effects[0])
    transitions = int(caplog.text.partition("Each draw now makes ")[2].split()[0])
    assert az.ess(idata, var_names="tau")["tau"] / transitions > 50
    with pytest.raises(ValueError, match="random effects"):
        mh.log_evidence(idata)


def test_counts_too_large_to_sum_are_walked(caplog):
    with pm.Model() as model:
        pm.Poisson("n", pt.exp(pm.Normal("a", 7, 0.01)), shape=8)
    idata = run(mh.AdaptiveMH(model=model), caplog)
    assert "Did not collapse 'n': its values spread too widely." in caplog.text
    assert_mean(idata.posterior["n"][..., 0], np.exp(7 + 0.01**2 / 2))
    with pytest.raises(ValueError, match="independence"):
        mh.log_evidence(idata)


def test_a_wrong_structure_is_caught_and_costs_speed_only(caplog, monkeypatch):
    class Forgetful(analysis.Structure):
        def __init__(self, target, slots):
            monkeypatch.setattr(target, "summands", [s for s in target.summands if s[0] != "chain"])
            super().__init__(target, slots)

    monkeypatch.setattr(analysis, "Structure", Forgetful)
    idata = run(mh.AdaptiveMH(model=hidden_chain()), caplog)
    assert "Did not collapse 'z': the density could not be confirmed" in caplog.text
    assert_mean(idata.posterior["stay"], models.hidden_chain_posterior().mean)


def test_too_many_linked_elements_are_refused_at_once():
    with pm.Model():
        pm.Potential("norm", pt.log(1 + pm.Normal("x", shape=1001).sum() ** 2))
        with pytest.raises(ValueError, match=r"1,001 continuous elements.*'x'.*NUTS"):
            mh.AdaptiveMH()


def test_a_window_reaches_a_count_that_only_one_label_makes_likely(caplog):
    with pm.Model() as model:
        pm.Poisson("n", 60.0 * pm.Bernoulli("on", 0.4, shape=8))
    assert_mean(run(mh.AdaptiveMH(model=model), caplog, 500).posterior["n"][..., 0], 24.0)


def test_the_parameters_of_a_large_hierarchy_jump_to_a_mode_far_from_the_start():
    y, grid = np.random.default_rng(0).normal(4, 1.2, 120), np.linspace(-3, 3, 6001)
    with pm.Model():
        root = pm.Normal("root", 6, 8)
        pm.Normal("y", pm.Normal("u", root**2, 1, shape=120), 0.7, observed=y)
        idata = sample(mh.AdaptiveMH(), 1000, tune=500, chains=2)
    logp = stats.norm.logpdf(y[:, None], grid**2, np.hypot(1, 0.7)).sum(axis=0)
    share = special.softmax(logp + stats.norm.logpdf(grid, 6, 8)) @ (grid < 0)
    assert_mean(idata.posterior["root"].to_numpy() < 0, share)
    assert mh.report(idata).ok
