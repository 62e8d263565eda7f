"""A full convolution that uses vector instructions, for time series written without a loop.

PyTensor's own reads one operand backwards, which LLVM runs one number at a time.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor.signal.conv import Convolve1d

from pymc_mhext.arrays import Floats


class _FullConvolution(Op):
    __props__ = ()

    def make_node(self, first: Variable, second: Variable) -> Apply:
        return Apply(self, [first, second], [pt.dvector()])

    def do_constant_folding(self, graph: FunctionGraph, node: Apply) -> bool:
        return False

    def perform(self, *args: Any) -> None:
        raise NotImplementedError("This operation exists only in compiled graphs.")


@register_funcify_and_cache_key(_FullConvolution)
def _compile(op: _FullConvolution, node: Apply, **kwargs: Any) -> tuple[Any, str]:
    def convolve(first: Floats, second: Floats) -> Floats:
        short, long = np.ascontiguousarray(first), np.ascontiguousarray(second)
        if len(short) > len(long):
            short, long = long, short
        result = np.zeros(len(short) + len(long) - 1)
        for i in range(len(short)):
            weight, window = short[i], result[i:]
            for j in range(len(long)):
                window[j] += weight * long[j]
        return result

    return numba_njit(convolve), "mhext_full_convolution"


@node_rewriter([Convolve1d])
def _use_full_convolution(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    first, second, full = node.inputs
    full = pt.get_underlying_scalar_constant_value(full, raise_not_constant=False)
    if isinstance(full, Variable) or not full or not first.dtype == second.dtype == "float64":
        return None
    return [pt.specify_shape(_FullConvolution()(first, second), node.outputs[0].type.shape)]


CONVOLUTION_REWRITE = (in2out(_use_full_convolution, name="mhext_full_convolution"), 99)
