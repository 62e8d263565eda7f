"""What a shared warm-up hands to each chain."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import Move
from pymc_mhext.warmup.windows import Tuner, WarmupResult, Window


@dataclass(frozen=True)
class Learned:
    """A frozen kernel, which every chain of a run may share."""

    moves: list[Move]
    probs: Floats
    starts: Floats  # Rows, of which each chain takes one at random.
    burn_in: int  # Transitions.
    result: WarmupResult
    order: list[int] | None = None  # If some moves take turns with the random picks.

    def tuner(self, chain: Chain, tune: int, calls: float) -> Tuner:
        """Start a chain on its own, and burn it in. Its other tuning draws stand still."""
        chain.set_moves([replace(move) for move in self.moves], probs=self.probs, order=self.order)
        if tune and chain.calls < calls:
            start = self.starts[chain.rng.integers(len(self.starts))]
            if np.isfinite((density := chain.evaluate(start[None])[0]).sum()):
                chain.set_state(start, density)
        steps = self.result.steps
        draws = int(min(tune, -(-self.burn_in // steps), max(calls - chain.calls, 0) / steps))
        yield Window(draws, steps)
        yield Window(tune - draws, 0)
        return self.result
