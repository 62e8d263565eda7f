"""Reading the draws of an earlier run, as a start or as a proposal."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_mhext.approximation.covariance import effective_size
from pymc_mhext.approximation.fit_draws import fit_draws
from pymc_mhext.approximation.mixture import Mixture
from pymc_mhext.approximation.sample import Sample
from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.target import Layout
from pymc_mhext.target.identity import digest

_MOST_DRAWS = 4000
_FEWEST_DRAWS = 10


def is_run(given: Any) -> bool:
    """Whether an argument is the result of a sampler."""
    return isinstance(given, xr.DataTree | xr.Dataset)


class EarlierRun:
    """Some of a run's draws of the model's variables. ``argument`` names it in messages."""

    def __init__(
        self, run: Any, model: pm.Model, variables: Sequence[Variable], argument: str
    ) -> None:
        if not is_run(run):
            raise TypeError(
                f"{argument} must be the DataTree of an earlier run, not {type(run).__name__}. "
                "To begin at one point, pass pm.sample(initvals=...)."
            )
        posterior = run.children.get("posterior", run) if isinstance(run, xr.DataTree) else run
        if missing := [v.name for v in variables if v.name not in posterior.data_vars]:
            raise ValueError(
                f"{argument} has no posterior draws of {', '.join(map(repr, missing))}. Pass a run "
                "that kept every variable of this step."
            )
        self._argument, self._draws = argument, {}
        for name in (v.name for v in model.free_RVs if v.name in posterior.data_vars):
            dims = [dim for dim in ("chain", "draw", "sample") if dim in posterior[name].dims]
            values = posterior[name].transpose(*dims, ...).values
            count, shape = math.prod(values.shape[: len(dims)]), values.shape[len(dims) :]
            if count < _FEWEST_DRAWS:
                raise ValueError(f"{argument} has {count} draws, and a fit needs {_FEWEST_DRAWS}.")
            values = values.reshape(count, *shape)
            self._draws[name] = values[:: max(1, len(values) // _MOST_DRAWS)].astype(float)

    def digest(self) -> str:
        """A hash of the draws."""
        return digest(self._draws.values())

    def states(self, layout: Layout) -> Floats:
        """The draws of a layout's own variables, in its unconstrained space."""
        # A transform may depend on other variables, so take all that the run has.
        variables = [v for v in layout.model.free_RVs if v.name in self._draws]
        variables.sort(key=lambda v: (*layout.variables, v).index(v))
        natural = Layout(layout.model, variables, "natural")
        count = len(self._draws[variables[0].name])
        states = np.tile(natural.states_from_values(natural.default_values[None]), (count, 1))
        for slot in natural.slots:
            if (found := self._draws[slot.name].shape[1:]) != slot.shape:
                raise ValueError(
                    f"{self._argument} holds {slot.name!r} with shape {found}, but this model's "
                    f"has shape {slot.shape}."
                )
            states[:, slot.span] = self._draws[slot.name].reshape(count, -1)
        values = natural.values_from_states(states)[:, : layout.size]
        values = np.where(layout.integers, np.rint(values), values)
        values = values[np.isfinite(values).all(axis=1)]
        if len(values) < max(_FEWEST_DRAWS, count / 2):
            raise ValueError(
                f"{self._argument} has only {len(values)} draws that are finite and within this "
                f"model's bounds. A fit needs most of them to be, and at least {_FEWEST_DRAWS}."
            )
        return values

    def fit(self, states: Floats, layout: Layout, elements: Integers) -> Mixture:
        """A mixture for these elements of ``states``. It depends on the draws alone."""
        integers = layout.integers[elements]
        for slot in layout.slots:
            if (
                not slot.integer
                and (states[:, slot.span] == states[0, slot.span]).all(axis=0).any()
            ):
                raise ValueError(
                    f"The draws of {slot.name!r} in {self._argument} never change, so they say "
                    "nothing of its spread. Pass a run whose chains moved."
                )
        points = states[:, elements]
        points = points + integers * np.random.default_rng(0).uniform(-0.5, 0.5, points.shape)
        # Chains that sit in different modes look autocorrelated, yet each describes its own mode.
        size = max(effective_size(points), len(np.unique(points, axis=0)) / 20)
        return fit_draws(Sample.of_draws(points, size))
