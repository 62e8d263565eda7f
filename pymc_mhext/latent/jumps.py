"""Jumps of the parameters between modes that share their latent variables, as a sign's do."""

from dataclasses import replace

import numpy as np

from pymc_mhext.approximation.mixture import blend
from pymc_mhext.approximation.mixture_em import one_thread, single_component
from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import Move
from pymc_mhext.latent.analysis import Latents
from pymc_mhext.latent.reduced import carried_target, hand_over
from pymc_mhext.moves.carried import Carriage
from pymc_mhext.moves.mixture import independence_move
from pymc_mhext.moves.reparameterised import reparameterised
from pymc_mhext.stats import Kind
from pymc_mhext.warmup.fitted_proposal import fitted_elements
from pymc_mhext.warmup.search import ModeSearch

# The modes are found at one state of the latent variables, and shift with it.
_WIDENINGS, _DOF = (1.3, 3.0), 5.0
_JUMPS = 4  # In a cycle. The other moves of the parameters were fitted to one mode only.


def find_jumps(latents: Latents, chain: Chain, spreads: Floats, calls: float) -> list[Move]:
    """Search with the latent variables held still. The parameters are about ``spreads`` wide."""
    reduced = carried_target(latents, Carriage.at_rest(np.arange(0), np.arange(0)))
    shadow, elements = reduced.shadow(chain), fitted_elements(reduced.layout)
    if not len(elements):
        return []
    with one_thread():
        found = ModeSearch(shadow, elements, np.where(spreads > 0, spreads, 1.0), calls).run()
    hand_over(shadow, chain, reduced.places)
    if len(modes := [mode for mode in found.modes if mode.converged]) < 2:
        return []
    parts = [
        (1.0, single_component(mode.point[elements], widening * mode.chol, _DOF))
        for mode in modes
        for widening in _WIDENINGS
    ]
    move = independence_move(blend(*parts), elements, reduced.layout.integers)
    return [replace(reparameterised(move, reduced.coordinates), kind=Kind.JUMP)] * _JUMPS
