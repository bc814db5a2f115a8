"""The private parts of how Thunder gives each call to an executor."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress

import thunder.torch as ltorch
import torch
from thunder.core import compile_data
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx, from_trace, get_tracectx
from thunder.executors import pythonex, torchex
from thunder.executors.passes import _transform_for_operator_executor_execution
from thunder.extend import Executor, FusionExecutor

from thunder_contracts._compat.thunder import operator, recording, to_torch, torch_function_of


def claimant(bsym: BoundSymbol, executors: Sequence[Executor], trace: TraceCtx) -> Executor | None:
    """Return the executor to which Thunder will give `bsym`, a bound symbol of `trace`."""
    with recording(trace):  # A checker may call symbols.
        claims = (ex.can_fuse(bsym) if isinstance(ex, FusionExecutor) else ex.can_execute(bsym) for ex in executors)
        return next(compress(executors, claims), None)


def claimed_by_torch(trace: TraceCtx, executors: Sequence[Executor]) -> list[BoundSymbol]:
    """Return the calls of `trace` as torch runs them, or else one of `executors`, unfused. The rest are left out."""
    choices = [torchex.ex, pythonex.ex, *(ex for ex in executors if not isinstance(ex, FusionExecutor))]

    def runnable(bsyms: Sequence[BoundSymbol]) -> Iterator[BoundSymbol]:
        for bsym in bsyms:
            is_confused = bsym.sym is ltorch.unfold  # It has the id of `torch.nn.functional.unfold`.
            if bsym.sym.python_impl or bsym.sym.executor or (claimant(bsym, choices[:2], trace) and not is_confused):
                yield bsym
            elif bsym.subsymbols and (function := torch_function_of(bsym.sym)):  # Thunder would run its subsymbols.
                whole = operator(choices[0], f"whole_{bsym.sym.name}", function)
                yield whole.bind(*bsym.args, **bsym.kwargs, output=bsym.output)
            else:
                yield from (bsym,) if claimant(bsym, choices, trace) else runnable(bsym.subsymbols)

    kept = from_trace(trace)
    kept.bound_symbols = list(runnable(trace.bound_symbols))
    return _transform_for_operator_executor_execution(kept, choices).bound_symbols


def claimed_by_torch_alone(bsym: BoundSymbol) -> BoundSymbol:
    """Return the executable form of `prims.full`. Thunder's own fails on zeros with no axes."""
    options = {"device": torch.device(bsym.output.device.device_str()), "dtype": to_torch(bsym.output.dtype)}
    return torchex.full.bind(*bsym.args, **options, output=bsym.output)


def run_by_torch(bsym: BoundSymbol) -> BoundSymbol:
    """Return `bsym` as torch's own operator, which no fusion takes."""
    return bsym.from_bsym(sym=torchex.ex.implmap[bsym.sym.id].symbol, subsymbols=())


def unclaimable(symbol: Symbol) -> Symbol:
    """Return a twin of an executor's operator that runs the same function, but that no pass replaces or merges."""
    return dataclasses.replace(symbol, id=(symbol.name, object()), _hash=None, is_prim=True)


def with_veto(
    executor: Executor, veto: Callable[[BoundSymbol], bool], key: Callable[[BoundSymbol], str | None] = lambda _: None
) -> Executor:
    """Return a copy of `executor` that claims no call for which `veto` is true. That is asked before its checker.

    Neither adds a call to the current trace. The checker is asked once about all calls with one `key`, if not None.
    """
    copied, answers = copy.copy(executor), dict[str, bool]()

    def checked(bsym: BoundSymbol) -> bool:
        if (call := key(bsym)) is None:
            return executor.can_execute(bsym)
        if call not in answers:
            answers[call] = executor.can_execute(bsym)
        return answers[call]

    def ask(question: Callable[[BoundSymbol], bool], bsym: BoundSymbol) -> bool:
        with recording(get_tracectx() or TraceCtx()):
            return bsym.sym.id in executor.implmap and question(bsym)

    is_vetoed = partial(ask, veto)
    copied.can_execute = lambda bsym: not is_vetoed(bsym) and ask(checked, bsym)
    if isinstance(executor, FusionExecutor):  # Thunder uses its rules for a call if it could fuse the subsymbols.
        copied.get_execution_transform = lambda bsym: (
            None if is_vetoed(bsym) else executor.get_execution_transform(bsym)
        )
        copied.can_execute_or_fuse = lambda bsym: (
            not is_vetoed(bsym) and executor.can_execute_or_fuse(bsym) and copied.can_fuse(bsym)
        )
    return copied


def with_checker(executor: Executor, checker: Callable[[BoundSymbol], bool]) -> Executor:
    """Return a copy of `executor` that claims what `checker` accepts."""
    copied = copy.copy(executor)
    copied.can_execute = checker
    return copied


class _InUse(tuple[Executor, ...]):
    listed: Sequence[Executor]
    """What the user listed."""


def use_executors(executors: Sequence[Executor]) -> None:
    """Have the current compilation use these executors, until `restore_executors`."""
    data, in_use = compile_data.get_compile_data(), _InUse(executors)
    in_use.listed = getattr(data.executors_list, "listed", data.executors_list)
    data.executors_list = in_use


def restore_executors() -> None:
    if data := compile_data.get_compile_data():
        data.executors_list = getattr(data.executors_list, "listed", data.executors_list)
