"""Keep each `view` out of any fusion that would run it as it is, and so fail on another layout than eager's."""

from __future__ import annotations

import thunder.torch as ltorch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.extend import FusionExecutor

from thunder_contracts._compat import claiming as _claiming
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.symbols import with_lines
from thunder_contracts.passes.state import TraceState
from thunder_contracts.registry import declares_writes


def relax_fused_views(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Make each such view a `reshape`, as autodiff does.

    If a write could tell the two apart, it goes to torch instead, where it gets a guard.
    """
    fusers = [executor for executor in state.executors if isinstance(executor, FusionExecutor)]

    def is_fused_view(bsym: BoundSymbol) -> bool:
        return bsym.sym in (ltorch.view, ltorch.view_as) and any(fuser.can_execute(bsym) for fuser in fusers)

    bsyms = trace.bound_symbols
    if not any(map(is_fused_view, bsyms)):
        return trace
    writes = any(map(_thunder.is_in_place, bsyms)) or any(map(declares_writes, state.executors))
    to_torch = writes and not _compilation.inputs_with_grad(trace)

    def relaxed(bsym: BoundSymbol) -> list[BoundSymbol]:
        if not is_fused_view(bsym) or not bsym.subsymbols:
            return [bsym]
        if to_torch:
            return [_claiming.run_by_torch(bsym)]
        return [part for subsymbol in bsym.subsymbols for part in relaxed(subsymbol)]

    return with_lines(trace, [part for bsym in bsyms for part in relaxed(bsym)])
