"""Thunder takes a CPU tensor with no axes for a number, and does not broadcast it. Its gradient is then not summed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.primitives import is_elementwise, primitives
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.symbols import replaced, substituted, with_lines
from thunder_contracts.passes.state import TraceState


def _is_scalar(value: object) -> bool:
    return isinstance(value, TensorProxy) and value.ndim == 0 and value.device.type == "cpu"


def _mixes(bsym: BoundSymbol) -> bool:
    return is_elementwise(bsym) and bsym.output.ndim > 0 and any(map(_is_scalar, bsym.args))


def lines_with_scalars(trace: TraceCtx, state: TraceState) -> Iterator[BoundSymbol]:
    gradients = Gradients(trace)
    for bsym in trace.bound_symbols if _compilation.differentiates() else ():
        scalars = list(filter(_is_scalar, bsym.flat_proxy_args))
        if scalars and gradients.reach(scalars) and any(map(_mixes, primitives(bsym))):
            yield bsym
        gradients.follow([bsym])


def broadcast_scalars(trace: TraceCtx, state: TraceState) -> TraceCtx:
    def lines_for(bsym: BoundSymbol) -> list[BoundSymbol] | None:
        def broadcast(scalar: TensorProxy) -> TensorProxy:
            moved = scalar if scalar.device == bsym.output.device else prims.device_put(scalar, bsym.output.device)
            other = next(tensor for tensor in tensors_in(bsym.args) if tensor.ndim)
            return prims.broadcast_in_dim(moved, other.shape, ())

        def call(*args: Any) -> Any:
            return bsym.sym(*(broadcast(arg) if _is_scalar(arg) else arg for arg in args))

        return replaced(trace, bsym, call) if _mixes(bsym) else None

    chosen = set(map(id, lines_with_scalars(trace, state)))
    return with_lines(
        trace, (line for b in trace.bound_symbols for line in (substituted([b], lines_for) if id(b) in chosen else [b]))
    )
