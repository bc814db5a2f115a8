"""Meet the needs that an executor has of one of Thunder's symbols, before it claims a call of that symbol."""

from __future__ import annotations

import thunder.torch as ltorch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import claiming as _claiming
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.builtin import claim_contracts
from thunder_contracts.ir.proxies import static_shape
from thunder_contracts.ir.sources import tag_origins
from thunder_contracts.ir.symbols import rewritten, with_tensors
from thunder_contracts.plan import messages
from thunder_contracts.plan.call import Call
from thunder_contracts.state import TraceState


def meet_claims(trace: TraceCtx, state: TraceState) -> TraceCtx:
    names = {name for executor in state.executors for name in claim_contracts(executor.name)}
    return rewritten(trace, lambda bsym: _met(bsym, trace, state) if bsym.sym.name in names else None)


def _met(bsym: BoundSymbol, trace: TraceCtx, state: TraceState) -> list[BoundSymbol]:
    claimant = _claiming.claimant(bsym, state.executors, trace)
    call = Call(bsym, claim_contracts(claimant.name).get(bsym.sym.name) if claimant else None)
    if call.contract is None or not call.contract.needs:
        return [bsym]
    expansions, tensors = [], list(call.tensors)
    for demand in call.demands:
        for shape in demand.need.shapes - {static_shape(tensors[demand.slot])}:
            with _thunder.recording(trace) as views:
                tensors[demand.slot] = ltorch.expand(tensors[demand.slot], *shape)
            views[-1].header = f"{bsym.sym.name} {messages.asks(call.labels[demand.slot], demand.requirement)}"
            tag_origins(views, call.source)
            expansions += views
    return [*expansions, with_tensors(bsym, call.tensors, tensors, {})]
