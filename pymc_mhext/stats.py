"""What a step stores in ``sample_stats``. The steps write this schema and the readers rely on it.

Saved runs must open in every later release: add codes and columns at the end, and never renumber.
"""

from enum import IntEnum, IntFlag

# Each statistic is named `<step>_<suffix>`.
ACCEPTANCE = "acceptance"
LOG_HASTINGS = "log_hastings"
MOVES = "moves"
WEIGHTS = "weights"
TRANSITIONS = "transitions"
CURRENT = "current"  # Followed by `_<variable>`.
CANDIDATE = "candidate"
STILLNESS = "stillness"  # Followed by `_<variable>`, for each integer variable.
WARMUP = "warmup"


def stat_name(step: str, *parts: str) -> str:
    """The name in ``sample_stats`` of one of a step's statistics."""
    return "_".join([step, *parts])


class Kind(IntEnum):
    """The kinds of move."""

    INDEPENDENCE = 0
    WALK = 1
    GUIDED = 2
    ELEMENT = 3
    TRANSFER = 4
    SCALING = 5
    JUMP = 6
    GIBBS = 7
    BLOCK = 8
    FLIP = 9
    SWAP = 10


class Reason(IntEnum):
    """Why a transition ended as it did."""

    NONE = 0  # The row is padding: this draw made fewer transitions.
    ACCEPTED = 1
    REJECTED = 2
    ZERO_DENSITY = 3
    NAN_DENSITY = 4
    SAME_STATE = 5


class Column(IntEnum):
    """The columns of ``<step>_transitions``, which has one row for each transition of a draw."""

    REASON = 0
    KIND = 1
    LOGP_CURRENT = 2
    LOGP_CANDIDATE = 3
    LOGQ_FORWARD = 4
    LOGQ_REVERSE = 5
    LOG_HASTINGS = 6
    LOG_RATIO = 7
    ACCEPT_PROB = 8
    U = 9
    STEP_ORDER = 10  # The step's place in the list given to `pm.sample`.
    MOVE = 11  # The move's row in `<step>_moves`.


class Tally(IntEnum):
    """The columns of ``<step>_moves``, with a row for each kind of move, or each in a list."""

    KIND = 0
    PROPOSED = 1  # Candidates that differ from the current state.
    ACCEPTED = 2
    NAN = 3
    DIMENSION = 4  # How many elements one such move changes.
    WIDTH = 5  # The geometric mean of a fixed normal walk's standard deviations, or else NaN.


class Weight(IntEnum):
    """The elements of ``<step>_weights``, on the weights p / q of independence candidates."""

    COUNT = 0
    LOG_SUM = 1
    LOG_LARGEST = 2
    LOGQ_OF_LARGEST = 3  # In the space where the proposal is drawn.
    EVIDENCE = 4
    LOG_OF_STATE = 5  # The state's own weight when the last was drawn. Older runs lack it.


class Stillness(IntEnum):
    """What a test found of the elements of an integer variable that were not moving."""

    UNKNOWN = 0  # They moved, or have not been tested, or the test could not tell.
    CERTAIN = 1
    STUCK = 2  # Plus the flat index of the element that is stuck.


class Warmup(IntEnum):
    """The elements of ``<step>_warmup``, on what a step that learns found out while tuning."""

    UNSETTLED = 0  # The flags below.
    MODES = 1  # How many the search found. Zero if there was no search.
    MISSED_SHARE = 2  # The share of the prior's starts that could lead to a mode it missed, or NaN.
    CONSTANT_ERROR = 3  # The standard error of a screened proposal's log constant, or else zero.


class Unsettled(IntFlag):
    """What a warm-up could not settle."""

    UNTUNED = 1  # There were no tuning draws.
    IMPROPER = 2
    TUNE_TOO_SHORT = 4  # `tune` ran out before the chain mixed.
    CALLS_TOO_FEW = 8  # `max_tuning_calls` ran out before the chain mixed.
    SEARCH_CUT_SHORT = 16  # `max_tuning_calls` ended the search for modes.
    MODES_LEFT = 32  # The search's own budget ended it while it was still finding new modes.
    CONFINED = 64  # Integers obey a constraint, and the moves may reach only some of its solutions.


class Evidence(IntEnum):
    """Whether the mean weight estimates the evidence, and if not, why not."""

    VALID = 0
    PARTIAL_STEP = 1
    IMPROPER_PRIOR = 2
    UNNORMALISED_PRIOR = 3  # A transform restricts the prior, or its density is the user's own.
    UNNORMALISED_PROPOSAL = 4
