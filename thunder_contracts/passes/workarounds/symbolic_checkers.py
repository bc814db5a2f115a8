"""A checker that reads a symbolic size adds a line to the trace, for a tensor that autodiff has since renamed.

One of a fusion executor, which runs with no trace, raises. So do those that take `numel` for a number.
"""

from __future__ import annotations

from functools import partial

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.extend import Executor, FusionExecutor, get_always_executors

from thunder_contracts._compat import claiming as _claiming
from thunder_contracts.passes.state import TraceState


def keep_checkers_out_of_the_trace(trace: TraceCtx, state: TraceState) -> TraceCtx:
    if state.symbolic:
        chosen = [ex for ex in state.executors if ex not in get_always_executors()]
        state.executors = [
            _claiming.with_veto(ex, partial(_checker_fails, ex)) if ex in chosen else ex for ex in state.executors
        ]
        _claiming.use_executors(state.executors)
    return trace


def _checker_fails(executor: Executor, bsym: BoundSymbol) -> bool:
    try:
        return isinstance(executor, FusionExecutor) and not executor.can_execute(bsym)
    except TypeError:
        return True
