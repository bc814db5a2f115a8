"""Keep `Tensor.view` working inside a fusion, where no fix-up can be put before it."""

from __future__ import annotations

from collections.abc import Sequence

import thunder.torch as ltorch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceProvenance, from_trace
from thunder.extend import Executor, FusionExecutor

from thunder_contracts import _compat
from thunder_contracts.registry import declares_writes


def relax_fused_views(trace: TraceCtx, executors: Sequence[Executor]) -> TraceCtx:
    """Turn each `view` that a fusion would run as it is into a `reshape`, if no write could tell them apart.

    A view fails if an executor gave its input another layout than eager's.
    """
    fusers = [executor for executor in executors if isinstance(executor, FusionExecutor)]

    def is_fused_view(bsym: BoundSymbol) -> bool:
        return bsym.sym in (ltorch.view, ltorch.view_as) and any(fuser.can_execute(bsym) for fuser in fusers)

    bsyms = trace.bound_symbols
    if not any(map(is_fused_view, bsyms)) or any(map(_compat.is_in_place, bsyms)):
        return trace
    if any(map(declares_writes, executors)):
        return trace

    def relaxed(bsym: BoundSymbol) -> list[BoundSymbol]:
        if not is_fused_view(bsym) or not bsym.subsymbols:
            return [bsym]
        return [part for subsymbol in bsym.subsymbols for part in relaxed(subsymbol)]

    result = from_trace(trace)
    result.bound_symbols = [part for bsym in bsyms for part in relaxed(bsym)]
    result.set_provenance(TraceProvenance("Contracts: views in fusions may copy"))
    return result
