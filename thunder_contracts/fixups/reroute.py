"""Keep from each executor the calls that its contracts decline.

The compilation gets a copy of that executor, which says that it cannot run them. So Thunder itself picks the next one,
for forward and backward together, and also for calls that only autodiff or a decomposition makes.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol, BoundSymbolTag
from thunder.core.trace import TraceCtx
from thunder.extend import Executor, FusionExecutor, get_always_executors

from thunder_contracts._compat import autodiff as _autodiff
from thunder_contracts._compat import claiming as _claiming
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.builtin import claim_contracts
from thunder_contracts.contracts.registry import declares_declines
from thunder_contracts.ir.primitives import at_any_depth
from thunder_contracts.ir.proxies import at_first_sizes
from thunder_contracts.ir.sizes import UndecidedError, if_undecided, varies
from thunder_contracts.ir.sources import Origin, source_of
from thunder_contracts.ir.symbols import replaced, rewritten
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.conditions import declined_because, may_hold
from thunder_contracts.plan.plan import Direction
from thunder_contracts.report.record import Reroute
from thunder_contracts.state import TraceState

Declined = tuple[str, str] | None
"""The name of what declines a call, and its reason. That is empty if the contract does not consider the call."""


def decline_symbols(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Apply the contracts that executors have for Thunder's symbols. They decide by the sizes that were traced."""
    names = {bsym.sym.name for bsym in at_any_depth(trace.bound_symbols)}
    names |= {"pad"} if "slice_prim" in names else set()  # Its gradient.
    chosen = [executor for executor in state.executors if names & claim_contracts(str(executor.name)).keys()]
    if state.symbols:
        state.executors = [
            executor
            if executor in get_always_executors()
            else _claiming.with_checker(executor, partial(_takes, executor))
            for executor in state.executors
        ]
        _claiming.use_executors(state.executors)
        chosen = [executor for executor in state.executors if executor in chosen]
    _install(state, chosen, _symbol_declined)
    return trace


def decline_operators(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Apply the contracts of the operators with which an executor would run a call."""
    chosen = list(filter(declares_declines, state.executors))
    trains = bool(_compilation.inputs_with_grad(trace))
    _install(state, chosen, partial(_operators_declined, state, trains))

    def replacement(bsym: BoundSymbol) -> list[BoundSymbol]:
        # The program calls this operator by name, so Thunder will ask no other executor.
        declined = _first_declined(state, trains, bsym.sym.executor, bsym) if bsym.sym.executor in chosen else None
        other_way = _other_way(trace, bsym) if declined else []
        if declined and other_way:
            _record(state, bsym.sym.executor, bsym, declined, other_way[-1])
        return other_way if other_way and state.options.mode != "audit" else [bsym]

    return rewritten(trace, replacement)


def _install(state: TraceState, chosen: list[Executor], judge: Callable[[Executor, BoundSymbol], Declined]) -> None:
    def veto(executor: Executor, bsym: BoundSymbol) -> bool:
        if (declined := judge(executor, bsym)) and declined[1]:
            _record(state, executor, bsym, declined, bsym)
        return declined is not None and state.options.mode != "audit"

    if chosen:
        state.executors = [
            _claiming.with_veto(ex, partial(veto, ex), partial(_description, state, ex)) if ex in chosen else ex
            for ex in state.executors
        ]
        _claiming.use_executors(state.executors)


def _description(state: TraceState, executor: Executor, bsym: BoundSymbol) -> str | None:
    """Return all that a known checker reads of a call. cuDNN's builds two graphs each time that it is asked."""
    if (state.symbolic and not state.symbols) or bsym.sym.name not in claim_contracts(str(executor.name)):
        return None

    def described(leaf: object) -> object:
        if isinstance(leaf, TensorProxy):
            return type(leaf), _thunder.shape_of(leaf), leaf.dtype, leaf.device, leaf.requires_grad
        return leaf

    return repr((bsym.sym.id, tree_map(described, (bsym.args, bsym.kwargs))))


def _takes(executor: Executor, bsym: BoundSymbol) -> bool:
    """Ask an executor's checker, which may raise on a size that varies. What it asks of one becomes a guard.

    A fusion's checker gets no guards, since it would fix each size that it reads.
    """
    if bsym.sym.id not in executor.implmap or not varies((bsym.args, bsym.kwargs)):
        return executor.can_execute(bsym)
    claims = claim_contracts(str(executor.name))
    if (contract := claims.get(bsym.sym.name) or claims.get(None)) and contract.checks_sizes != "that vary":
        args, kwargs = at_first_sizes((bsym.args, bsym.kwargs))
        return contract.checks_sizes == "as traced" and executor.can_execute(
            _thunder.rebound(bsym, args=args, kwargs=kwargs)
        )
    with (
        suppress(UndecidedError, TypeError),
        if_undecided("unequal" if isinstance(executor, FusionExecutor) else "guard"),
    ):
        return executor.can_execute(bsym)
    return False


def _symbol_declined(executor: Executor, bsym: BoundSymbol) -> Declined:
    call = Call(bsym, claim_contracts(str(executor.name)).get(bsym.sym.name))
    if call.contract and not may_hold(call, call.contract.considers):
        return (bsym.sym.name, "") if call.contract.takes_only_considered else None
    return (bsym.sym.name, reason) if (reason := declined_because(call)) else None


def _operators_declined(state: TraceState, trains: bool, executor: Executor, bsym: BoundSymbol) -> Declined:
    if bsym.sym.executor is not None or not executor.can_execute(bsym):
        return None
    return _first_declined(state, trains, executor, bsym)


def _first_declined(state: TraceState, trains: bool, executor: Executor, bsym: BoundSymbol) -> Declined:
    """Return the first of the executor's operators for `bsym` that declines. What it asks of a size becomes a guard."""
    implementation = executor.implmap.get(bsym.sym.id)
    if isinstance(executor, FusionExecutor):
        bsyms = [_thunder.with_executor(bsym, executor)]
    elif implementation is None:
        bsyms = [bsym]
    else:
        rule = implementation.grad_transform if trains and not _autodiff.is_constant(bsym) else None
        with _thunder.scratch_trace(bsym) as bsyms:
            (rule or implementation.execution_transform or implementation.symbol)(*bsym.args, **bsym.kwargs)
    with if_undecided("guard"):
        for each in bsyms:
            if each.sym.executor == executor and (reason := declined_because(state.call(each))):
                return each.sym.name, reason
    return None


def _other_way(trace: TraceCtx, bsym: BoundSymbol) -> list[BoundSymbol]:
    """Return what an operator stands for: the torch function that it `replaces`, or the symbol that it is `like`."""
    for symbol in filter(None, map(_thunder.symbol_for, _thunder.replaced_by(bsym.sym))):
        return replaced(trace, bsym, symbol)
    return list(bsym.subsymbols)


def _record(
    state: TraceState, executor: Executor, bsym: BoundSymbol, declined: tuple[str, str], now: BoundSymbol
) -> None:
    """Note a reroute once, though Thunder asks about one call many times."""
    direction: Direction = "backward" if BoundSymbolTag.BACKWARD in bsym.tags else "forward"
    key = frozenset(tag for tag in bsym.tags if isinstance(tag, Origin)), bsym.sym.name, executor.name, direction
    if not any(key[1:] == old[1:] and key[0] & old[0] for old in state.reroutes):
        later = state.executors[list(state.executors).index(executor) + 1 :]
        with _thunder.scratch_trace(now):
            to = next((str(other.name) for other in later if other.can_execute(now)), "torch")
        state.reroutes[key] = Reroute(declined[0], str(executor.name), to, declined[1], direction, source_of(bsym))
