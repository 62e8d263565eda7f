"""Fits whose likelihood is a Python function, with simulated data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from numba import njit
from scipy import stats

type Floats = np.ndarray


class Prior(NamedTuple):
    """One parameter's, as PyMC and SciPy each state it."""

    family: Any
    parameters: tuple[float, float]
    frozen: Any


class BlackBox(NamedTuple):
    priors: list[Prior]
    log_likelihood: Callable[[Floats], float]


def uniform(low: float, high: float) -> Prior:
    return Prior(pm.Uniform, (low, high), stats.uniform(low, high - low))


def normal(mean: float, sd: float) -> Prior:
    return Prior(pm.Normal, (mean, sd), stats.norm(mean, sd))


def log_normal(mean: float, sd: float) -> Prior:
    return Prior(pm.LogNormal, (mean, sd), stats.lognorm(sd, scale=np.exp(mean)))


def curve_fit(
    curve: Callable[[Floats], Floats], truth: list[float], priors: list[Prior]
) -> BlackBox:
    """A curve with normal noise, whose standard deviation is the last parameter."""
    exact = curve(np.array(truth))
    data = np.random.default_rng(0).normal(exact, truth[-1])
    return BlackBox(
        priors, lambda x: -(((curve(x) - data) / x[-1]) ** 2).sum() / 2 - data.size * np.log(x[-1])
    )


def runge_kutta(slope: Any, step: float, steps_between: int, outputs: int) -> Any:
    """A compiled solver, which keeps the benchmark short. Only its calls are counted."""

    @njit
    def solve(state: Floats, x: Floats) -> Floats:
        path = np.empty((outputs, len(state)))
        for row in range(outputs):
            for _ in range(steps_between):
                first = slope(state, x)
                second = slope(state + step / 2 * first, x)
                third = slope(state + step / 2 * second, x)
                fourth = slope(state + step * third, x)
                state = state + step / 6 * (first + 2 * second + 2 * third + fourth)
            path[row] = state
        return path

    return solve


def epidemic() -> BlackBox:
    """The susceptible and the infected, of whom only the latter are seen."""
    slope = njit(lambda y, x: np.array([-x[0] * y[0] * y[1], (x[0] * y[0] - x[1]) * y[1]]))
    solve = runge_kutta(slope, 0.25, 4, 25)
    return curve_fit(
        lambda x: np.log(solve(np.array([1 - x[2], x[2]]), x)[:, 1]),
        [0.9, 0.3, 0.005, 0.15],
        [uniform(0, 3), uniform(0, 1), uniform(0, 0.1), uniform(0.01, 1)],
    )


def saturation() -> BlackBox:
    """A Michaelis-Menten curve seen far below saturation: a ridge that runs into the bounds."""
    doses = np.linspace(0.1, 2, 20)
    return curve_fit(
        lambda x: x[0] * doses / (x[1] + doses) + x[2],
        [10, 12, 0.2, 0.05],
        [uniform(0, 30), uniform(0, 30), uniform(-1, 1), uniform(0, 1)],
    )


def two_decays() -> BlackBox:
    """A sum of two exponentials, which can trade places."""
    hours = np.geomspace(0.1, 24, 14)
    return curve_fit(
        lambda x: np.log(x[0] * np.exp(-x[1] * hours) + x[2] * np.exp(-x[3] * hours)),
        [5, 1, 2, 0.1, 0.1],
        [*[log_normal(1, 1), log_normal(-1, 1.5)] * 2, log_normal(-2, 1)],
    )


def neuron() -> BlackBox:
    """The FitzHugh-Nagumo oscillator, with its initial state unknown. It has poor local modes."""

    @njit
    def slope(y: Floats, x: Floats) -> Floats:
        return np.array([x[2] * (y[0] - y[0] ** 3 / 3 + y[1]), (x[0] - y[0] - x[1] * y[1]) / x[2]])

    solve = runge_kutta(slope, 0.1, 5, 40)
    return curve_fit(
        lambda x: solve(x[3:5], x),
        [0.2, 0.2, 3, -1, 1, 0.3],
        [*[uniform(0, 1)] * 2, log_normal(1, 0.5), *[normal(0, 1)] * 2, log_normal(-1, 1)],
    )


def counts(size: int = 12) -> BlackBox:
    """A Poisson regression on predictors that share a factor."""
    rng = np.random.default_rng(0)
    predictors = (rng.normal(size=(10 * size, size)) + rng.normal(size=(10 * size, 1))) / 2
    seen = rng.poisson(np.exp(predictors @ rng.normal(0, size**-0.5, size)))

    def log_likelihood(x: Floats) -> float:
        return seen @ (predictors @ x) - np.exp(predictors @ x).sum()

    return BlackBox([normal(0, 1)] * size, log_likelihood)


BLACK_BOXES: dict[str, Callable[[], BlackBox]] = {
    "epidemic ODE, 4 parameters": epidemic,
    "ridge against a bound, 4 parameters": saturation,
    "two modes, 5 parameters": two_decays,
    "oscillating ODE, 6 parameters": neuron,
    "Poisson regression, 12 parameters": counts,
}
