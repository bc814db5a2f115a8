"""Once a trace is final, have the cuDNN binding write outputs in the wanted order, and no unread gradient."""

from __future__ import annotations

from thunder.core.prims import PrimIDs
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.attention import operators
from thunder_contracts.ir.symbols import with_lines
from thunder_contracts.passes.state import TraceState


def set_output_orders(trace: TraceCtx, state: TraceState) -> TraceCtx:
    orders = {name: preferred.order for name, preferred in state.preferred_orders.items() if preferred.exact}
    read = {p.name for bsym in trace.bound_symbols if bsym.sym.id is not PrimIDs.DEL for p in bsym.flat_proxy_args}

    def ordered(bsym: BoundSymbol) -> BoundSymbol:
        if bsym.sym.executor is not operators.executor or "orders" not in bsym.kwargs:
            return bsym
        outputs, options = bsym.flat_outs, dict(bsym.kwargs)
        if not (options["windows"] and "mask_grad" in options):
            names = (getattr(output, "name", "") for output in outputs)
            options["orders"] = tuple(orders.get(name, order) for name, order in zip(names, options["orders"]))
        if options.get("mask_grad"):
            options["mask_grad"] = outputs[3].name in read
        return bsym if options == bsym.kwargs else _thunder.rebound(bsym, kwargs=options)

    return with_lines(trace, map(ordered, trace.bound_symbols))
