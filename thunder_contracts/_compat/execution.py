"""The private parts of how Thunder builds fusions, and turns bound symbols into functions that run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from importlib import import_module
from itertools import islice, takewhile
from typing import Any

import thunder
import torch
from thunder.core import prims
from thunder.core.codeutils import SigInfo
from thunder.core.proxies import AnyProxy, Proxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx, tracectx
from thunder.executors import pythonex, torchex
from thunder.executors.passes import _transform_for_operator_executor_execution, _update_fusion_call_ctx, del_last_used
from thunder.extend import Executor

from thunder_contracts._compat.thunder import attach_functions, implementation_of, operator, rebound


def fusion(
    executor: Executor, name: str, inputs: Sequence[Proxy], outputs: Sequence[Proxy], subsymbols: Sequence[BoundSymbol]
) -> BoundSymbol:
    """Return the bound symbol of a fusion that has no function yet."""
    return BoundSymbol(
        Symbol(name, is_fusion=True, executor=executor), tuple(inputs), {}, list(outputs), tuple(subsymbols)
    )


def fused_again(fusion: BoundSymbol, subsymbols: list[BoundSymbol]) -> BoundSymbol:
    """Return what the executor of `fusion` makes of other subsymbols, with the same name, arguments and outputs."""
    return _update_fusion_call_ctx(rebound(fusion, subsymbols=subsymbols))


def with_own_functions(calls: Sequence[tuple[BoundSymbol, Callable[..., Any]]]) -> Iterator[BoundSymbol]:
    """Yield each of these calls of one operator, with a function that runs for that call alone.

    A trace has one function for each name, so all calls but the first are printed under a name of their own.
    """
    for number, (bsym, function) in enumerate(calls):
        name = f"{bsym.sym.name}_call{number}" if number else bsym.sym.name
        functions = {bsym.sym.name: calls[0][1], name: function}
        printer = partial(_print_as, dataclasses.replace(bsym.sym, name=name, _hash=None))
        symbol = dataclasses.replace(
            bsym.sym, python_printer=printer, _bind_postprocess=partial(attach_functions, functions)
        )
        yield rebound(bsym, sym=symbol, _call_ctx=functions)


def _print_as(symbol: Symbol, bsym: BoundSymbol, *printables: Any) -> Any:
    return symbol.python_printer(dataclasses.replace(bsym, sym=symbol), *printables)


def compile_bsyms(
    name: str, body: Sequence[BoundSymbol], inputs: Sequence[Proxy], outputs: Sequence[Proxy]
) -> tuple[Callable[..., Any], list[str]]:
    """Return a function that runs `body` and frees tensors as it goes, and the lines of its source.

    It pops the sequence of its inputs from a list, so that the caller need not hold them.
    """
    trace = TraceCtx(None)
    with tracectx(trace):
        box = AnyProxy(None, name="boxed_inputs")
    trace.args, trace._siginfo = [box], SigInfo.from_name_and_args(name, [box])
    unbox = operator(pythonex.ex, "unbox", list.pop).bind(box, output=tuple(inputs))
    # Objects in the bound symbols were named by their own trace, and this one names them anew.
    bsyms = [rebound(bsym, _import_ctx={}, _object_ctx={}) for bsym in body]
    trace.bound_symbols = [unbox, *bsyms, prims.python_return.bind(list(outputs), output=None)]
    trace = del_last_used(trace)
    trace.bound_symbols = handing_over(trace.bound_symbols)
    function = trace.python_callable(include_decorators=False)
    return function, trace.python(include_decorators=False).splitlines()


def handing_over(bsyms: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Return final `bsyms` in which a fusion with a method `boxed` alone holds the arguments that it reads last.

    It can then free each as it goes. A caller's variables would keep them all until it returned.
    """

    def printed(dying: list[str], bsym: BoundSymbol, *printables: Any) -> list[str]:
        args, outputs = (", ".join(proxy.name for proxy in proxies) for proxies in (bsym.args, bsym.output))
        return [
            f"handed_over = [{args}]",
            f"{' = '.join(dying)} = None",
            f"[{outputs}] = {bsym.sym.name}.boxed(handed_over)",
        ]

    result = list(bsyms)
    for index, call in enumerate(bsyms):
        if call.sym.is_fusion and hasattr(type(implementation_of(call)), "boxed"):
            deletions = takewhile(lambda later: later.sym.id is prims.PrimIDs.DEL, islice(bsyms, index + 1, None))
            deleted = {proxy.name for deletion in deletions for proxy in deletion.flat_proxy_args}
            if dying := [arg.name for arg in call.args if arg.name in deleted]:
                result[index] = rebound(call, sym=dataclasses.replace(call.sym, python_printer=partial(printed, dying)))
    return result


def claimed_by_torch(fusion: BoundSymbol, subsymbols: Sequence[BoundSymbol]) -> TraceCtx:
    """Return a trace in which torch runs `subsymbols`, and returns what `fusion` does."""
    trace = TraceCtx()
    trace.names.update(_names_in([fusion]))
    trace.bound_symbols = [*subsymbols, prims.python_return.bind(list(fusion.output), output=None)]

    @thunder._with_cache_info_ctx
    def claimed() -> TraceCtx:
        thunder._get_cache_info().update(default_dtype=torch.get_default_dtype(), default_device=torch.device("cpu"))
        # The first round may add arithmetic on numbers.
        return reduce(_transform_for_operator_executor_execution, [[torchex.ex, pythonex.ex]] * 2, trace)

    return claimed()


def sharing_kernels(fusion: Any, equal: Any) -> Callable[..., Any]:
    """Return the function of a fusion with the compiled kernels of an `equal` one, if both are nvFuser's own."""
    if fusion is equal or not all(dataclasses.is_dataclass(f) and hasattr(f, "get_fd") for f in (fusion, equal)):
        return fusion
    return dataclasses.replace(fusion, get_fd=equal.get_fd, cache_info=equal.cache_info, cache_clear=equal.cache_clear)


def latest_kernel(fusion: Callable[..., Any]) -> object:
    """Return what the function of a fusion last ran. nvFuser's defines another for each layout of its arguments."""
    return getattr(fusion, "last_used", None)


def evictable_kernels(bsyms: Sequence[BoundSymbol]) -> Iterator[object]:
    """Yield what `bsyms` last ran, out of the bounded caches of nvFuser's wrapper and Thunder's cuDNN binding."""
    yield from (latest_kernel(implementation_of(bsym)) for bsym in bsyms if bsym.sym.is_fusion)
    if any(bsym.sym.name.startswith("cudnn_sdpa") for bsym in bsyms):
        yield from (entry[-1] for entry in list(import_module("thunder.executors.cudnn_sdpa")._cudnnex_cache.values()))


def _names_in(bsyms: Sequence[BoundSymbol]) -> Iterator[str]:
    for bsym in bsyms:
        yield from (proxy.name for proxy in (*bsym.flat_proxy_args, *bsym.flat_proxy_outs))
        yield from _names_in(bsym.subsymbols)
