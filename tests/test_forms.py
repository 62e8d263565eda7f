"""Weighted lists, other variables by name, the gradient and the step size."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import models
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from battery import STANDARD_ERRORS, assert_invariant, drive_step, exact_points, measure
from models import Written, black_box, count, gamma, normal, pair, sample, walk_by_hand
from models import log_normal_pdf as logpdf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import pymc_mhext as mh


@cache
def triple():
    with pm.Model() as model:
        pm.Normal("v", np.arange(3.0), 1)
    return model


@cache
def order():
    with pm.Model() as model:
        pm.DiscreteUniform("k", 0, 7, shape=8, initval=np.arange(8))
    return model


@cache
def counts():
    with pm.Model() as model:
        pm.Poisson("k", 5, shape=15)
    return model


@cache
def starts(model):
    rng = np.random.default_rng(1)
    if model is triple:
        return exact_points(model(), {"v": rng.normal(np.arange(3), 1, (2000, 3))})
    return exact_points(model(), models.exact_draws(model, rng, 2000))


def walk(model, proposal, vars=None, **options):
    return mh.RandomWalkMH(vars, proposal=proposal, model=model(), **options)


def langevin(x, *, gradient, step_size):
    return pm.Normal.dist(x + step_size**2 / 2 * gradient, step_size)


def langevin_pair(a, b, *, gradient, step_size):
    return [
        langevin(x, gradient=g, step_size=step_size) for x, g in zip((a, b), gradient, strict=True)
    ]


def small_step(x, *, step_size):
    return pm.Normal.dist(x, step_size)


def draw_a(a, b):
    return pm.Normal.dist(0.9 * b, np.sqrt(0.19))


def draw_b(b, a):
    return pm.Normal.dist(0.9 * a, np.sqrt(0.19))


def shrink_any_element(v):
    i = pm.DiscreteUniform.dist(0, 2)
    return v[i].set(pm.Normal.dist(v[i] / 2, 1))


class Langevin:
    def __init__(self, drift=0.5, power=1):
        self.drift, self.power = drift, power

    def sample(self, rng, current, *, gradient, step_size):
        return rng.normal(current + step_size**2 / 2 * gradient, step_size)

    def logpdf(self, candidate, current, *, gradient, step_size):
        mean = current + self.drift * step_size**2 * gradient
        return logpdf(candidate, mean, step_size**self.power)


def one_element(claimed_sd, size=3):
    """Shrinks a random element. Like most such code, its logpdf expects no other kind of step."""

    def draw(rng, v):
        i = rng.integers(size)
        v[i] = rng.normal(v[i] / 2, 1)
        return v

    def density(y, v):
        i = np.argmax(y != v)
        return logpdf(y[i], v[i] / 2, claimed_sd)

    return Written(draw, density)


def swap(rng, x):
    i, j = divmod(int(rng.random() * len(x) ** 2), len(x))
    x[i], x[j] = x[j], x[i]
    return x


def to_front(rng, x):
    i = rng.integers(len(x))
    return np.r_[x[i], np.delete(x, i)]


NORMAL_STEP = Written(lambda rng, x: rng.normal(x), lambda y, x: logpdf(y, x, 1))
CONSTANT_SWAP = Written(swap, lambda y, x: 0.0)
MIXTURE = [(3, langevin), (1, stats.t(4, 1, 0.5))]
STEPS = {
    "MALA": partial(walk, gamma, langevin),
    "MALA, unconstrained": partial(walk, gamma, langevin, space="unconstrained"),
    "MALA on two variables": partial(walk, pair, langevin_pair),
    "MALA as an object": partial(walk, pair, Langevin()),
    "MALA and a fixed distribution": partial(walk, gamma, MIXTURE),
    "random-scan Gibbs": partial(walk, pair, [{"a": draw_a}, {"b": draw_b}]),
    "Gibbs that returns the rest": partial(
        walk, pair, [lambda a, b: (draw_a(a, b), b), lambda a, b: (a, draw_b(b, a))]
    ),
    "both conditionals at once": partial(walk, pair, {"a": draw_a, "b": draw_b}),
    "a random element": partial(walk, triple, shrink_any_element),
    "fixed elements and a reversal": partial(
        walk, triple, [lambda v: v[:2].set(pm.Normal.dist(v[:2] / 2, 1)), lambda v: v[::-1]]
    ),
    "objects: an element and a swap": partial(walk, triple, [one_element(1), CONSTANT_SWAP]),
}


@pytest.mark.parametrize("name", STEPS)
def test_each_form_passes_its_checks_and_the_battery(name):
    step = STEPS[name]()
    assert_invariant(drive_step(step, tune=300, draws=5), starts(STEPS[name].args[0]))


@pytest.mark.parametrize("name", ["MALA on two variables", "random-scan Gibbs", "a random element"])
def test_the_battery_fails_without_the_hastings_term(name):
    step = STEPS[name](symmetric=True, check=False)
    drive = drive_step(step, tune=300, draws=5)
    assert measure(drive, starts(STEPS[name].args[0])).drift > STANDARD_ERRORS


def test_each_move_of_a_list_has_its_own_weight_row_and_hastings_term():
    run = sample(walk(gamma, MIXTURE, record=True, name="walk_theta"), 2000)
    table, rates = mh.transitions(run), mh.report(run).acceptance.loc["walk_theta"]
    assert list(rates.index) == ["walk 1", "walk 2"]
    assert rates["proposed"]["walk 2"] == pytest.approx(500, abs=5 * np.sqrt(375))
    assert_allclose(table.groupby("move")["accepted"].mean(), rates["acceptance"])
    jumps = table[(table["move"] == "walk 2") & (table["candidate_theta"] > 0)]
    assert_allclose(jumps["logq_forward"], MIXTURE[1][1].logpdf(jumps["candidate_theta"]))
    assert_allclose(jumps["logq_reverse"], MIXTURE[1][1].logpdf(jumps["current_theta"]))
    assert "walk 2" in mh.explain(run, draw=jumps["draw"].iloc[0])


def spy(seen):
    def draw(rng, current, *, gradient, step_size):
        seen.append((current, gradient, step_size))
        return rng.normal(current, step_size)

    return Written(draw)


@pytest.mark.parametrize(
    ("space", "exact"),
    [("natural", lambda x: 10 / x - 13), ("unconstrained", lambda x: 11 - 13 * np.exp(x))],
)
def test_the_gradient_is_that_of_the_density_in_the_steps_space(space, exact):
    step = walk(gamma, spy(seen := []), symmetric=True, check=False, space=space)
    walk_by_hand(step, 50)
    x, gradient, _ = np.transpose(seen)
    assert_allclose(gradient, exact(x), atol=1e-9)


@pytest.mark.parametrize(("given", "expected"), [(None, 0.574), (0.25, 0.25)])
def test_step_size_is_tuned_to_the_target_and_then_frozen(given, expected):
    step = walk(gamma, spy(seen := []), symmetric=True, check=False, target_accept=given)
    _, statistics = walk_by_hand(step, 3000, tune=3000)
    assert len({size for *_, size in seen[-3000:]}) == 1
    rate = np.mean([row[f"{step.name}_acceptance"] for row in statistics])
    assert rate == pytest.approx(expected, abs=0.06)


def test_a_default_step_size_is_the_start_and_adapt_false_keeps_it():
    sizes = []
    proposal = Written(lambda rng, x, *, step_size=0.3: sizes.append(step_size) or rng.normal(x))
    walk_by_hand(walk(normal, proposal, symmetric=True, check=False, adapt=False), 9, tune=50)
    assert set(sizes) == {0.3}


def test_tuning_keeps_to_the_step_sizes_that_a_proposal_can_use():
    # It is exact for this target, so it accepts everything, and would be tuned past one.
    crank_nicolson = Written(
        lambda rng, x, *, step_size: rng.normal((1 - step_size**2) ** 0.5 * x, step_size),
        lambda y, x, *, step_size: logpdf(y, np.sqrt(1 - step_size**2) * x, step_size),
    )
    models.assert_moments(walk_by_hand(walk(normal, crank_nicolson), 999, tune=99)[0]["x"], 0, 1)
    # No whole step is accepted 95% of the time, so it would be tuned to nothing.
    whole = Written(lambda rng, k, *, step_size: k + rng.choice([-1, 1]) * int(step_size))
    step = walk(count, whole, symmetric=True, target_accept=0.95)
    models.assert_mean(walk_by_hand(step, 2000, tune=500)[0]["k"], 2)


class Slope(pt.Op):
    """The gradient of ``HalfLine``, which notes where it is asked for."""

    itypes, otypes = (pt.dscalar,), (pt.dscalar,)

    def __init__(self, seen):
        self.seen = seen

    def perform(self, node, inputs, outputs):
        self.seen.append(float(inputs[0]))
        outputs[0][0] = np.array(-1.0)


class HalfLine(Slope):
    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.array(-inputs[0] if inputs[0] > -0.5 else -np.inf)

    def pullback(self, inputs, outputs, cotangents):
        return [cotangents[0] * Slope(self.seen)(*inputs)]


def test_the_gradient_is_computed_once_for_a_state_and_never_at_zero_density():
    with pm.Model():
        pm.Potential("likelihood", HalfLine(seen := [])(pm.Normal("x", 0, 1)))
        step = mh.RandomWalkMH(proposal=[langevin, small_step], record=True)
    checked = len(seen)
    table = mh.transitions(sample(step, 500))
    assert (table["reason"] == "zero_density").any()
    assert min(seen) > -0.5
    assert len(set(seen[checked:])) == len(seen[checked:]) > 100


def test_other_variables_deterministics_and_data_come_on_their_own_scale():
    with pm.Model():
        sd, counts = pm.HalfNormal("sd", initval=2.5), pm.Data("counts", [1, 2])
        x = pm.Normal("x", 0, sd)
        pm.Deterministic("total", x + sd + pm.Normal("y", x, observed=[0.5, 3.0]).sum())
        pm.Potential("tilt", x * counts.sum() / 100)

        def draw(rng, x, total, y, *, counts, sd):
            seen.append([total - x, *y, *counts, sd])
            return rng.normal(x)

        step = mh.RandomWalkMH([x], proposal=Written(draw), symmetric=True, check=False)
        for data in [1, 2], [3, 4]:
            pm.set_data({"counts": data})
            seen = []
            walk_by_hand(step, 5)
            assert_allclose(seen, [[6.0, 0.5, 3.0, *data, 2.5]] * 5)


def test_a_parameter_with_a_default_keeps_it():
    proposal = Written(lambda rng, a, b=7: seen.append(b) or rng.normal(a))
    seen = []
    walk_by_hand(walk(pair, proposal, "a", symmetric=True, check=False), 3)
    assert seen == [7, 7, 7]


def test_workers_an_executor_and_a_checkpoint_leave_the_draws_alone(tmp_path):
    def run(cores=1, mp_ctx=None, **options):
        step = walk(pair, [(2, langevin_pair), (1, {"a": draw_a})], **options)
        return sample(step, 100, chains=2, cores=cores, mp_ctx=mp_ctx).posterior["a"]

    expected, path = run(), tmp_path / "run"
    with ThreadPoolExecutor(2) as pool:
        assert_array_equal(run(executor=pool), expected)
    assert_array_equal(run(cores=2, checkpoint=path), expected)
    assert_array_equal(run(checkpoint=path), expected)
    with pytest.raises(ValueError, match="different target_accept"):
        run(checkpoint=path, target_accept=0.8)


def gibbs_object(power):
    """At the default b = 0 the wrong one is right."""
    return Written(
        lambda rng, a, b: rng.normal(0, np.exp(b)), lambda y, a, b: logpdf(y, 0, np.exp(power * b))
    )


def nudge(up):
    def draw(rng, k):
        k[rng.integers(len(k))] += 1 if rng.random() < up else -1
        return k

    return Written(draw, lambda y, k: 0.0)


def along(direction):
    return Written(
        lambda rng, v: v + rng.normal() * np.array(direction), lambda y, v: -((y - v)[0] ** 2) / 2
    )


# A model, its variables, a right proposal, a wrong one, and what the error says.
RIGHT_AND_WRONG = {
    "drift": (normal, None, Langevin(), Langevin(drift=1), "not the density"),
    "variance for step size": (gamma, None, Langevin(), Langevin(power=2), "not the density"),
    "other variable": (pair, "a", gibbs_object(1), gibbs_object(2), "not the density"),
    "one element": (triple, None, one_element(1), one_element(1.25), "not the density"),
    "second move": (
        triple,
        None,
        [NORMAL_STEP, one_element(1, size=1)],
        [NORMAL_STEP, one_element(2, size=1)],
        "^Move 2 of 2: .*not the density",
    ),
    "swap": (order, None, CONSTANT_SWAP, Written(to_front, lambda y, x: 0.0), "steps back"),
    "one integer": (counts, None, nudge(0.5), nudge(0.7), "not the density"),
    "lines": (
        triple,
        None,
        [along([1, 1, 1]), along([1, -1, 2]), along([1, 2, -1])],
        [along([1, 1, 1]), along([1, -1, 2])],
        "only 2 of 3",
    ),
    "signs": (
        normal,
        None,
        [models.LOG_NORMAL_WALK, lambda x: -x],
        [models.LOG_NORMAL_WALK, models.LOG_NORMAL_WALK],
        "cannot cross zero",
    ),
    "one way": (normal, None, [NORMAL_STEP, lambda x: -x], [NORMAL_STEP, lambda x: x + 1], "back"),
    "volume": (normal, None, [NORMAL_STEP, lambda x: -x], [NORMAL_STEP, lambda x: 1 / x], "volume"),
    "support of a conditional": (
        pair,
        "a",
        draw_a,
        Written(
            lambda rng, a, b: b + rng.uniform(-1, 1),
            lambda y, a, b: 0.0 if abs(y - b) < 1 else -np.inf,
        ),
        "misses part of the posterior's support",
    ),
    "uncovered": (
        pair,
        ["a", "b"],
        [{"a": draw_a}, {"b": draw_b}],
        [{"a": draw_a}, {"a": NORMAL_STEP}],
        "leaves 'b' unchanged",
    ),
}


@pytest.mark.parametrize("case", RIGHT_AND_WRONG.values(), ids=RIGHT_AND_WRONG)
def test_checks_tell_right_from_wrong(case):
    model, names, right, wrong, message = case
    walk(model, right, names)
    with pytest.raises(ValueError, match=message):
        walk(model, wrong, names)


def test_symmetric_may_differ_from_move_to_move():
    moves = [Written(swap), one_element(1)]
    walk(triple, moves, symmetric=[True, False])
    for flag in (True, False):
        with pytest.raises((TypeError, ValueError), match="one flag for each move"):
            walk(triple, moves, symmetric=flag)


def test_parts_that_are_symmetric_only_one_at_a_time_are_refused():
    widened = Written(
        lambda rng, a, b: rng.normal(a, 1 + b**2), lambda y, a, b: logpdf(y, a, 1 + b**2)
    )
    walk(pair, widened, "a", symmetric=True)
    with pytest.raises(ValueError, match="not symmetric"):
        walk(pair, {"a": widened, "b": NORMAL_STEP}, symmetric=True)


class Historian:
    def __init__(self, after):
        self.history, self.after = [], after

    def sample(self, rng, current):
        self.history.append(current)
        return rng.normal(current, 1 + max(0, len(self.history) - self.after) / 1e4)

    def logpdf(self, candidate, current):
        return logpdf(candidate, current, 1 + max(0, len(self.history) - self.after) / 1e4)


OWN = np.random.default_rng(0)
OUTSIDE = "np.random.*must return a PyMC expression.*write an object"
MISTAKES = [
    (normal, lambda x: x + np.random.normal(), {}, OUTSIDE),  # noqa: NPY002
    (normal, lambda x: x + np.random.normal(), {"symmetric": True}, OUTSIDE),  # noqa: NPY002
    (normal, lambda x: OWN.normal(x), {}, OUTSIDE),
    (triple, lambda v: v + np.random.normal(size=len(v)), {}, OUTSIDE),  # noqa: NPY002
    (normal, lambda x: stats.norm.rvs(x), {}, OUTSIDE),
    (normal, lambda x: pm.Normal.dist(x, OWN.random()), {}, OUTSIDE),
    (count, lambda k: k + random.choice([-1, 1]), {"symmetric": True}, OUTSIDE),
    (normal, lambda x: x + 1, {}, "draws nothing at random"),
    (normal, Historian(after=0), {}, "keeps state: 'history'"),
    (normal, Historian(after=3000), {}, "keeps state: 'history'"),
    (
        pair,
        lambda a, b: (draw_a(a, b), b),
        {},
        "leaves 'b' unchanged, so it should not be in `vars`",
    ),
    (pair, draw_a, {}, "list those in `vars`"),
    (triple, lambda v: v[:2].set(pm.Normal.dist(v[:2] / 2, 1)), {}, r"leaves v\[2\] unchanged"),
    (gamma, lambda x, theat: x, {}, "'theat'.*Did you mean 'theta'"),
    (gamma, lambda x, *, grad: x, {}, "Did you mean 'gradient'"),
    (count, langevin, {}, "'k' is an integer"),
    (partial(black_box, lambda x: 0.0), langevin, {}, "model has no gradient.*'likelihood'"),
    (normal, lambda x, *, step_size: pm.Normal.dist(x, tau=step_size), {}, "the wrong way"),
    (normal, lambda x, *, step_size=0: x, {}, "one positive number"),
    (normal, NORMAL_STEP, {"target_accept": 0.5}, "no step_size to tune"),
    (normal, None, {"target_accept": 0.5}, "no proposal is given"),
    (normal, small_step, {"target_accept": 0.5, "adapt": False}, "adapt=False"),
    (normal, small_step, {"target_accept": 57}, "between 0 and 1"),
    (normal, small_step, {"target_accept": "0.5"}, "must be a number"),
    (normal, [small_step, small_step], {"target_accept": [0.5]}, "one for each"),
    (normal, [], {}, "empty list"),
    (normal, [(small_step, 0.5)], {}, r"\(weight, move\)"),
    (normal, [(1, small_step), (-1, small_step)], {}, "not negative"),
    (normal, {"x": [(1, small_step)]}, {}, "list outermost"),
    (normal, [stats.norm(), stats.t(3)], {}, "Use IndependentMH"),
    (pair, [{"a": draw_a}, {"b": draw_b}], {"vars": "a"}, "is for 'b'"),
]


@pytest.mark.parametrize(("model", "proposal", "options", "message"), MISTAKES)
def test_an_error_names_the_real_cause(model, proposal, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        walk(model, proposal, **options)


def test_independent_step_says_what_to_use_for_a_list():
    with pytest.raises(TypeError, match=r"pm\.Mixture\.dist"):
        mh.IndependentMH(proposal=[(1, stats.norm()), (1, stats.t(3))], model=normal())


def test_leaving_out_the_own_variable_is_warned_of():
    with pm.Model(), pytest.warns(UserWarning, match="named 'tau', but it receives 'mu'"):
        mu, _ = pm.Normal("mu"), pm.Normal("tau")
        mh.RandomWalkMH([mu], proposal=lambda tau: pm.Normal.dist(0.9 * tau, np.sqrt(0.19)))


def test_annotations_may_name_what_only_a_type_checker_imports():
    def move(x: Tensor, *, step_size: Tensor) -> Tensor:  # noqa: F821
        return pm.Normal.dist(x, step_size)

    with normal():
        step = mh.RandomWalkMH(proposal=move)
        here, there = (sample(step, 50, chains=2, cores=n, mp_ctx="forkserver") for n in (1, 2))
    assert here.posterior.equals(there.posterior)
