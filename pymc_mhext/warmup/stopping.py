"""When the windows end: once more tuning would cost more than it could save."""

import numpy as np

from pymc_mhext.arrays import Flags, Floats
from pymc_mhext.warmup.adapter import WindowSummary

_BEST_TIME = 1.5  # The autocorrelation time that a good fit reaches.
_STILL_GROWING = 1.6  # From one window's spread to the next.
_RUNNING_AWAY = 30.0  # From the first window's spread to the last.
_MIXED = 40  # Autocorrelation times. A shorter warm-up cannot tell whether the chain mixes.
_BENT_PATIENCE = 2.5  # At least one more window, in which the fit reaches further.
# Quantiles, and their growth, along such a ridge. Stopping at 1.1 loses a tenth of its far tail.
_ENDS, _STILL_REACHING = (0.005, 0.995), 1.02
_RESOLVED = 2.0  # The shortest autocorrelation time that noise lets a window's states show.
_NOISIER = 3.0  # The states' estimate of a time may be so far above the weights' by chance.
_USUAL_GAIN, _MOST_LUCK = 1.5, 9.0  # From one window's time to the next. More may be luck.


class StoppingRule:
    """Met when the windows have cost what a perfect fit would save on ``patience`` draws.

    The spread of the ``steady`` elements must also have stopped growing.
    """

    def __init__(self, patience: float, steady: Flags) -> None:
        self._patience, self._steady = patience, steady
        self._spreads: list[Floats] = []
        self._extent = np.zeros(np.count_nonzero(steady))
        self._lengths: list[int] = []
        self._times: list[float] = []  # The longest autocorrelation time in each window.

    def is_met(self, window: WindowSummary, time_by_weights: float, bent: bool) -> bool:
        """Take in a window, and the autocorrelation time that its importance weights imply.

        A ``bent`` fit looks good while it has followed only part of its ridge, so it gets longer.
        """
        time = float(window.autocorr_times[:-1].max())
        # The weights tell it with much less noise, but only for the places that candidates reach.
        if np.isfinite(time_by_weights):
            time = max(time / _NOISIER, time_by_weights)
        if self._times and time < _RESOLVED * window.history.every:
            time = min(time, self._times[-1])  # The kept states lie too far apart to measure it.
        self._spreads.append(window.spread[:-1][self._steady])
        self._lengths.append(window.length)
        self._times.append(time)
        low, high = np.quantile(window.states[:, self._steady], _ENDS, axis=0)
        reaching = (high - low > _STILL_REACHING * self._extent).any()
        self._extent = np.maximum(self._extent, high - low)
        if bent and reaching:
            return False
        if len(self._times) < 2 or (self._spreads[-1] > _STILL_GROWING * self._spreads[-2]).any():
            return False
        patience = self._patience * (_BENT_PATIENCE if bent else 1)
        return sum(self._lengths) > patience * (self.autocorr_time - _BEST_TIME)

    @property
    def autocorr_time(self) -> float:
        """A window that happened to miss the sticky places looks better than the chain is."""
        if not self._times:
            return 2.0 * len(self._steady)
        before, last = self._times[-2:][0], self._times[-1]
        luck = float(np.clip(before / last / _USUAL_GAIN, 1.0, _MOST_LUCK))
        return last if last < _RESOLVED else last * luck**0.5

    @property
    def has_mixed(self) -> bool:
        """Whether the windows were long enough to show that the chain mixes."""
        return bool(np.divide(self._lengths, self._times).sum() > _MIXED)

    @property
    def has_spread(self) -> bool:
        """Whether some element has spread far beyond where it was at first."""
        return bool(self._spreads and (self._spreads[-1] > _RUNNING_AWAY * self._spreads[0]).any())
