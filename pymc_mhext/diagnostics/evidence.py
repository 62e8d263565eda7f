"""The evidence, by importance sampling with the candidates of independence moves."""

import warnings
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.special import chdtri

from pymc_mhext import stats
from pymc_mhext.arrays import Floats
from pymc_mhext.diagnostics.convergence import largest_r_hat
from pymc_mhext.diagnostics.runs import StepLog, find_group, find_steps, read_posterior
from pymc_mhext.stats import Evidence, Tally, Warmup, Weight
from pymc_mhext.weights import HEAVY_TAIL, pareto_shape, tail_length, tails_too_light

_FEWEST_EFFECTIVE = 100
_NEGLIGIBLE = 0.01
_MOST_UNREACHED = 0.05  # Beyond this share, the correction would rest on the chain's own mixing.
_FALSE_ALARM = 1e-5
_DIFFERENT_MODES = 1.1  # An R-hat.
_ROUNDING = 1e-6  # A perfect proposal's weights differ by rounding alone.

_REFUSALS = {
    Evidence.PARTIAL_STEP: (
        "the independence moves of step {} cover only some of the variables. Use one step over "
        "all of them. AdaptiveMH leaves out many integers that it cannot sum out, those with "
        "a fixed sum, and a hundred or more random effects."
    ),
    Evidence.IMPROPER_PRIOR: (
        "the model has an improper prior, such as pm.Flat, so it has no evidence. Give every "
        "variable a proper prior."
    ),
    Evidence.UNNORMALISED_PRIOR: (
        "a prior is not known to be normalised. A transform such as `ordered` cuts off part of a "
        "prior's mass, and a custom density may lack its constant, as CAR and LKJ do even when "
        "observed. Use standard distributions and their own transforms."
    ),
    Evidence.UNNORMALISED_PROPOSAL: (
        "the proposal of step {} is not known to be normalised, and a missing constant would go "
        "straight into the answer. Give it as a PyMC or SciPy distribution."
    ),
}
_BETTER_PROPOSAL = "Use AdaptiveMH, or fit a proposal to a run with IndependentMH(proposal=idata)."


class LogEvidence(NamedTuple):
    """An estimate of log Z, and its Monte Carlo standard error."""

    estimate: float
    standard_error: float


def log_evidence(idata: xr.DataTree) -> LogEvidence:
    """Estimate log Z, the log marginal likelihood, with no further likelihood call.

    Every independence candidate y, accepted or not, is an independent draw from the proposal q, so
    the mean of the weights p(y) / q(y) estimates Z. A ``Potential`` counts as likelihood. A mode
    that no chain found is missing from the estimate, and its standard error cannot show that.

    Parameters
    ----------
    idata : DataTree
        A run of ``IndependentMH`` or ``AdaptiveMH`` over all the variables. It need not be
        recorded.

    Returns
    -------
    estimate, standard_error : float

    Raises
    ------
    ValueError
        With the reason, whenever the number would not be the evidence or could not be trusted.

    Examples
    --------
    A model with no data has Z = 1.

    >>> with pm.Model():
    ...     theta = pm.Gamma("theta", alpha=11, beta=13)
    ...     step = mh.IndependentMH(proposal=pm.Normal.dist(1, 0.7))
    ...     idata = pm.sample(500, chains=2, cores=1, step=step)
    >>> estimate, standard_error = mh.log_evidence(idata)
    >>> abs(estimate) < 5 * standard_error
    True
    """
    posterior = read_posterior(idata)
    statistics = find_group(idata, "sample_stats")
    if statistics is None and "posterior" not in idata.children:
        raise _refusal(
            "it comes from sample_stats, and this is the posterior alone. Pass the whole result "
            "of pm.sample."
        )
    steps = _usable_steps(find_steps(statistics))
    weights = np.concatenate([step.weights for step in steps], axis=1)
    pooled = weights.reshape(-1, len(Weight))
    learned = any(len(step.kinds) > 1 for step in steps)  # A learned proposal has heavy tails.
    if not learned and tails_too_light(pooled):
        raise _refusal(
            "the weights are unreliable, since the proposal's tails are too light. The estimate "
            f"would be too low, and its standard error too small. {_BETTER_PROPOSAL}"
        )
    average = _Average.of(pooled)
    _require_reliable(average, len(pooled))
    _require_agreement(weights)
    # Chains that each fitted a proposal to a different mode agree if the modes weigh the same.
    if learned and len(weights) > 1:
        r_hat = largest_r_hat(posterior)
        if r_hat > _DIFFERENT_MODES:
            raise _refusal(
                f"the chains disagree (R-hat is {r_hat:.2f}), so each has weighed only part of the "
                "posterior. Run again with AdaptiveMH(start=idata), which pools what they found."
            )
    if any(step.read(stats.MOVES)[..., Tally.NAN].any() for step in steps):
        warnings.warn("The density was NaN in places, which count as zero in Z.", stacklevel=2)
    estimate, error = average.evidence
    warmups = [step.read(stats.WARMUP)[:, -1] for step in steps if stats.WARMUP in step.keys]
    # The chains share one proposal, so more draws do not shrink the error of its constant.
    shared = max((warmup[:, Warmup.CONSTANT_ERROR].max() for warmup in warmups), default=0.0)
    return LogEvidence(estimate, float(np.hypot(error, shared)))


def _usable_steps(steps: list[StepLog]) -> list[StepLog]:
    weighed = [step for step in steps if stats.WEIGHTS in step.keys]
    codes = [Evidence(int(step.read(stats.WEIGHTS)[0, 0, Weight.EVIDENCE])) for step in weighed]
    valid = [step for step, code in zip(weighed, codes, strict=True) if code == Evidence.VALID]
    if weighed and not valid:
        raise _refusal(_REFUSALS[codes[0]].format(weighed[0].name))
    if not any(step.read(stats.WEIGHTS)[..., Weight.COUNT].any() for step in valid):
        raise _refusal(
            "this run made no independence moves, and a walk's candidates say nothing about Z. "
            f"{_BETTER_PROPOSAL}"
        )
    return valid


class _Average(NamedTuple):
    """The mean of some weights. Its errors are relative, so they are errors of its logarithm."""

    log_mean: float
    seen_error: float  # From the scatter of the weights.
    unseen_error: float  # From weights larger than any that was drawn.
    unreached: float  # The share of the chain's states that have such weights.
    shape: float
    effective: float

    @classmethod
    def of(cls, weights: Floats) -> _Average:
        """From a row of sums for each draw. Rows are independent, but their counts may differ."""
        log_largest = weights[np.isfinite(weights[:, Weight.LOG_LARGEST]), Weight.LOG_LARGEST]
        if not len(log_largest):
            return cls(-np.inf, np.inf, np.inf, 0.0, np.inf, 0.0)
        unit = log_largest.max()
        sums, counts = np.exp(weights[:, Weight.LOG_SUM] - unit), weights[:, Weight.COUNT]
        total, shape = sums.sum(), pareto_shape(log_largest)
        mean = total / counts.sum()
        # Beyond its largest weight, a Pareto tail of shape k holds k / (1 - k) times as much. A
        # run that missed that mass underrates k too, so k is raised by its standard error.
        k = np.clip(shape + (1 + shape) / np.sqrt(tail_length(len(log_largest)) + 1), 0, 0.9)
        # Other moves can take the chain where no candidate went, and so measure what they missed.
        at_states = weights[~np.isnan(weights[:, Weight.LOG_OF_STATE]), Weight.LOG_OF_STATE]
        unreached = np.count_nonzero(at_states > unit + _ROUNDING) / (len(at_states) + 1)
        return cls(
            log_mean=float(unit + np.log(mean) - np.log1p(-unreached)),
            seen_error=np.linalg.norm(sums - mean * counts) / total,
            unseen_error=max(k / (1 - k) * (1 - mean) / total, unreached),
            unreached=unreached,
            shape=shape,
            effective=total**2 / (sums @ sums),
        )

    @property
    def evidence(self) -> LogEvidence:
        return LogEvidence(self.log_mean, float(np.hypot(self.seen_error, self.unseen_error)))


def _require_reliable(average: _Average, draws: int) -> None:
    if average.effective < _FEWEST_EFFECTIVE:
        raise _refusal(
            f"the weights are unreliable: in effect, {average.effective:.0f} of the {draws:,} "
            f"draws carry all the weight. Take more, or change the proposal. "
            f"{_BETTER_PROPOSAL}"
        )
    if average.unreached > _MOST_UNREACHED:
        raise _refusal(
            f"the weights are unreliable: the chains spent {average.unreached:.0%} of their time "
            "where the proposal all but never draws, as among more modes than a mixture can hold."
        )
    # Bounded weights can have a large shape too, and then little of their mass is unseen.
    if average.shape > HEAVY_TAIL and average.unseen_error > max(average.seen_error, _NEGLIGIBLE):
        raise _refusal(
            f"the weights are unreliable: their Pareto shape is {average.shape:.2f}, and should be "
            f"under {HEAVY_TAIL}. The proposal seldom draws from part of the posterior, such as a "
            "funnel's neck. Reparameterise the model, or widen the proposal."
        )


def _require_agreement(weights: Floats) -> None:
    chains = [average.evidence for average in map(_Average.of, weights) if average.effective > 20]
    if len(chains) < 2:
        return
    estimates, errors = np.transpose(chains)
    precisions = np.maximum(errors, _ROUNDING) ** -2.0
    scatter = precisions @ (estimates - np.average(estimates, weights=precisions)) ** 2
    if scatter > chdtri(len(chains) - 1, _FALSE_ALARM):
        each = ", ".join(f"{estimate:.3f} ± {error:.2g}" for estimate, error in chains)
        raise _refusal(
            f"the chains' estimates disagree: {each}. Some have probably missed a mode. Run again "
            "with AdaptiveMH(start=idata), which pools what they found."
        )


def _refusal(reason: str) -> ValueError:
    return ValueError(f"Cannot estimate the evidence: {reason}")
