"""List, for the report, the calls that have no contract, stand in for another executor's, or were declined."""

from __future__ import annotations

from thunder.core.trace import TraceCtx

from thunder_contracts.analysis.conditions import may_hold
from thunder_contracts.passes.state import TraceState
from thunder_contracts.record import Operator


def list_operators(trace: TraceCtx, state: TraceState) -> TraceCtx:
    plan = state.plan(trace)
    for call in (planned.call for planned in plan.calls):
        symbol = call.bsym.sym
        entry = Operator(symbol.name, str(getattr(symbol.executor, "name", "")), plan.direction, call.source)
        if call.contract is None or not may_hold(call, call.contract.considers):
            state.record.uncontracted.append(entry)
        elif call.contract.rebind:
            state.record.rebinds.append(entry)
    if plan.direction == "forward":
        state.record.reroutes += state.reroutes.values()
        state.record.workarounds = state.workarounds  # Some are noted as the function runs.
    return trace
