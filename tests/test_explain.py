import math
import pickle
import re

import numpy as np
import pytest
from reader_runs import gamma_run, made_up, two_step_run

import pymc_mhext as mh
from pymc_mhext.stats import Reason


def words(explanation):
    return " ".join(explanation.split())


def printed(explanation, symbol):
    return float(re.search(rf"  {re.escape(symbol)} = ([-+.e\d]+)$", explanation, re.M)[1])


def test_a_student_can_redo_it_from_the_printed_numbers():
    table = mh.transitions(gamma_run()).query("chain == 1 and candidate_theta > 0.1")[:30]
    for row in table.itertuples():
        text = mh.explain(gamma_run(), 1, row.draw)
        p_x, p_y, forward, back = (printed(text, s) for s in ("p(x)", "p(y)", "q(y|x)", "q(x|y)"))
        ratio = p_y * back / (p_x * forward)
        assert ratio == pytest.approx(math.exp(row.log_ratio), rel=1e-3)
        assert ratio == pytest.approx(printed(text, "r"), rel=1e-3)
        assert f"theta = {row.candidate_theta:.6g}" in text
        assert f"{row.u:.5g}" in text
        assert ("Accepted" in text) == row.accepted != ("Rejected" in text)


def test_it_says_when_the_correction_changed_the_outcome():
    table = mh.transitions(gamma_run()).query("chain == 0")
    changed = (table.u < np.exp(table.logp_candidate - table.logp_current)) != table.accepted
    for (was_changed, accepted), rows in table.groupby([changed, "accepted"]):
        text = words(mh.explain(gamma_run(), draw=rows.draw.iloc[0]))
        assert ("changed the outcome" in text) == was_changed
        assert ("would have been rejected" in text) == (was_changed and accepted)
        assert "cancels" not in text
    assert changed.any()


def test_each_transition_of_a_draw_shows_its_own_variables():
    first, second, _ = re.split(r"\n\n(?=Chain)", mh.explain(two_step_run(), 0, 3))
    assert "k = " in first
    assert "beta" not in first
    assert "beta[1] = " in second
    assert "transition 2 of 3" in second
    assert "correction cancels" in words(second)


@pytest.mark.parametrize(
    ("reason", "numbers", "phrase"),
    [
        (Reason.NONE, {}, "no transition"),
        (Reason.SAME_STATE, {}, "nothing to decide"),
        (Reason.ZERO_DENSITY, {"logp_candidate": -np.inf}, "outside the support"),
        (Reason.NAN_DENSITY, {"logp_candidate": np.nan}, "NaN"),
        (Reason.REJECTED, {"logq_reverse": -np.inf, "log_hastings": -np.inf}, "never return"),
        (Reason.ACCEPTED, {"logp_current": -5000, "log_ratio": 5000}, "5000.00000"),
    ],
)
def test_unusual_transitions(reason, numbers, phrase):
    assert phrase in words(mh.explain(made_up([reason], **numbers)))


def test_it_shows_itself_and_keeps_names_as_text():
    explanation = mh.explain(made_up([Reason.ACCEPTED], name="<b>&"))
    assert repr(explanation) == str(explanation)
    assert "&lt;b&gt;&amp; = 1" in pickle.loads(pickle.dumps(explanation))._repr_html_()


def test_draws_are_found_by_label():
    thinned = gamma_run().sel(draw=slice(50, None, 10))
    assert mh.explain(thinned, 1, 70) == mh.explain(gamma_run(), 1, 70)
    with pytest.raises(ValueError, match=r"draw=0 is out of range.*50, 60, 70, \.\.\., 1990"):
        mh.explain(thinned, draw=0)
    assert mh.explain(thinned) == mh.explain(thinned, 0, 50)
    with pytest.raises(ValueError, match="chain=2 is out of range"):
        mh.explain(thinned, chain=2)
    with pytest.raises(TypeError, match="draw must be an integer"):
        mh.explain(thinned, draw="50")


def test_a_tuning_draw():
    row = mh.transitions(gamma_run(), tuning=True).iloc[4]
    text = mh.explain(gamma_run(), draw=4, tuning=True)
    assert "tuning draw 4" in text
    assert f"{row.candidate_theta:.6g}" in text
