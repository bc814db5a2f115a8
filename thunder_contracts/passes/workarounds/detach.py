"""Thunder passes a gradient of zeros through `detach`.

A weight then gets zeros where eager gives it None, an infinite slope before the `detach` turns them into NaN, and a
CPU tensor with no axes makes backward fail to compile.
"""

from __future__ import annotations

from thunder.core.proxies import ProxyTag
from thunder.core.trace import TraceCtx

from thunder_contracts.ir.primitives import at_any_depth
from thunder_contracts.passes.state import TraceState


def stop_gradients_at_detach(trace: TraceCtx, state: TraceState) -> TraceCtx:
    for bsym in at_any_depth(trace.bound_symbols):
        if bsym.sym.id == "torch.detach":
            bsym.output.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
    return trace
