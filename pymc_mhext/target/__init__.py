"""A PyMC model as a log density of one flat vector. Transforms live here only."""

from pymc_mhext.target.density import Target
from pymc_mhext.target.layout import Layout, Slot, Space
from pymc_mhext.target.variables import find_variables

__all__ = ["Layout", "Slot", "Space", "Target", "find_variables"]
