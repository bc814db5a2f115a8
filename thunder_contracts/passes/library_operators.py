"""Trace `torch.library` operators as this package's symbols, and keep contracts inside their backward too."""

from __future__ import annotations

from functools import partial
from typing import Any

from thunder.core.proxies import ProxyTag
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.ir import library
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.symbols import with_lines
from thunder_contracts.passes.state import TraceState
from thunder_contracts.registry import declare_from_schema, library_operators
from thunder_contracts.runtime.dispatch import Enforcer


def trace_library_operators() -> None:
    for call in _torch.OPERATOR_CALLS:
        _compilation.trace_instead(call, _traced)
    for op in library_operators():  # Thunder may have a symbol of its own for these.
        for function in (function for function in (op, op.overloadpacket) if _torch.overload_of(function) is op):
            for spelling in filter(None, (function, _thunder.symbol_for(function))):
                _compilation.trace_instead(spelling, partial(_traced, op))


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


def detach_constant_calls(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Thunder applies a gradient rule even to a call that no gradient reaches."""
    if any(bsym.sym.executor is library.executor for bsym in trace.bound_symbols):
        gradients = Gradients(trace)
        for bsym in trace.bound_symbols:
            if bsym.sym.executor is library.executor and not gradients.reach(bsym.flat_proxy_args):
                for output in tensors_in([bsym.output]):
                    output.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
            gradients.follow([bsym])
    return trace


def enforce_inside_backward(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """An autograd formula is no trace, so the operators that it calls are met as torch dispatches them."""
    run = partial(library.run_backward, around=Enforcer(state.record).mode)

    def enforcing(bsym: BoundSymbol) -> BoundSymbol:
        return _thunder.with_implementation(bsym, run) if bsym.sym == library.backward else bsym

    return with_lines(trace, map(enforcing, trace.bound_symbols))
