"""Tell autograd of the in-place operators that a fusion has taken. It may write raw memory, as nvFuser does."""

from __future__ import annotations

import torch
from thunder.core.prims import PrimIDs
from thunder.core.trace import TraceCtx

from thunder_contracts.ir.symbols import bind, with_lines
from thunder_contracts.passes.state import TraceState


def _announce(*targets: torch.Tensor) -> None:
    torch.autograd.graph.increment_version(targets)


def announce_writes(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """One line does so before anything else runs, and so stays outside every CUDA graph."""
    writes = [
        (planned.call.bsym, planned.call.tensors[slot])
        for planned in state.plan(trace).calls
        for slot in planned.call.written
        if planned.call.bsym.sym.is_fusion and planned.call.tensors[slot].name in state.updated_inputs
    ]
    if not writes:
        return trace
    fusions, targets = zip(*writes)
    line = bind("announce", 0, _announce, targets, None, "A fusion is about to write to these", fusions[0])
    bsyms = trace.bound_symbols
    start = next(index for index, bsym in enumerate(bsyms) if bsym.sym.id is not PrimIDs.UNPACK_TRIVIAL)
    return with_lines(trace, [*bsyms[:start], line, *bsyms[start:]])
