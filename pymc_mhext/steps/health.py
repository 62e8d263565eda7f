"""What a chain tells its user: what tuning chose, and at the end, what went wrong."""

from collections.abc import Iterator

import numpy as np

from pymc_mhext.adaptation.windows import Tuning
from pymc_mhext.advice import tails_too_light, width_factor
from pymc_mhext.arrays import Floats
from pymc_mhext.chain import Chain
from pymc_mhext.kernel import Counter
from pymc_mhext.stats import Evidence, Kind
from pymc_mhext.target.variables import prior_normalisation

_FEWEST_PROPOSALS = 100
_HARDLY = 0.02
_RUNAWAY = 1e12
IMPROPER = (
    "The posterior may be improper: the density does not fall off in some direction. Give the "
    "flat variables proper priors."
)


def summarise_tuning(chain: Chain, tuning: Tuning) -> str:
    """The line that lets a user budget likelihood calls. Empty if nothing was chosen."""
    if not tuning.choices:
        return ""
    return (
        f"Tuning made {chain.calls:,} likelihood calls and chose {tuning.choices}. Each draw now "
        f"makes {tuning.steps} transition(s), each of at most one call."
    )


def summarise_chain(chain: Chain, tuning: Tuning | None, weights: list[Floats]) -> tuple[str, str]:
    """One message for the whole chain, and its log level. Empty if there is nothing to say."""
    chain.update_moves()
    problems = list(dict.fromkeys(_problems(chain, tuning, weights)))
    notes = []
    if chain.ledger is not None and chain.ledger.stored:
        notes.append(
            f"The checkpoint held {chain.ledger.stored:,} likelihood values for this chain, and "
            f"{chain.ledger.computed:,} more were computed."
        )
    return " ".join([*problems, *notes]), "warn" if problems else "info"


def _problems(chain: Chain, tuning: Tuning | None, weights: list[Floats]) -> Iterator[str]:
    layout = chain.layout
    if nans := chain.counters[Counter.NANS]:
        yield (
            f"The log density was NaN at {nans:,} candidates, such as "
            f"{layout.describe(chain.nan_example)}. They were rejected, as if their density were "
            "zero. If it is not, fix the likelihood there."
        )
    if tuning is not None and tuning.doubt:
        yield tuning.doubt
    far = abs(chain.current[: layout.size]).max() > _RUNAWAY
    if far and prior_normalisation(layout.model) == Evidence.IMPROPER_PRIOR:
        yield IMPROPER
    elif tuning is not None and (slow := _poor_acceptance(chain)):
        yield slow
    elif weights and len(chain.moves) == 1 and tails_too_light(np.concatenate(weights)):
        yield (
            "The proposal's tails are lighter than the posterior's, so the chain seldom reaches "
            "them and then sticks there. Use a wider proposal, or a heavier-tailed one such as a "
            "Student-t."
        )


def _poor_acceptance(chain: Chain) -> str:
    proposed = sum(move.proposed for move in chain.moves)
    if proposed < _FEWEST_PROPOSALS:
        stuck = not proposed and chain.counters[Counter.TIME] > _FEWEST_PROPOSALS
        return "The chain never moved: every candidate equalled the current state." * bool(stuck)
    acceptance = sum(move.accepted for move in chain.moves) / proposed
    if _HARDLY <= acceptance <= 1 - _HARDLY:
        return ""
    opening = f"The chain hardly moved: it accepted {acceptance:.2%} of its candidates."
    first = chain.tallies[0]
    if len(chain.tallies) == 1 and first.kind == Kind.WALK and np.isfinite(first.width):
        return (
            f"{opening} Its steps are too {'large' if acceptance < 0.5 else 'small'}: multiply the "
            f"scale by about {width_factor(acceptance, first.dimension):.2g}, or pass adapt=True."
        )
    if acceptance > 0.5:
        return ""  # A good independence or guided proposal accepts nearly everything.
    if len(chain.tallies) == 1 and first.kind == Kind.INDEPENDENCE:
        return (
            f"{opening} The proposal is far from the posterior: centre it there and make it a "
            "little wider than the posterior, or use AdaptiveMH."
        )
    return f"{opening} Propose smaller steps, raise tune, or reparametrise the model."
