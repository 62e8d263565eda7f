"""What is wrong with the draws themselves, whichever sampler made them."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from pymc_mhext.advice import TOGETHER, Finding, name_chains
from pymc_mhext.diagnostics.convergence import R_HAT_LIMIT, Mixing
from pymc_mhext.diagnostics.runs import find_steps, plain_name
from pymc_mhext.stats import Stillness

LARGE = 12  # An array with more elements is summed up in a line.
_MOST_NAMED = 4


def find_symptoms(
    posterior: xr.Dataset, statistics: xr.Dataset | None, mixing: Mixing, explained: bool
) -> Iterator[Finding]:
    """Each symptom, the gravest first. Once a cause has ``explained`` them, it has the cure."""
    yield from _divergences(statistics)
    yield from _not_finite(mixing)
    yield from _never_moved(posterior, statistics, mixing)
    yield from _disagreement(mixing, explained)
    yield from _too_few_draws(mixing, explained)


def _divergences(statistics: xr.Dataset | None) -> Iterator[Finding]:
    items = [] if statistics is None else statistics.items()
    if count := sum(int(values.sum()) for key, values in items if plain_name(key) == "diverging"):
        yield Finding(
            f"A Hamiltonian step diverged {count:,} times, so the draws may be biased. Raise "
            "target_accept, or reparameterise the model."
        )


def _not_finite(mixing: Mixing) -> Iterator[Finding]:
    if len(labels := mixing.table.index[~np.isfinite(mixing.table["mean"])]):
        yield Finding(
            f"Some draws of {_name(labels, mixing)} are NaN or infinite. Check how they are "
            "computed, and that the posterior is proper."
        )


def _never_moved(
    posterior: xr.Dataset, statistics: xr.Dataset | None, mixing: Mixing
) -> Iterator[Finding]:
    """A free variable that stands still in a chain is stuck, unless its step found it certain."""
    table, steps, chains = mixing.table, find_steps(statistics), posterior["chain"].to_numpy()
    verdicts = [item for step in steps for item in step.stillness.items()]
    # Only our steps say which variables are free. PyMC's Gibbs steps leave no statistics at all.
    others = not steps or "accepted" in map(plain_name, steps[0].statistics.data_vars)
    stuck, certain, unknown = [], [], []
    for name, variable in posterior.items():
        draws = variable.to_numpy().reshape(*variable.shape[:2], -1)
        still = (draws == draws[:, :1]).all(axis=(1, 2)) & bool(draws.size)
        own = [codes for key, codes in verdicts if key == name]
        constants = table["constant"][table["variable"] == name]
        constant, shown = constants.all(), np.equal(own, Stillness.CERTAIN).any(axis=0)
        if own and (doubtful := still & ~shown).any():
            stuck.append(name)
            where = "any chain" if doubtful.all() else name_chains(chains[doubtful].tolist())
            yield Finding(
                f"{name} never moved in {where}, and the run does not show that it is certain, so "
                f"its draws may tell only where it started. {TOGETHER}"
            )
        elif len(held := _held(constants, own)):
            stuck.append(name)
            yield Finding(
                f"{_name(held, mixing)} never moved, though another value is about as likely once "
                f"all else follows it. {TOGETHER}"
            )
        elif own and still.all() and constant:
            certain.append(name)
        elif others and still.all() and constant and variable.dtype.kind in "iu":
            unknown.append(name)
    rest = table[~table["variable"].isin([*stuck, *certain, *unknown])]
    if len(frozen := rest.index[rest["frozen"]]):
        yield Finding(
            f"The chains disagree about {_name(frozen, mixing)}: each is stuck at a value of its "
            f"own, and running for longer will not help. {TOGETHER}"
        )
    if unknown:
        yield Finding(
            f"Every draw of {', '.join(map(str, unknown))} is the same, and this sampler cannot "
            "show whether that is certain or stuck. If it is a Deterministic or is known to be "
            f"certain, leave it out of var_names. Otherwise: {TOGETHER}"
        )
    if certain:
        yield Finding(
            f"{', '.join(map(str, certain))} never moved, and is certain: the neighbouring values "
            "that were tried have under 1% of the probability, even when all else follows them.",
            is_problem=False,
        )
    small = rest.groupby("variable")["mean"].transform("size") <= LARGE  # The rest get a line.
    nothing_moved = table["constant"].all() and not (stuck or certain or unknown)
    if len(constant := rest.index[rest["constant"] & (small | nothing_moved)]):
        # Beside variables that move, it is fixed by design, like a matrix's diagonal.
        yield Finding(
            f"Every draw of {_name(constant, mixing)} is the same, so R-hat and ESS say nothing "
            "there.",
            is_problem=bool(nothing_moved),
        )


def _held(constants: pd.Series, codes: list[np.ndarray]) -> pd.Index:
    """The elements that a test found stuck, and that no chain has moved since."""
    found = np.isin(np.arange(len(constants)) + Stillness.STUCK, codes)
    return constants.index[constants & found]


def _disagreement(mixing: Mixing, explained: bool) -> Iterator[Finding]:
    if mixing.chains == 1:
        yield Finding(
            "A single chain cannot show that it has converged: R-hat needs others to compare it "
            "with. Sample with chains=4."
        )
    elif len(r_hat := mixing.disagreeing.sort_values(ascending=False)):
        cure = (
            " Run them for longer. If plot_diagnostics shows them settled in different places, the "
            "posterior has several modes: AdaptiveMH(start=idata) moves between those that were "
            "found."
        )
        yield Finding(
            f"The chains disagree about {_name(r_hat.index, mixing)}: R-hat reaches "
            f"{format_r_hat(r_hat.iloc[0])}, and should be under {R_HAT_LIMIT}."
            + ("" if explained else cure)
        )
    elif mixing.r_hat.max() > R_HAT_LIMIT:
        yield Finding(
            f"R-hat reaches {mixing.r_hat.max():.3f}. That is over {R_HAT_LIMIT}, but no more than "
            "chance gives with this many effective draws. A longer run would settle it.",
            is_problem=False,
        )


def _too_few_draws(mixing: Mixing, explained: bool) -> Iterator[Finding]:
    if len(ess := mixing.too_few.sort_values()):
        times = np.ceil(1.2 * mixing.ess_needed / max(ess.iloc[0], 1))
        cure = f"Improve the proposal, or multiply draws or steps_per_draw by at least {times:.0f}."
        yield Finding(
            f"Too few effective draws of {_name(ess.index, mixing)}: the ESS is as low as "
            f"{ess.iloc[0]:.0f}, and {mixing.ess_needed} are needed. "
            + ("Cure the cause above first." if explained else cure)
        )


def format_r_hat(r_hat: float) -> str:
    """Beyond 10 its size means nothing."""
    return "over 10" if r_hat > 10 else f"{r_hat:.3f}"


def _name(labels: pd.Index, mixing: Mixing) -> str:
    """The elements of small variables first, and then a count for each large array."""
    sizes = mixing.table["variable"].value_counts()
    variables = mixing.table["variable"][labels]
    small = [str(label) for label, name in variables.items() if sizes[name] <= LARGE]
    if len(small) > _MOST_NAMED:
        small[_MOST_NAMED - 1 :] = [f"and {len(small) - _MOST_NAMED + 1} more"]
    counts = variables.value_counts(sort=False)
    large = [f"{n:,} of the {sizes[k]:,} in {k}" for k, n in counts.items() if sizes[k] > LARGE]
    return ", ".join([*small, *large])
