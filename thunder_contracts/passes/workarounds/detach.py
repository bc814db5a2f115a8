"""Thunder passes a gradient of zeros through `detach`.

A weight then gets zeros where eager gives it None, an infinite slope before the `detach` turns them into NaN, and a
CPU tensor with no axes makes backward fail to compile.
"""

from __future__ import annotations

from thunder.core.proxies import ProxyTag
from thunder.core.trace import TraceCtx

from thunder_contracts.passes.state import TraceState


def stop_gradients_at_detach(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """One inside another line is left alone: it may be the result of an `autograd.Function`, which has a gradient."""
    for bsym in trace.bound_symbols:
        if bsym.sym.id == "torch.detach":
            bsym.output.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
    return trace
