"""The integer walks of ``RandomWalkMH``, made for a whole array in one transition."""

from dataclasses import replace

from pymc_mhext.arrays import Floats
from pymc_mhext.kernel.move import Move
from pymc_mhext.latent.analysis import Latents
from pymc_mhext.moves.block import block_move
from pymc_mhext.stats import Kind
from pymc_mhext.warmup.single_site import MOST_REDRAWN


def array_walks(latents: Latents, scales: Floats, redraw_categories: bool) -> list[Move]:
    """Moves that propose, accept and count each element just as a move of its own would."""
    moves = []
    for units in latents.copy().jumps:
        units.walks["step_size"][:-1], units.walks["multiscale"] = scales[units.integers], False
        redrawn = redraw_categories and units.categories <= MOST_REDRAWN
        move = block_move(latents.structure, units._replace(categories=units.categories * redrawn))
        moves.append(replace(move, kind=Kind.ELEMENT))
    return moves
