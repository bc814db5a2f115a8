"""Thunder passes a gradient of zeros through `detach`.

A weight then gets zeros where eager gives it None, an infinite slope before the `detach` turns them into NaN, and a
CPU tensor with no axes makes backward fail to compile.
"""

from __future__ import annotations

from thunder.core.proxies import ProxyTag
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.passes.state import TraceState


def stop_gradients_at_detach(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Mark as constant what a `detach` returns, and what is computed from that and other constants alone.

    One inside another line is left alone: it may be the result of an `autograd.Function`, which has a gradient.
    """
    marked: set[str] = set()
    for bsym in trace.bound_symbols:
        inputs = list(filter(_thunder.is_inexact, tensors_in((bsym.args, bsym.kwargs))))
        are_constant = all(ProxyTag.DETACHED_AUTOGRAD_GRAPH in tensor.tags for tensor in inputs)
        follows = bsym.sym.executor is None and are_constant and any(tensor.name in marked for tensor in inputs)
        if follows or bsym.sym.id == "torch.detach":
            for output in tensors_in(bsym.output):
                output.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
                marked.add(output.name)
    return trace
