"""One draw's transitions as a calculation that can be redone by hand."""

import html
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import xarray as xr

from pymc_mhext import stats
from pymc_mhext.diagnostics.runs import find_group, find_label
from pymc_mhext.diagnostics.transitions import decided_by_correction, recorded_steps, tabulate

_WIDTH = 88
_MOST_ELEMENTS = 8
_ROUNDING = 1e-12


class Line(NamedTuple):
    """One line of the working."""

    name: str
    formula: str
    value: str


class Working(NamedTuple):
    """One transition."""

    heading: str
    lines: list[Line]
    conclusion: str


class Explanation(str):
    """Text that shows itself without quotes in a terminal, and as tables in a notebook."""

    workings: Sequence[Working]

    @classmethod
    def of(cls, workings: Sequence[Working]) -> Self:
        explanation = cls("\n\n".join(map(_as_text, workings)))
        explanation.workings = workings
        return explanation

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return "".join(map(_as_html, self.workings))


def explain(
    idata: xr.DataTree, chain: int | None = None, draw: int | None = None, *, tuning: bool = False
) -> Explanation:
    """Work through the transitions of one draw, in words and numbers.

    Parameters
    ----------
    idata : DataTree
        The result of ``pm.sample``, with a step that was given ``record=True``.
    chain, draw : int, optional
        Their labels, as in ``idata.sel`` and ``transitions``. Slicing a run does not change them.
        The first of each by default.
    tuning : bool, default False
        Explain a tuning draw, which needs ``pm.sample(discard_tuned_samples=False)``.

    Returns
    -------
    Explanation
        A string, which a notebook shows as a table.

    Examples
    --------
    >>> with pm.Model():
    ...     theta = pm.Gamma("theta", alpha=11, beta=13)
    ...     idata = pm.sample(500, chains=2, cores=1, step=mh.RandomWalkMH(scale=0.6, record=True))
    >>> "Hastings" in mh.explain(idata, chain=1, draw=20)
    True
    """
    steps = recorded_steps(idata, tuning)
    statistics = steps[0].statistics
    chosen = statistics.isel(
        chain=[find_label(statistics, "chain", chain)], draw=[find_label(statistics, "draw", draw)]
    )
    steps = [replace(step, statistics=chosen) for step in steps]
    rows = tabulate(steps, find_group(idata, "posterior")).to_dict("records")
    chain, draw = chosen["chain"].item(), chosen["draw"].item()
    place = f"Chain {chain}, {'tuning ' if tuning else ''}draw {draw}"
    if not rows:
        idle = "The step made no transition in this draw: it was searching, or had finished tuning."
        return Explanation.of([Working(place, [], idle)])
    moved = {step.name: set(step.labels) for step in steps}
    workings = []
    for number, row in enumerate(rows, start=1):
        count = f", transition {number} of {len(rows)}" if len(rows) > 1 else ""
        heading = f"{place}{count}: {row['move']} move of step {row['step']}"
        lines = [*_points(row, moved[row["step"]]), *_arithmetic(row)]
        workings.append(Working(heading, lines, _conclusion(row)))
    return Explanation.of(workings)


def _points(row: Mapping[str, Any], own: set[str]) -> Iterator[Line]:
    prefix = f"{stats.CURRENT}_"
    labels = [key.removeprefix(prefix) for key in row if key.startswith(prefix)]
    labels = shown = [label for label in labels if label in own]
    if len(labels) > _MOST_ELEMENTS:
        changed = [k for k in labels if row[f"current_{k}"] != row[f"candidate_{k}"]]
        shown = (changed or labels)[:_MOST_ELEMENTS]
    rest = f", and {len(labels) - len(shown)} more" if len(shown) < len(labels) else ""
    for name, symbol, side in [("Current point", "x", "current"), ("Candidate", "y", "candidate")]:
        values = ", ".join(f"{label} = {_value(row[f'{side}_{label}'])}" for label in shown)
        yield Line(name, symbol, values + rest)


def _arithmetic(row: Mapping[str, Any]) -> Iterator[Line]:
    if row["reason"] == "same_state":
        return
    logp_x, logp_y = row["logp_current"], row["logp_candidate"]
    yield Line("Target at x", "log p(x)", _with_exp(logp_x, "p(x)"))
    yield Line("Target at y", "log p(y)", _with_exp(logp_y, "p(y)"))
    if math.isfinite(logp_y):
        hastings = _with_exp(row["log_hastings"], "q(x|y) / q(y|x)")
        yield Line("Proposal, x to y", "log q(y|x)", _with_exp(row["logq_forward"], "q(y|x)"))
        yield Line("Proposal, y to x", "log q(x|y)", _with_exp(row["logq_reverse"], "q(x|y)"))
        yield Line(
            "Target term", "T = log p(y) - log p(x)", _with_exp(logp_y - logp_x, "p(y) / p(x)")
        )
        yield Line("Hastings term", "H = log q(x|y) - log q(y|x)", hastings)
        yield Line("Ratio", "log r = T + H", _with_exp(row["log_ratio"], "r"))
    yield Line("Acceptance probability", "a = min(1, r)", f"{row['accept_prob']: .5g}")
    yield Line("Uniform draw", "u", f"{row['u']: .5g}")


def _conclusion(row: Mapping[str, Any]) -> str:
    stays = "The chain stays at x, which counts again."
    match row["reason"]:
        case "same_state":
            return f"The candidate is the current point, so there is nothing to decide. {stays}"
        case "zero_density":
            return (
                "Rejected: y is outside the support, so p(y) = 0 and r = 0, whatever the Hastings "
                f"term. {stays}"
            )
        case "nan_density":
            return (
                "Rejected: a density is NaN or infinite here, so there is no ratio. That points "
                f"to a fault in the model or the proposal. {stays}"
            )
        case "accepted":
            return f"Accepted, since u < a. The chain moves to y. {_role_of_correction(row)}"
    return f"Rejected, since u >= a. {stays} {_role_of_correction(row)}"


def _role_of_correction(row: Mapping[str, Any]) -> str:
    if abs(row["log_hastings"]) < _ROUNDING:
        cancels = "The proposal is symmetric between x and y, so the Hastings correction cancels."
        if row["logq_forward"] == 0 and row["move"].startswith("walk"):
            return f"{cancels} One declared symmetric needs no density, and logs it as 1."
        return cancels
    if row["logq_reverse"] == -math.inf:
        cause = "The proposal could never return from y to x, so the correction forbids the move."
    elif row["log_hastings"] > 0:
        cause = "The way back is likelier than the way there, so the correction favours the move."
    else:
        cause = "The way there is likelier than the way back, so the correction hinders the move."
    uncorrected = math.exp(min(0.0, row["logp_candidate"] - row["logp_current"]))
    if not decided_by_correction(row):
        return f"{cause} Without it a = {uncorrected:.5g}, with the same result."
    return (
        f"{cause} It changed the outcome: without it a = {uncorrected:.5g}, and the candidate "
        f"would have been {'rejected' if row['accepted'] else 'accepted'}."
    )


def _value(number: float) -> str:
    return str(int(number)) if abs(number) < 1e15 and number % 1 == 0 else f"{number:.6g}"


def _with_exp(logarithm: float, symbol: str) -> str:
    """A logarithm, with the number itself beside it if a calculator could show that."""
    text = f"{logarithm: .5f}" if abs(logarithm) < 1e12 else f"{logarithm: .5e}"
    if abs(logarithm) < 99 * math.log(10) or logarithm == -math.inf:
        return f"{text:<10}  {symbol} = {math.exp(logarithm):.5g}"
    return text


def _as_text(working: Working) -> str:
    lines = []
    for name, formula, value in working.lines:
        gap = " " if value[0] not in " -" else ""
        lines.append(f"  {name:<22}  {formula:<27} {gap}{value}")
    parts = [working.heading, "\n".join(lines), textwrap.fill(working.conclusion, _WIDTH)]
    return "\n\n".join(filter(None, parts))


def _as_html(working: Working) -> str:
    cell = '<td style="text-align: left; white-space: pre-wrap; font-family: {}">{}</td>'
    fonts = ("inherit", "monospace", "monospace")
    rows = "".join(
        f"<tr>{''.join(map(cell.format, fonts, map(html.escape, line), strict=True))}</tr>"
        for line in working.lines
    )
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(working.heading)}</b></p>'
        f"<table>{rows}</table><p>{html.escape(working.conclusion)}</p></div>"
    )
