"""Trace `torch.library` operators as this package's symbols, and keep contracts inside their backward too."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.contracts.registry import declare_from_schema, library_operators
from thunder_contracts.fixups.dispatch import Enforcer
from thunder_contracts.ir import history, in_torch, library
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.symbols import with_bsyms
from thunder_contracts.plan.plan import direction_of
from thunder_contracts.state import TraceState


def library_replacements() -> dict[Any, Callable[..., Any]]:
    """Return what to trace for each way of calling an operator."""
    table: dict[Any, Callable[..., Any]] = dict.fromkeys(_torch.OPERATOR_CALLS, _traced)
    for op in library_operators():  # Thunder may have a symbol of its own for these.
        for function in (function for function in (op, op.overloadpacket) if _torch.overload_of(function) is op):
            table |= dict.fromkeys(filter(None, (function, _thunder.symbol_for(function))), partial(_traced, op))
    return table


def _traced(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    op = _torch.overload_of(op) or op
    if symbol := op not in library_operators() and _thunder.symbol_for(op):
        return symbol(*args, **kwargs)
    if not any(True for _ in tensors_in((args, kwargs))):
        return op(*args, **kwargs)
    if (overload := _torch.overload_of(op)) is None:
        raise NotImplementedError(
            f"Thunder cannot trace torch.ops.{op}. If it is a custom operator, call one overload."
        )
    declare_from_schema(overload)
    return library.symbol_of(overload)(*args, **kwargs)


def enforce_inside_calls(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Enforce contracts inside autograd formulas and calls that torch runs: having no trace, as they dispatch."""
    backward = partial(history.run_backward, around=Enforcer(state.record, "backward", "its autograd formula").mode)
    whole = partial(in_torch.run, around=Enforcer(state.record, direction_of(trace), "a call that torch runs").mode)
    with_custom = {bsym.sym.name for bsym in trace.bound_symbols if (call := in_torch.call_of(bsym)) and call.custom}

    def enforcing(bsym: BoundSymbol) -> BoundSymbol:
        if bsym.sym.name in with_custom:
            return _thunder.with_implementation(bsym, whole)
        return _thunder.with_implementation(bsym, backward) if bsym.sym == history.backward else bsym

    return with_bsyms(trace, map(enforcing, trace.bound_symbols)) if library_operators() else trace
