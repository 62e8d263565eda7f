"""The mixture that ``AdaptiveMH`` proposes from, and the evidence on which it is refitted."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from pymc_mhext.approximation.mixture import Mixture, blend
from pymc_mhext.approximation.mixture_em import (
    Sample,
    pool,
    refit,
    single_component,
    with_defensive_components,
)
from pymc_mhext.approximation.score_matching import match_scores, measure_gradients
from pymc_mhext.approximation.tail_compression import compression_beyond
from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.chain import Chain
from pymc_mhext.warmup.search import Mode

_ROUNDS_KEPT = 4
_FADING = 0.8  # Early rounds may have missed part of the posterior.


class Fitter:
    """A fit over some of a chain's elements, which improves as samples arrive."""

    def __init__(
        self, chain: Chain, elements: Integers, first: Mixture, modes: bool = False
    ) -> None:
        self._chain, self._elements = chain, elements
        self._modes = first if modes else None
        self._samples: list[Sample] = []
        self._use(first, first.linearised.means)

    @classmethod
    def from_modes(cls, chain: Chain, elements: Integers, modes: list[Mode]) -> "Fitter":
        """Begin with a component at each mode."""
        # Flattened weights give a light mode enough candidates to measure its mass.
        weights = np.exp([(mode.log_mass - modes[0].log_mass) / 3 for mode in modes])
        parts = [single_component(mode.point[elements], mode.chol) for mode in modes]
        return cls(chain, elements, blend(*zip(weights, parts, strict=True)), len(modes) > 1)

    def improve(self, sample: Sample, states: Floats, acceptance: float, calls: float) -> None:
        """Refit to a new sample and the last few. A poor fit may spend ``calls`` on gradients."""
        chain = self._chain
        integers = chain.layout.integers[self._elements]
        if integers.any():
            # The proposal rounds its draws, so an integer stands for its whole cell.
            cells = integers * chain.rng.uniform(-0.5, 0.5, sample.points.shape)
            sample = replace(sample, points=sample.points + cells, logps=None)
        if chain.noisy:
            sample = replace(sample, logps=None)
        earlier = [replace(past, size=_FADING * past.size) for past in self._samples]
        self._samples = [*earlier, sample][-_ROUNDS_KEPT:]
        pooled, size = pool(self._samples, chain.rng), len(self._elements)
        scarce = pooled.size < 0.6 * size * (size + 3)
        smooth = chain.layout.covers_model and not (chain.noisy or chain.layout.integers.any())
        use_gradients = scarce and smooth and acceptance < 0.3
        # A sample can be degenerate, as from a chain that is stuck. The old fit is then the best.
        with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
            fit = self._from_gradients(states, calls) if use_gradients else self.fit
            warps = (
                [True] if self._modes is None or self.fit.transport.conditioners else [False, True]
            )
            fit, score = max(
                (refit(fit, pooled, transport) for transport in warps), key=lambda pair: pair[1]
            )
            if np.isfinite(score) and np.isfinite(fit.linearised.log_determinants).all():
                self._use(fit, pooled.points)

    def reaches(self, states: Floats, candidates: Sample) -> bool:
        """Whether the candidates show all that the chain saw, or its walks went where none did."""
        lowest = self.proposal.logpdf(candidates.points).min()
        return bool(np.mean(self.proposal.logpdf(states) < lowest) < 0.02)

    def _use(self, fit: Mixture, seen: Floats) -> None:
        plain = blend((1.0, fit.linearised), (1.0, self._modes)) if self._modes else fit.linearised
        reach = 3.5 * np.linalg.norm(plain.chols, axis=2)
        ends = np.vstack([seen, plain.means - reach, plain.means + reach])
        compression = compression_beyond(ends.min(axis=0), ends.max(axis=0))
        self.fit, self.proposal = (
            fit,
            replace(with_defensive_components(fit, self._modes), compression=compression),
        )
        # Where a warp may be wrong, the guided walk needs the linearised components too.
        self.guide = (
            self.proposal if fit.transport.conditioners else replace(fit, compression=compression)
        )

    def _from_gradients(self, states: Floats, calls: float) -> Mixture:
        """Refit the component that the states lie in."""
        size = len(self._elements)
        count, fit = 2 * size + 20, self.fit.linearised
        if count * (size + 1) > calls:
            return self.fit
        states = states[np.linspace(len(states) // 4, len(states) - 1, count).astype(int)]
        nearest = fit.log_terms((fit.whiten(states) ** 2).sum(axis=-1)).argmax(axis=0)
        k = np.bincount(nearest).argmax()
        if self._modes is not None and (nearest == k).mean() < 0.9:
            return self.fit
        gradients = measure_gradients(self._chain.logps, states, fit.chols[k])
        usable = np.isfinite(gradients).all(axis=1)
        if usable.mean() < 0.9:  # Slopes say nothing of a wall.
            return self.fit
        mean, chol = match_scores(states[usable], gradients[usable], fit.chols[k])
        if self._modes is None:
            return single_component(mean, chol)
        means, chols = fit.means.copy(), fit.chols.copy()
        means[k], chols[k] = mean, chol
        return replace(fit, means=means, chols=chols)
