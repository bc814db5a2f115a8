"""Tell autograd of the in-place operators that a fusion has taken. It may write raw memory, as nvFuser does."""

from __future__ import annotations

from functools import partial

from thunder.core.prims import PrimIDs
from thunder.core.trace import TraceCtx

from thunder_contracts.ir.symbols import bind, with_lines
from thunder_contracts.passes.state import TraceState
from thunder_contracts.record import Site
from thunder_contracts.runtime.pending import announce_write


def announce_writes(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """One line does so before anything else runs, and so stays outside every CUDA graph."""
    sites = [
        Site(planned.call, slot, planned.producers[slot], "forward")
        for planned in state.plan(trace).calls
        for slot in planned.call.written
        if planned.call.bsym.sym.is_fusion and planned.call.tensors[slot].name in state.updated_inputs
    ]
    if not sites:
        return trace
    targets, why = [site.call.tensors[site.slot] for site in sites], "A fusion is about to write to these"
    line = bind("announce", 0, partial(announce_write, sites), targets, None, why, sites[0].call.bsym)
    state.record.add_sites(line.sym.name, *sites)
    bsyms = trace.bound_symbols
    start = next(index for index, bsym in enumerate(bsyms) if bsym.sym.id is not PrimIDs.UNPACK_TRIVIAL)
    return with_lines(trace, [*bsyms[:start], line, *bsyms[start:]])
