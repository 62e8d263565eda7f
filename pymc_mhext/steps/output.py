"""Turning the kernel's blocks into the points and statistics that PyMC's trace stores."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from pymc.stats.convergence import SamplerWarning, WarningType

from pymc_mhext import stats
from pymc_mhext.arrays import Floats, Point
from pymc_mhext.chain import Block
from pymc_mhext.kernel import COLUMNS
from pymc_mhext.move import TallyRow
from pymc_mhext.stats import Column, Evidence, Kind, Reason, Tally, Weight, stat_name
from pymc_mhext.target import Layout

type Stats = dict[str, Any]
type Draw = tuple[Point, Stats, bytes]


class Output:
    """The statistics of one step. ``rows`` transitions of each draw are recorded."""

    def __init__(
        self, name: str, layout: Layout, tallies: Sequence[TallyRow], rows: int, evidence: Evidence
    ) -> None:
        self.layout, self.rows, self.evidence = layout, rows, evidence
        self.has_weights = any(row.kind == Kind.INDEPENDENCE for row in tallies)
        kinds: list[tuple[str, Any, tuple[int, ...]]] = [
            (stats.ACCEPTANCE, np.float64, ()),
            (stats.LOG_HASTINGS, np.float64, ()),
            (stats.MOVES, np.float32, (len(tallies), len(Tally))),
        ]
        if self.has_weights:
            kinds.append((stats.WEIGHTS, np.float64, (len(Weight),)))
        if rows:
            kinds.append((stats.TRANSITIONS, np.float64, (rows, COLUMNS)))
            for side in (stats.CURRENT, stats.CANDIDATE):
                for slot in layout.natural_slots:
                    kinds.append((stat_name(side, slot.name), np.float64, (rows, *slot.shape)))
        self.shapes = {stat_name(name, key): (dtype, list(shape)) for key, dtype, shape in kinds}
        self.names = list(self.shapes)
        self.bytes_per_draw = sum(np.dtype(t).itemsize * int(np.prod(s)) for _, t, s in kinds)
        self._own = {slot.name: slot for slot in layout.value_slots[: len(layout.slots)]}

    def dtypes(self) -> dict[str, np.dtype]:
        """The form in which PyMC's default trace needs array-valued statistics."""
        return {name: np.dtype((dtype, tuple(shape))) for name, (dtype, shape) in self.shapes.items()}

    def draws(self, block: Block, point: Point, state: Floats, order: int) -> Iterator[Draw]:
        """Each draw's point, statistics, and point as bytes. ``point`` has the other variables."""
        count = len(block.values)
        fields = [(name, value.dtype, value.shape) for name, value in point.items()]
        packed = np.empty(count, dtype=fields)
        variables = []
        for name, value in point.items():
            packed[name] = self._own[name].view(block.values) if name in self._own else value
            variables.append(_rows(packed[name].copy()))
        columns: list[Any] = [*block.scalars.T.tolist(), block.tallies.copy()]
        if self.has_weights:
            columns.append(block.weights.copy())
            columns[-1][:, Weight.EVIDENCE] = self.evidence
        if self.rows:
            columns += self._record(block.log, state, order)
        # Built lazily and in C, since at a few microseconds a draw this is a real cost.
        points = map(dict, map(zip, repeat(list(point)), zip(*variables, strict=True)))
        statistics = map(dict, map(zip, repeat(self.names), zip(*columns, strict=True)))
        return zip(points, statistics, packed.view(f"V{packed.itemsize}").tolist(), strict=True)

    def _record(self, log: Floats, state: Floats, order: int) -> list[Floats]:
        count, size = len(log), self.layout.size
        if not log.shape[1]:
            log = np.full((count, self.rows, COLUMNS + 2 * size), np.nan)
            log[..., Column.REASON] = Reason.NONE
        columns = [log[..., :COLUMNS].copy()]
        columns[0][..., Column.STEP_ORDER] = order
        states = np.tile(state, (count * self.rows, 1))
        for side in (log[..., COLUMNS : COLUMNS + size], log[..., COLUMNS + size :]):
            states[:, :size] = side.reshape(-1, size)
            natural = self.layout.natural_from_states(states).reshape(count, self.rows, -1)
            columns += [slot.view(natural).copy() for slot in self.layout.natural_slots]
        return columns


def _rows(array: np.ndarray) -> Any:
    # Iterating over a vector gives scalars, and PyMC's compiled functions need arrays.
    return array if array.ndim > 1 else map(array.__getitem__, zip(range(len(array)), repeat(...)))


class StatsWithMessage(dict):
    """Statistics that also carry a message, which PyMC logs in the user's own process.

    PyMC looks for one with ``get("warning")``. As a stored statistic it would cost microseconds
    on every draw, and could not be saved.
    """

    def __init__(self, statistics: Stats, message: str, level: str) -> None:
        super().__init__(statistics)
        self.warning = SamplerWarning(WarningType.BAD_ACCEPTANCE, message, level)

    def get(self, key: str, default: Any = None) -> Any:
        return self.warning if key == "warning" else super().get(key, default)
