"""Exact, fast and explainable Metropolis-Hastings step methods for PyMC."""

from pymc_mhext.steps.independent import IndependentMH
from pymc_mhext.steps.random_walk import RandomWalkMH

__all__ = ["IndependentMH", "RandomWalkMH"]
