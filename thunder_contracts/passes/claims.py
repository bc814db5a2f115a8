"""Meet the needs that an executor has of one of Thunder's symbols, before it claims a call of that symbol."""

from __future__ import annotations

from collections.abc import Iterator

import thunder.torch as ltorch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import claiming as _claiming
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.analysis import messages
from thunder_contracts.analysis.call import Call
from thunder_contracts.executors import claim_contracts
from thunder_contracts.ir.proxies import static_shape
from thunder_contracts.ir.sources import tag_lines
from thunder_contracts.ir.symbols import with_lines, with_tensors
from thunder_contracts.passes.state import TraceState


def meet_claims(trace: TraceCtx, state: TraceState) -> TraceCtx:
    return with_lines(trace, (line for bsym in trace.bound_symbols for line in _met(bsym, trace, state)))


def _met(bsym: BoundSymbol, trace: TraceCtx, state: TraceState) -> Iterator[BoundSymbol]:
    if not any(bsym.sym.name in claim_contracts(executor.name) for executor in state.executors):
        yield bsym
        return
    claimant = _claiming.claimant(bsym, state.executors, trace)
    call = Call(bsym, claim_contracts(claimant.name).get(bsym.sym.name) if claimant else None)
    if call.contract is None or not call.contract.needs:
        yield bsym
        return
    tensors = list(call.tensors)
    for demand in call.demands:
        for shape in demand.need.shapes - {static_shape(tensors[demand.slot])}:
            with _thunder.recording(trace) as views:
                tensors[demand.slot] = ltorch.expand(tensors[demand.slot], *shape)
            views[-1].header = f"{bsym.sym.name} {messages.asks(call.labels[demand.slot], demand.requirement)}"
            tag_lines(views, call.source)
            yield from views
    yield with_tensors(bsym, call.tensors, tensors, {})
