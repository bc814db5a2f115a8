"""Which bound symbols of a trace may go into a region, and what each costs to compute again."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from thunder.core import dtypes
from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir import in_torch
from thunder_contracts.ir.in_torch import Kind
from thunder_contracts.ir.primitives import LIBRARY_CALLS, primitives
from thunder_contracts.ir.proxies import static_shape, tensors_in
from thunder_contracts.kernels.fusion import operators
from thunder_contracts.kernels.products import costs
from thunder_contracts.semantics import gradient_rules


def _ids(names: str) -> frozenset[Any]:
    return frozenset(PrimIDs[name] for name in names.split())


VIEWS = _ids("BROADCAST_IN_DIM RESHAPE SHALLOW_COPY SLICE SQUEEZE STRIDE_ORDER TRANSPOSE")
"""A reshape and a stride order copy where the strides allow no view."""
POINTWISE = _ids(
    """
    ABS ACOS ADD ASIN ATAN ATAN2 ATANH BITWISE_AND BITWISE_NOT BITWISE_OR BITWISE_XOR CAT CEIL
    CONVERT_ELEMENT_TYPE COS COSH DIV EQ ERF ERFC EXP EXP2 EXPM1 FLIP FLOOR FULL GE GT IOTA ISFINITE LE LOG LOG10 LOG1P
    LOG2 LT MAXIMUM MINIMUM MUL NE NEG PAD POW RECIPROCAL ROUND RSQRT SIN SINH SQRT SUB TAN TANH TRUNC WHERE
    """
)
PRODUCTS = LIBRARY_CALLS | {gradient_rules.convolution_backward.id, PrimIDs.EMBEDDING_BACKWARD}
"""These take and give whole tensors in memory."""
OTHERS = _ids("AMAX AMIN SUM UNIFORM VAR VAR_MEAN") | {operators.uniform.id}
TAKEN = VIEWS | POINTWISE | PRODUCTS | OTHERS
"""Indexing is not among these: Inductor wraps a negative index where torch raises. Nor are writes, or `acosh` and
`asinh`, which overflow early on the CPU."""

_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


def _is_exact(prim: BoundSymbol) -> bool:
    return not _thunder.is_inexact(prim.output)


def _prefers_padding(prim: BoundSymbol) -> bool:
    is_half = prim.output.device.type == "cuda" and prim.output.dtype.bytes == 2
    shapes = [static_shape(tensor) for tensor in tensors_in(prim.args)]
    return is_half and costs.padding_may_pay(shapes, prim.sym.id is PrimIDs.LINEAR, multiple=8, itemsize=2)


DECLINED: dict[Any, Callable[[BoundSymbol], bool]] = {
    # A zero divisor kills the process on the CPU, where torch raises. A negative exponent raises in torch alone.
    PrimIDs.DIV: _is_exact,
    PrimIDs.POW: _is_exact,
    # Inductor steps in the result's dtype, and torch in a wider one.
    PrimIDs.IOTA: lambda prim: not _is_exact(prim),
    # Inductor draws 24 bits.
    PrimIDs.UNIFORM: lambda prim: prim.output.dtype.bytes > 4,
    # torch spreads the elements by a write.
    PrimIDs.PAD: lambda prim: any(dilation for _, _, dilation in prim.args[2]),
    # The gradient is sparse.
    PrimIDs.EMBEDDING_BACKWARD: lambda prim: bool(prim.args[-1]),
    # The transform pads these, and reports the copies.
    PrimIDs.LINEAR: _prefers_padding,
    PrimIDs.MATMUL: _prefers_padding,
}
"""The calls of a primitive that stay outside."""


def takes(prim: BoundSymbol, devices: Collection[str]) -> bool:
    """Return whether Inductor gets this call of a primitive in `TAKEN`."""
    tensors = (*prim.flat_proxy_args, *prim.flat_proxy_outs)
    return (
        all(type(t) is TensorProxy and _thunder.to_torch(t.dtype) in _DTYPES for t in tensors)
        and not any(isinstance(size, Proxy) for tensor in tensors for size in _thunder.shape_of(tensor))
        and all(
            t.device == tensors[0].device and t.device.type in devices and 0 not in static_shape(t) for t in tensors
        )
        and any(isinstance(output, TensorProxy) for output in prim.flat_proxy_outs)
        and not (prim.sym.id in DECLINED and DECLINED[prim.sym.id](prim))
    )


def kinds_of(bsym: BoundSymbol) -> set[Any]:
    """Return the ids of the primitives by which `bsym` makes its tensors, and the kinds of torch's calls."""
    return {kind_in_torch(prim, prim.sym.id) for prim in primitives(bsym)}


def kind_in_torch(prim: BoundSymbol, otherwise: Any = None) -> Any:
    """Return the kind of a call that torch runs. Its gradient may sum over a broadcast."""
    if (call := in_torch.call_of(prim)) is None:
        return otherwise
    return max(call.kind, Kind.FUSIBLE) if in_torch.is_gradient(prim) else call.kind


def is_view(bsym: BoundSymbol) -> bool:
    return kinds_of(bsym) <= VIEWS


def is_free(bsym: BoundSymbol) -> bool:
    """Return whether a kernel that reads the result of `bsym` can as well read its argument, if there is one."""
    kinds = kinds_of(bsym) - VIEWS
    if kinds == {PrimIDs.CONVERT_ELEMENT_TYPE} and isinstance(bsym.output, TensorProxy):
        source = next(tensors_in(bsym.flat_args))
        is_wider = bsym.output.dtype.bytes > source.dtype.bytes
        return is_wider or (dtypes.is_boolean_dtype(source.dtype) and source.dtype != bsym.output.dtype)
    return kinds <= {PrimIDs.FULL, PrimIDs.IOTA}
