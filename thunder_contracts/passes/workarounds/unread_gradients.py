"""Thunder asserts that a backward empties its list of gradients. One that reads none, as for an empty batch, fails."""

from __future__ import annotations

from thunder.core.proxies import CollectionProxy
from thunder.core.trace import TraceCtx, tracectx
from thunder.executors.pythonex import clear_mutable_collection

from thunder_contracts.analysis.plan import direction_of
from thunder_contracts.ir.symbols import with_lines
from thunder_contracts.passes.state import TraceState


def release_unread_gradients(trace: TraceCtx, state: TraceState) -> TraceCtx:
    read = (arg.name for bsym in trace.bound_symbols for arg in bsym.flat_proxy_args)
    if direction_of(trace) == "forward" or "cotangents" in read:
        return trace
    with tracectx(TraceCtx()):  # The backward trace has given that name away.
        gradients = CollectionProxy([], name="cotangents")
    release = clear_mutable_collection.bind(gradients, output=None)
    return with_lines(trace, [release, *trace.bound_symbols])
