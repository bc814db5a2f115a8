"""Have an executable trace compute its sizes that vary."""

from __future__ import annotations

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace, tracectx

from thunder_contracts._compat import execution as _execution
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.liveness import free_after_last_use
from thunder_contracts.ir.primitives import free_proxies
from thunder_contracts.ir.variables import Variables, stands_for_a_size, with_symbolic_shape
from thunder_contracts.state import TraceState


def compute_sizes(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Return `trace` with one call that computes all sizes from the symbols, and with its results in their place."""
    if state.symbols is None or not (symbols := list(state.symbols.used.values())):
        return trace
    variables, result = Variables(state.symbols, symbols), from_trace(trace)

    def with_variables(bsym: BoundSymbol) -> BoundSymbol:
        if not bsym.sym.is_fusion:
            return variables.swapped(bsym)
        contract = state.contract_of(bsym.sym)
        if not (contract and contract.computes_sizes):
            bsym = variables.swapped(_thunder.rebound(bsym, args=tuple(map(with_symbolic_shape, bsym.args))), True)
        numbers = {p.name: p for p in (*symbols, *filter(stands_for_a_size, free_proxies(bsym.subsymbols)))}
        args = *(arg for arg in bsym.args if arg.name not in numbers), *numbers.values()
        return _execution.fused_again(_thunder.rebound(bsym, args=args), list(bsym.subsymbols))

    with tracectx(result):
        bsyms = list(map(with_variables, trace.bound_symbols))
    start = next(
        at for at, bsym in enumerate(bsyms) if any(map(stands_for_a_size, _read_by(bsym))) or bsym is bsyms[-1]
    )
    bsyms[start:start] = variables.definition()
    names = {p.name for bsym in bsyms for p in bsym.flat_proxy_outs if stands_for_a_size(p)}
    result.bound_symbols = free_after_last_use(bsyms, names)
    return result


def _read_by(bsym: BoundSymbol) -> list[object]:
    return [] if bsym.sym.executor is None else list(bsym.flat_proxy_args)
