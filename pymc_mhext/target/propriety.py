"""Signs that a posterior has no finite mass."""

import numpy as np
import pymc as pm

from pymc_mhext.arrays import Floats
from pymc_mhext.stats import Evidence
from pymc_mhext.target.layout import Layout
from pymc_mhext.target.variables import prior_normalisation

_RUNAWAY = 1e12


def is_flat(model: pm.Model) -> bool:
    """Whether some prior is improper, without which the posterior seldom is."""
    return prior_normalisation(model) == Evidence.IMPROPER_PRIOR


def has_run_away(layout: Layout, state: Floats) -> bool:
    """Whether a chain under a flat prior has reached absurd values."""
    limits = np.where(layout.mask(layout.is_log), 3 * np.log(_RUNAWAY), _RUNAWAY)
    own = state[: layout.size]
    return bool(((own > limits) | (own < -_RUNAWAY)).any()) and is_flat(layout.model)
