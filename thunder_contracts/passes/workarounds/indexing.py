"""Thunder differentiates `table[indices]` by `index_add`, which on a GPU rounds to half precision at every addition.

Eager takes `index_put`, which sums the rows of a repeated index in float32.
"""

from __future__ import annotations

from collections.abc import Iterator

import thunder.torch as ltorch
from thunder.core import dtypes, prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx
from thunder.core.transforms import get_grad, put_grad, register_grad

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.primitives import at_any_depth
from thunder_contracts.ir.symbols import substituted, with_lines
from thunder_contracts.passes.state import TraceState

_take = Symbol("take_as_indexing", meta=prims.take, id="thunder_contracts.take_as_indexing")


def _gradient(a: TensorProxy, index: TensorProxy, dim: int) -> TensorProxy:
    result = prims.take(a, index, dim)
    rows = ltorch.movedim(get_grad(result), dim, 0)
    zeros = prims.full((a.shape[dim], *rows.shape[1:]), 0, device=a.device, dtype=a.dtype)
    put_grad(a, ltorch.movedim(prims.index_put(zeros, (index,), rows, True), 0, dim))
    return result


register_grad(_take, _gradient)


def sum_repeated_indices_as_torch(trace: TraceCtx, state: TraceState) -> TraceCtx:
    def take(bsym: BoundSymbol) -> list[BoundSymbol] | None:
        return [_thunder.rebound(bsym, sym=_take, subsymbols=[bsym])] if bsym.sym is prims.take else None

    def indexing(bsym: BoundSymbol) -> list[BoundSymbol] | None:
        if bsym.sym is not ltorch.getitem or not _is_half_on_gpu(bsym.args[0]):
            return None
        return substituted([bsym], take)

    return with_lines(trace, substituted(trace.bound_symbols, indexing))


def differentiated_takes(trace: TraceCtx, state: TraceState) -> Iterator[BoundSymbol]:
    gradients = Gradients(trace)
    for bsym in trace.bound_symbols:
        gradients.follow([bsym])
        takes = bsym.sym is ltorch.getitem and any(part.sym is prims.take for part in at_any_depth([bsym]))
        if takes and _is_half_on_gpu(bsym.args[0]) and gradients.reach(bsym.output):
            yield bsym


def _is_half_on_gpu(tensor: TensorProxy) -> bool:
    return tensor.device.type == "cuda" and tensor.dtype in (dtypes.float16, dtypes.bfloat16)
