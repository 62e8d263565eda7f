"""The moves of ``AdaptiveMH``, and how it divides its effort among them."""

from dataclasses import replace

import numpy as np
from scipy.linalg.lapack import dtrtri

from pymc_mhext.approximation.mixture import cholesky_from_qr
from pymc_mhext.arrays import Floats, Integers
from pymc_mhext.chain import Chain
from pymc_mhext.kernel.move import Move, MoveInfo
from pymc_mhext.moves.mixture import crank_nicolson, independence_move
from pymc_mhext.moves.normal_walk import best_acceptance, element_walks, joint_walk
from pymc_mhext.moves.scaling import rescaling
from pymc_mhext.stats import Kind
from pymc_mhext.target import Layout
from pymc_mhext.target.hierarchy import find_groups
from pymc_mhext.warmup.fitter import Fitter
from pymc_mhext.warmup.redraws import informed_redraws
from pymc_mhext.warmup.walk import BEST_STEP, NOISY_GOAL, integer_walks

_MOST_FITTED_INTEGERS = 6
_GUIDED_ACCEPTANCE = 0.35
_OTHER_WIDTHS = {Kind.GUIDED: (0.3,), Kind.WALK: (0.1, 0.01), Kind.ELEMENT: (0.1, 0.01)}
_OTHER_SHARE = 0.15
_REDRAW_SHARE = 0.25
_SCALING_SHARE = 0.2
_TRAP_LEVEL = 1.5  # The log of a weight, relative to the mean one.


def fitted_elements(layout: Layout) -> Integers:
    """The elements that the mixture covers: the continuous ones, and integers if they are few."""
    free = layout.integers & ~layout.summed
    return np.flatnonzero(~layout.integers | (free & (free.sum() <= _MOST_FITTED_INTEGERS)))


def repertoire_tallies(layout: Layout) -> list[MoveInfo]:
    """The kinds of move that a repertoire may make."""
    rows = []
    if fitted := len(fitted_elements(layout)):
        rows += [MoveInfo(Kind.INDEPENDENCE, fitted), MoveInfo(Kind.GUIDED, fitted)]
    if continuous := int((~layout.integers).sum()):
        rows.append(MoveInfo(Kind.WALK, continuous))
    if groups := find_groups(layout):
        rows.append(MoveInfo(Kind.SCALING, 1 + len(groups[0].fixed_location)))
    if not layout.summed.all():
        rows.append(MoveInfo(Kind.ELEMENT, 1))
    return rows + [MoveInfo(Kind.TRANSFER, 2)] * bool(layout.summed.any())


class Repertoire:
    """One move for each element, and once there is a fit, three that move them together."""

    def __init__(self, chain: Chain) -> None:
        self._chain, layout = chain, chain.layout
        self.fitted = fitted_elements(layout)
        self._continuous = np.flatnonzero(~layout.integers)
        self._unfitted = np.setdiff1d(np.arange(layout.size), self.fitted)
        self._singles = _single_moves(layout, np.ones(layout.size))
        self._joint: dict[Kind, Move] = {}
        self._scalings = [rescaling(group) for group in find_groups(layout)]
        self._redraws: list[Move] = []
        self._log_evidence: float | None = None
        self._shares = {Kind.INDEPENDENCE: 0.7, Kind.GUIDED: 0.1, Kind.WALK: 0.1, Kind.ELEMENT: 0.1}
        self._unfitted_share = len(self._unfitted) / (
            len(self._unfitted) + min(len(self.fitted), 8)
        )
        self._priorities = np.ones(layout.size)
        self.acceptance = 0.0  # Of independence moves, when last measured.

    @property
    def widths(self) -> Floats:
        """About each element's standard deviation when the others are held still."""
        return np.array([move.step_size for move in self._singles]) / BEST_STEP

    def adopt(self, fitter: Fitter, log_evidence: float | None = None) -> None:
        """Rebuild the joint moves from the latest fit. With the evidence, traps can be told."""
        layout, old, chol = self._chain.layout, self._joint, fitter.fit.linearised.within_chol
        width = old[Kind.GUIDED].step_size if old else min(0.8, 3 / np.sqrt(len(self.fitted)))
        self._log_evidence = log_evidence
        self._joint = {
            Kind.INDEPENDENCE: independence_move(fitter.proposal, self.fitted, layout.integers),
            Kind.GUIDED: crank_nicolson(fitter.guide, self.fitted, layout.integers, width),
        }
        if size := len(self._continuous):
            width = min(BEST_STEP / np.sqrt(size), old[Kind.WALK].step_size if old else np.inf)
            own = cholesky_from_qr(chol[~layout.integers[self.fitted]].T)
            self._joint[Kind.WALK] = joint_walk(self._continuous, own, layout.angles, width)
        conditional = 1 / np.linalg.norm(dtrtri(chol, lower=1)[0], axis=0)
        for element, spread in zip(self.fitted, conditional, strict=True):
            move = self._singles[element]
            if move.proposed < 30 or self._chain.noisy:  # It has not found its own width.
                move.step_size = min(
                    max(BEST_STEP * spread, move.min_step_size), move.max_step_size
                )
        emphasis = np.sqrt(self._priorities[self.fitted])
        self._chain.inverse_scale[self.fitted] = emphasis / np.linalg.norm(chol, axis=1)

    def survey_integers(self, calls: float) -> None:
        """Add a redraw for each integer whose likely values may lie far apart."""
        self._redraws = informed_redraws(self._chain, self.fitted, calls)

    def install(self, steering: bool) -> None:
        """Have the chain use these moves: with widths that adapt, or frozen."""
        moves = [*self._joint.values(), *self._singles, *self._scalings, *self._redraws]
        for move in moves:
            move.target_accept = self._goal(move) if steering else 0.0
            move.sign_changes = min(move.sign_changes, 20.0) + 4 * bool(self._joint)
        singles = self._priorities / self._priorities.sum()
        if self._joint:
            singles[self.fitted] *= self._shares[Kind.ELEMENT] / singles[self.fitted].sum()
        if self._joint and len(self._unfitted):
            odds = self._unfitted_share / (1 - self._unfitted_share)
            singles[self._unfitted] *= odds / singles[self._unfitted].sum()
        # Where the data pin the members down, a scaling must be tiny and is of no use.
        scalings = [
            _SCALING_SHARE * min(m.step_size, 1) ** 2 / len(self._scalings) for m in self._scalings
        ]
        redraws = [max(_REDRAW_SHARE / len(self._redraws), singles[m.index]) for m in self._redraws]
        joint = [self._shares[kind] for kind in self._joint]
        self._use_with_other_widths(moves, np.concatenate([joint, singles, scalings, redraws]))

    def _use_with_other_widths(self, moves: list[Move], shares: Floats) -> None:
        """A width that suits the bulk fails in a funnel's neck or mouth, so also try others."""
        others, other_shares = [], []
        for number, move in enumerate(moves):
            factors: tuple[float, ...] = _OTHER_WIDTHS.get(move.kind, ())
            if move.kind == Kind.ELEMENT and self._chain.layout.integers[move.index]:
                continue
            if move.kind == Kind.ELEMENT and len(self._unfitted):
                factors += (6.0,)  # An indicator may switch this element's likelihood off.
            for factor in factors:
                others.append(
                    replace(
                        move,
                        step_size=min(factor * move.step_size, move.max_step_size),
                        target_accept=0.0,
                    )
                )
                other_shares.append(_OTHER_SHARE * shares[number])
            shares[number] *= 1 - _OTHER_SHARE * len(factors)
        self._chain.set_moves([*moves, *others], probs=np.concatenate([shares, other_shares]))

    def rebalance(self, states: Floats, times: Floats) -> None:
        """Learn from a round's states, and from each element's autocorrelation time in it."""
        self._chain.update_moves()
        self._resize_transfers(states)
        self._priorities = np.sqrt(self._priorities * np.clip(times / np.median(times), 0.5, 16))
        if not self._joint:
            return
        independence = self._joint[Kind.INDEPENDENCE]
        self.acceptance = (independence.accepted + 0.1) / (independence.proposed + 0.2)
        bold = float(np.clip(1.2 * np.sqrt(self.acceptance), 0.02, 0.95))
        local = {k: [move] for k, move in self._joint.items() if k != Kind.INDEPENDENCE}
        local[Kind.ELEMENT] = [self._singles[element] for element in self.fitted]
        reach = np.array([_reach(moves) for moves in local.values()])
        # Every local move keeps a part, since each copes with something that the others do not.
        parts = 0.12 + reach / reach.sum()
        if len(self._unfitted):  # A change in those reshapes the rest in ways that no fit sees.
            bold, parts[-1] = min(bold, 0.3), parts.sum()
        self._shares = dict(zip(local, (1 - bold) * parts / parts.sum(), strict=True))
        self._shares[Kind.INDEPENDENCE] = bold
        if len(self._unfitted):
            lag = np.quantile(times[self._unfitted], 0.9) / times[self.fitted].max()
            odds = self._unfitted_share / (1 - self._unfitted_share) * np.clip(lag, 0.25, 4) ** 0.5
            self._unfitted_share = np.clip(odds / (1 + odds), 0.1, 0.98)

    def describe(self) -> str:
        """The share of each kind of move, in words."""
        shares = dict.fromkeys((row.kind for row in self._chain.tallies), 0.0)
        for move, share in zip(self._chain.moves, self._chain.move_probs, strict=True):
            shares[move.kind] += share
        return ", ".join(f"{share:.0%} {kind.name.lower()}" for kind, share in shares.items())

    def _goal(self, move: Move) -> float:
        if move.kind == Kind.INDEPENDENCE:
            return 0.0
        if self._chain.noisy:  # Noise rejects even the smallest step, so the fit sets the widths.
            return 0.0 if self._joint else NOISY_GOAL
        if move.kind == Kind.GUIDED:
            return _GUIDED_ACCEPTANCE
        return best_acceptance(len(self._continuous) if move.kind == Kind.WALK else 1)

    def _resize_transfers(self, states: Floats) -> None:
        if any(move.kind == Kind.TRANSFER for move in self._singles):
            spread = np.maximum(states[len(states) // 2 :].std(axis=0), 0.5)
            for element, move in enumerate(_single_moves(self._chain.layout, spread)):
                if move.kind == Kind.TRANSFER:
                    move.step_size = max(1.0, min(self._singles[element].step_size, BEST_STEP))
                    self._singles[element] = move


def _single_moves(layout: Layout, widths: Floats) -> list[Move]:
    """One move for each element, in the order of the state."""
    continuous = np.flatnonzero(~layout.integers)
    walks = element_walks(continuous, widths[continuous], layout.integers, layout.angles)
    elements = [*continuous, *np.flatnonzero(layout.integers)]
    walks += integer_walks(layout, widths, redraw_categories=True)
    moves = dict(zip(elements, walks, strict=True))
    return [moves[element] for element in range(layout.size)]


def _reach(moves: list[Move]) -> float:
    """The mean squared distance that one such transition covers."""
    return (sum(m.squared_jump for m in moves) + 1e-3) / (sum(m.proposed for m in moves) + 1)
