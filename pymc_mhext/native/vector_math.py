"""Versions of ``exp`` and ``log`` that the compiler can run on several rows of data at once.

Numba calls the C library for these, one number at a time, and they are most of the cost of a
likelihood with many rows. These have no calls and no branches, so LLVM turns a loop over them into
vector instructions. They agree with NumPy to a few units in the last place.
"""

import math
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numba import njit, types
from numba.extending import intrinsic
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.scalar import basic as scalar
from pytensor.scalar.math import GammaLn, Sigmoid, Softplus
from pytensor.tensor.elemwise import Elemwise
from scipy.special import gammaln

from pymc_mhext.arrays import Floats
from pymc_mhext.native.cache import stamp

_STAMP = stamp(__file__)
_FEWEST = 16  # With fewer elements than this, the C library is as fast.
_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_ROUNDER = 1.5 * 2.0**52  # Adding it leaves the nearest integer in the low bits.
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / n for n in range(21, 1, -2))
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_ONE_BITS = int(np.float64(1.0).view(np.int64))
_ROUNDER_BITS = int(np.float64(_ROUNDER).view(np.int64))
_LOG_GAMMAS = gammaln(np.arange(2048.0))

# No `fastmath`: reordering the arithmetic would undo the rounding tricks.
_exact = njit(error_model="numpy", forceinline=True, fastmath=False, no_cfunc_wrapper=True)


@intrinsic
def _reinterpret(typing: Any, value: Any) -> Any:
    """The same 64 bits as an integer if they were a float, and the other way round."""
    result = types.int64 if value == types.float64 else types.float64

    def generate(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], target.get_value_type(result))

    return result(value), generate


@intrinsic
def _multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(target: Any, builder: Any, signature: Any, values: Any) -> Any:
        product = builder.fmul(values[0], values[1], flags=["contract"])
        return builder.fadd(product, values[2], flags=["contract"])

    return types.float64(a, b, c), generate


@_exact
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Horner's rule on the odd and the even powers apart, so that the two run side by side."""
    odd, even = coefficients[0], coefficients[1]
    for i in range(2, len(coefficients), 2):
        odd = _multiply_add(odd, x * x, coefficients[i])
        even = _multiply_add(even, x * x, coefficients[i + 1])
    return _multiply_add(odd, x, even)


@_exact
def exp(x: float) -> float:
    """Write x as k log 2 + r, sum the series for exp(r), and put k in the exponent."""
    bounded = -746.0 if x < -746.0 else 710.0 if x > 710.0 else x
    shifted = _multiply_add(bounded, 1 / math.log(2), _ROUNDER)
    k = shifted - _ROUNDER
    r = _multiply_add(k, -_LN2_LOW, _multiply_add(k, -_LN2_HIGH, bounded))
    series = _polynomial(_EXP_SERIES, r)
    # Two factors, because 2**k itself may overflow or be subnormal when the product is not.
    biased = _reinterpret(shifted) - _ROUNDER_BITS + 2046
    half = (biased & 0xFFFF) >> 1
    return series * _reinterpret(half << 52) * _reinterpret((biased - half) << 52)


@_exact
def _log_near_one(excess: float) -> float:
    """log(1 + excess) from the series for atanh, for 1 + excess between 0.7 and 1.42."""
    s = excess / (2.0 + excess)
    series = _polynomial(_ATANH_SERIES, s * s)
    return _multiply_add(s, _multiply_add(series, s * s, -excess), excess)


@_exact
def log(x: float) -> float:
    """Write x as 2**k m with m near one."""
    subnormal = x < 2.0**-1022
    bits = _reinterpret(x * 2.0**54 if subnormal else x) + (_ONE_BITS - _SQRT_HALF_BITS)
    k = _reinterpret(((bits >> 52) & 0x7FF) + _ROUNDER_BITS) - _ROUNDER
    k -= 1077.0 if subnormal else 1023.0
    m = _reinterpret((bits & (2**52 - 1)) + _SQRT_HALF_BITS)
    value = _multiply_add(k, _LN2_HIGH, _multiply_add(k, _LN2_LOW, _log_near_one(m - 1.0)))
    special = -np.inf if x == 0.0 else np.nan if x < 0.0 else x
    return value if (x > 0.0) & (x < np.inf) else special


@_exact
def log1p(x: float) -> float:
    """The second term restores what rounding 1 + x lost."""
    rounded = 1.0 + x
    lost = (x - (rounded - 1.0)) / rounded
    return log(rounded) + (lost if (rounded > 0.0) & (rounded < np.inf) else 0.0)


@_exact
def softplus_excess(x: float) -> float:
    """log(1 + exp(-|x|)), by which softplus exceeds max(x, 0)."""
    small = exp(-abs(x))
    halve = small > math.sqrt(2) - 1
    return _log_near_one((small - 1.0) * 0.5 if halve else small) + (math.log(2) if halve else 0.0)


@_exact
def log_gamma(x: float) -> float:
    """Of a whole number, as in the density of a latent count. Most are in a table."""
    return _LOG_GAMMAS[int(max(x, 0.0))] if x < len(_LOG_GAMMAS) else math.lgamma(x)


FUNCTIONS = {f.__name__: f for f in (exp, log, log1p, softplus_excess, log_gamma)}
_IN_NUMPY: dict[str, Any] = {"exp": np.exp, "log": np.log, "log1p": np.log1p}
_IN_NUMPY["log_gamma"] = gammaln
_IN_NUMPY["softplus_excess"] = lambda x: np.log1p(np.exp(-abs(x)))


class _Map(Op):
    """One of the functions above, in a loop of its own: fused with others, it is not inlined."""

    __props__ = ("function",)

    def __init__(self, function: str) -> None:
        self.function = function

    def make_node(self, x: Variable) -> Apply:
        return Apply(self, [x], [x.type()])

    def infer_shape(self, node: Apply, shapes: Any) -> Any:
        return shapes

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        """For the inside of an operation that runs in Python, such as a root finder."""
        with np.errstate(all="ignore"):
            outputs[0][0] = _IN_NUMPY[self.function](inputs[0])


@register_funcify_and_cache_key(_Map)
def _compile(op: _Map, node: Apply, **kwargs: Any) -> tuple[Any, str]:
    function = FUNCTIONS[op.function]

    def apply(x: Floats) -> Floats:
        values = np.ascontiguousarray(x).reshape(x.size)
        result = np.empty(x.size)
        for i in range(x.size):
            result[i] = function(values[i])
        return result.reshape(x.shape)

    return numba_njit(apply, fastmath=False), f"{op.function}_{_STAMP}"


@node_rewriter([Elemwise])
def _use_vector_math(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    x = node.inputs[0]
    if None not in x.type.shape and math.prod(x.type.shape) < _FEWEST:
        return None
    if x.dtype == "int64" and isinstance(node.op.scalar_op, GammaLn):
        return [_Map("log_gamma")(x.astype("float64"))]
    if x.dtype != "float64":
        return None
    match node.op.scalar_op:
        case scalar.Exp() | scalar.Log() | scalar.Log1p():
            return [_Map(node.op.scalar_op.name)(x)]
        case Sigmoid():
            return [1.0 / (1.0 + _Map("exp")(-x))]
        case Softplus():
            # A Bernoulli likelihood needs this for x and for -x, and they share the costly part.
            unsigned = x.owner.inputs[0] if _is(x, scalar.Neg) else x
            return [pt.maximum(x, 0.0) + _Map("softplus_excess")(unsigned)]
    return None


@node_rewriter([pt.le])
def _skip_sigmoid_bound(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """PyMC checks that p = sigmoid(x) is at most one, which holds for every number x."""
    p, bound = node.inputs
    if _is(p, Sigmoid) and isinstance(bound, Constant) and np.all(bound.data == 1):
        return [pt.le(p.owner.inputs[0], pt.full_like(bound, np.inf, dtype="float64"))]
    return None


def _is(x: Variable, kind: type) -> bool:
    return x.owner is not None and isinstance(getattr(x.owner.op, "scalar_op", None), kind)


# The second runs after the rewrites that stabilise `exp` and `log`, and before loops are fused.
VECTOR_REWRITES = (
    (in2out(_skip_sigmoid_bound, name="mhext_skip_sigmoid_bound"), 1.9),
    (in2out(_use_vector_math, name="mhext_vector_math"), 48.4),
)
