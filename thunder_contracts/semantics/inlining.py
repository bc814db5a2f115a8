"""Replace some calls by their subsymbols, before an executor takes them whole."""

from __future__ import annotations

import thunder.torch as ltorch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.extend import FusionExecutor

from thunder_contracts._compat import autodiff as _autodiff
from thunder_contracts._compat import claiming as _claiming
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.registry import declares_writes
from thunder_contracts.ir.primitives import at_any_depth, draws, primitives
from thunder_contracts.ir.symbols import rewritten
from thunder_contracts.state import TraceState


def inline_as_autodiff_would(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Inline the views and dropouts that autodiff would, so that they mean the same with gradients and without."""
    fusers = [executor for executor in state.executors if isinstance(executor, FusionExecutor)]
    writes = any(map(_thunder.is_in_place, trace.bound_symbols)) or any(map(declares_writes, state.executors))

    def inlined(bsym: BoundSymbol) -> list[BoundSymbol]:
        # In a fusion, a view cannot be guarded, and fails on another layout than eager's. It decomposes to a reshape.
        is_view = bsym.sym in (ltorch.view, ltorch.view_as) and any(fuser.can_execute(bsym) for fuser in fusers)
        if not bsym.subsymbols or not (is_view or _draws_another_mask(bsym)):
            return [bsym]
        if is_view and writes and not _compilation.differentiates():  # A write could tell the two apart.
            return [_claiming.run_by_torch(bsym)]
        return [new for sub in bsym.subsymbols for new in inlined(sub)]

    return rewritten(trace, inlined)


def _draws_another_mask(bsym: BoundSymbol) -> bool:
    """Return whether torch's own dropout would run for `bsym`, where autodiff would use Thunder's.

    A reentrant checkpoint needs the same mask, with gradients and without.
    """
    drops = any(sub.sym == ltorch.dropout for sub in at_any_depth([bsym])) and any(map(draws, primitives(bsym)))
    is_whole = drops and _thunder.is_composite(bsym) and not _compilation.gets_a_backward(bsym)
    return is_whole and not _autodiff.has_grad_rule(bsym)
