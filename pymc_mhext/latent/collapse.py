"""The warm-up of a model whose labels are summed out: the usual one, on the marginal posterior."""

from dataclasses import replace

import numpy as np

from pymc_mhext.approximation.mixture import Mixture
from pymc_mhext.chain import Chain
from pymc_mhext.latent.analysis import Latents
from pymc_mhext.latent.reduced import ReducedTarget, hand_over, with_sweeps
from pymc_mhext.target.variables import list_names
from pymc_mhext.warmup.adaptive import AdaptiveWarmup
from pymc_mhext.warmup.learned import Learned

_STARTS = 64  # Each is a whole state, so many would fill the memory.
_MOST_CUT_SHORT = 0.05  # The share of them at which the counts may outgrow their window.


def learn_collapsed(
    latents: Latents,
    marginal: ReducedTarget,
    chain: Chain,
    tune: int,
    steps: int | None,
    calls: float,
    earlier: Mixture | None,
) -> Learned | None:
    """Moves of the parameters that each draw all the labels. None if those cannot be summed."""
    sweeps, shadow = latents.sweeps(), marginal.shadow(chain)
    if not np.isfinite(shadow.log_density):
        return None
    own_steps = steps and max(1, steps - len(sweeps))
    learned = AdaptiveWarmup(shadow, tune, own_steps, calls).run(earlier)
    hand_over(shadow, chain, marginal.places)
    chosen = chain.rng.integers(len(learned.starts), size=_STARTS)
    starts = marginal.lift(learned.starts[chosen], chain.rng)
    if np.mean([latents.labels[0].is_cut_short(start) for start in starts]) > _MOST_CUT_SHORT:
        return None
    moves, probs, order = with_sweeps(
        sweeps, learned.moves, learned.probs, learned.result.steps, marginal.coordinates
    )
    result = learned.result._replace(
        steps=steps or len(order), notes=f"Collapsed {list_names(latents.summed)}."
    )
    return replace(learned, moves=moves, probs=probs, order=order, starts=starts, result=result)
