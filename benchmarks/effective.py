"""AdaptiveMH's effective draws per second, against NUTS and against a compiled random walk."""

import time
from collections.abc import Iterator
from functools import partial

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr

import pymc_mhext as mh
from benchmarks.models import POSTERIORS, hierarchical, logistic, logistic_data
from benchmarks.timing import Row, Timed, least_ess, nutpie, timed


def require_agreement(ours: Timed, peer: Timed) -> None:
    """Speed counts for nothing if the answer is wrong."""
    means, errors = (
        [summary(run.posterior) for run in (ours, peer)]
        for summary in (lambda draws: draws.mean(("chain", "draw")), az.mcse)
    )
    gaps = abs(means[0] - means[1]) / np.hypot(*errors)
    if (worst := max(float(gap.max()) for gap in gaps.data_vars.values())) > 5:
        raise AssertionError(f"A mean differs from the peer's by {worst:.1f} standard errors.")


def against_nutpie(label: str, build: object, draws: int) -> Row:
    ours, peer = timed(build, mh.AdaptiveMH, draws), nutpie(build, draws)
    require_agreement(ours, peer)
    return f"ESS/s: {label}, {draws:,} draws", ours.effective_rate / peer.effective_rate, "nutpie"


def blackjax_rate(rows: int, size: int, draws: np.ndarray, steps: int) -> float:
    """A walk with the true covariance and the best width, from a true draw, once compiled."""
    import blackjax
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    design, y = logistic_data(rows, size)
    signed = jnp.asarray(design * (1 - 2 * y)[:, None])
    root = np.linalg.cholesky(np.atleast_2d(np.cov(draws.T))) * 2.38 / np.sqrt(size)
    walk = blackjax.additive_step_random_walk.normal_random_walk(
        lambda beta: -jnp.logaddexp(0, signed @ beta).sum() - beta @ beta / 12.5, jnp.asarray(root)
    )

    def step(state: object, key: object) -> tuple[object, object]:
        state = walk.step(key, state)[0]
        return state, state.position

    @jax.jit
    def chain(key: object) -> object:
        return jax.lax.scan(step, walk.init(jnp.asarray(draws[0])), jax.random.split(key, steps))[1]

    chain(jax.random.key(0)).block_until_ready()
    began = time.perf_counter()
    chains = np.array([chain(jax.random.key(seed)) for seed in (1, 2)])
    seconds = time.perf_counter() - began
    return least_ess(xr.Dataset({"beta": (("chain", "draw", "i"), chains)})) / seconds


def rows() -> Iterator[Row]:
    for draws in 5000, 50_000:
        ratios = []
        for label, build in POSTERIORS.items():
            yield (row := against_nutpie(label, build, draws))
            ratios.append(row[1])
        yield f"**ESS/s: geometric mean, {draws:,} draws**", np.exp(np.log(ratios).mean()), "nutpie"

    for size in 50, 200:
        for form in "centred", "non-centred":
            label = f"hierarchical, {form}, {size} parameters"
            build = partial(hierarchical, size, form == "centred")
            yield against_nutpie(label, build, 5000)
            if size == 200:
                ours, peer = (timed(build, step, 2000) for step in (mh.AdaptiveMH, pm.Metropolis))
                ratio = ours.effective_rate / peer.effective_rate
                yield f"ESS/s: {label}, 2,000 draws", ratio, "`pm.Metropolis`"

    for count, size in (20, 2), (1000, 10):
        ours = timed(partial(logistic, count, size), mh.AdaptiveMH, 50_000)
        peer_rate = blackjax_rate(count, size, ours.posterior["beta"].values[0], 200_000)
        label = f"ESS/s: logistic, {size} parameters, {count:,} rows, 50,000 draws"
        yield label, ours.effective_rate / peer_rate, "BlackJAX's walk"
