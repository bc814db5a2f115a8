"""The private parts of Thunder's traces, symbols and executors."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial, reduce
from importlib import import_module
from itertools import islice, takewhile
from types import SimpleNamespace
from typing import Any

import thunder
import thunder.torch as ltorch
import torch
from thunder.core import compile_data, dtypes, prims, update_aliases
from thunder.core.codeutils import SigInfo
from thunder.core.prims import OpTags
from thunder.core.proxies import AnyProxy, Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx, get_tracectx, tracectx
from thunder.executors import pythonex, torchex
from thunder.executors.passes import _transform_for_operator_executor_execution, _update_fusion_call_ctx, del_last_used
from thunder.extend import Executor
from thunder.torch.experimental.dtensor_proxy import DTensorProxy

from thunder_contracts._compat.torch import is_torchs


def signature_of(symbol: Symbol) -> inspect.Signature:
    """Return the signature of a symbol's unwrapped meta function. A fusion takes its arguments by position."""
    meta = None if symbol.is_fusion else symbol.meta
    while isinstance(meta, Symbol) or hasattr(meta, "__wrapped__"):
        meta = meta.meta if isinstance(meta, Symbol) else inspect.unwrap(meta)  # type: ignore[arg-type]
    return _signature(meta or _positional)


def _positional(*args: Any) -> None: ...


_signature = lru_cache(maxsize=4096)(inspect.signature)


def shape_of(proxy: TensorProxy) -> tuple[Any, ...]:
    """Return a proxy's sizes. Unlike `.shape`, this never records an operation in the current trace."""
    return tuple(proxy._shape)


def has_function(bsym: BoundSymbol) -> bool:
    """Return whether `bsym` runs a function of its own, rather than one that the trace imports."""
    return bsym.sym.name in (bsym._call_ctx or ())


def implementation_of(bsym: BoundSymbol) -> Callable[..., Any]:
    """Return the function that runs for an executable bound symbol."""
    if bsym._call_ctx:
        return bsym._call_ctx[bsym.sym.name]
    return reduce(getattr, bsym.sym.name.split("."), bsym.sym.module)


def function_of(operator: Symbol) -> Callable[..., Any]:
    """Return the function that an executor's operator was registered with."""
    bsym = BoundSymbol(operator, args=(), kwargs={}, output=None)
    operator._bind_postprocess(bsym)
    return implementation_of(bsym)


def rebound(bsym: BoundSymbol, **changes: Any) -> BoundSymbol:
    """Return a changed copy of `bsym`, with the subsymbols that it had and, unlike `from_bsym`, its state."""
    return dataclasses.replace(bsym, **{"tags": set(bsym.tags), **changes})


def with_implementation(bsym: BoundSymbol, function: Callable[..., Any]) -> BoundSymbol:
    """Return `bsym` with `function` running in place of its own. A trace has one function for each name."""
    return rebound(bsym, _call_ctx={bsym.sym.name: function})


def fusion(
    executor: Executor, name: str, inputs: Sequence[Proxy], outputs: Sequence[Proxy], parts: Sequence[BoundSymbol]
) -> BoundSymbol:
    """Return the line of a fusion that has no function yet."""
    return BoundSymbol(Symbol(name, is_fusion=True, executor=executor), tuple(inputs), {}, list(outputs), tuple(parts))


def fused_again(fusion: BoundSymbol, subsymbols: list[BoundSymbol]) -> BoundSymbol:
    """Return what the executor of `fusion` makes of other subsymbols, with the same name, arguments and outputs."""
    return _update_fusion_call_ctx(rebound(fusion, subsymbols=subsymbols))


def swapped(bsym: BoundSymbol, swaps: dict[Any, Proxy]) -> BoundSymbol:
    """Return `bsym` with other proxies, and with the state that it had."""
    return rebound(bsym.from_bsym_swap_proxies(swaps), _call_ctx=bsym._call_ctx)


def with_symbol_id(bsym: BoundSymbol, symbol_id: object) -> BoundSymbol:
    return rebound(bsym, sym=dataclasses.replace(bsym.sym, id=symbol_id, _hash=None))


def with_own_functions(calls: Sequence[tuple[BoundSymbol, Callable[..., Any]]]) -> Iterator[BoundSymbol]:
    """Yield each of these calls of one operator, with a function that runs for that call alone.

    A trace has one function for each name, so all calls but the first are printed under a name of their own.
    """
    for number, (bsym, function) in enumerate(calls):
        name = f"{bsym.sym.name}_call{number}" if number else bsym.sym.name
        functions = {bsym.sym.name: calls[0][1], name: function}
        printer = partial(_print_as, dataclasses.replace(bsym.sym, name=name, _hash=None))
        symbol = dataclasses.replace(bsym.sym, python_printer=printer, _bind_postprocess=partial(_attach, functions))
        yield rebound(bsym, sym=symbol, _call_ctx=functions)


def _print_as(symbol: Symbol, bsym: BoundSymbol, *printables: Any) -> Any:
    return symbol.python_printer(dataclasses.replace(bsym, sym=symbol), *printables)


def compile_lines(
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
    # Objects in the lines were named by their own trace, and this one names them anew.
    lines = [rebound(bsym, _import_ctx={}, _object_ctx={}) for bsym in body]
    trace.bound_symbols = [unbox, *lines, prims.python_return.bind(list(outputs), output=None)]
    trace = del_last_used(trace)
    trace.bound_symbols = handing_over(trace.bound_symbols)
    function = trace.python_callable(include_decorators=False)
    return function, trace.python(include_decorators=False).splitlines()


def handing_over(lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Return final lines in which a fusion that has a method `boxed` alone holds the arguments that it reads last.

    It can then free each as it goes. A caller's variables would keep them all until it returned.
    """

    def printed(dying: list[str], bsym: BoundSymbol, *printables: Any) -> list[str]:
        args, outputs = (", ".join(proxy.name for proxy in proxies) for proxies in (bsym.args, bsym.output))
        return [
            f"handed_over = [{args}]",
            f"{' = '.join(dying)} = None",
            f"[{outputs}] = {bsym.sym.name}.boxed(handed_over)",
        ]

    result = list(lines)
    for index, line in enumerate(lines):
        if line.sym.is_fusion and hasattr(type(implementation_of(line)), "boxed"):
            deletions = takewhile(lambda later: later.sym.id is prims.PrimIDs.DEL, islice(lines, index + 1, None))
            deleted = {proxy.name for deletion in deletions for proxy in deletion.flat_proxy_args}
            if dying := [arg.name for arg in line.args if arg.name in deleted]:
                result[index] = rebound(line, sym=dataclasses.replace(line.sym, python_printer=partial(printed, dying)))
    return result


def unfused(fusion: BoundSymbol) -> Callable[..., Any]:
    """Return a function that runs the parts of a fusion in torch. This needs no compilation to be under way."""
    trace = TraceCtx()
    trace.names.update(_names_in([fusion]))
    trace.bound_symbols = [*fusion.subsymbols, prims.python_return.bind(list(fusion.output), output=None)]

    @thunder._with_cache_info_ctx
    def claimed() -> list[BoundSymbol]:
        thunder._get_cache_info().update(default_dtype=torch.get_default_dtype(), default_device=torch.device("cpu"))
        # With symbolic sizes, the first round adds arithmetic on them.
        return reduce(_transform_for_operator_executor_execution, [[torchex.ex, pythonex.ex]] * 3, trace).bound_symbols

    *lines, ending = claimed()
    function, _ = compile_lines(f"unfused_{fusion.sym.name}", lines, fusion.args, ending.args[0])
    return lambda *args: function([args])


def sharing_kernels(fusion: Any, equal: Any) -> Callable[..., Any]:
    """Return the function of a fusion with the compiled kernels of an `equal` one, if both are nvFuser's own."""
    if fusion is equal or not all(dataclasses.is_dataclass(f) and hasattr(f, "get_fd") for f in (fusion, equal)):
        return fusion
    return dataclasses.replace(fusion, get_fd=equal.get_fd, cache_info=equal.cache_info, cache_clear=equal.cache_clear)


def latest_kernel(fusion: Callable[..., Any]) -> object:
    """Return what the function of a fusion last ran. nvFuser's defines another for each layout of its arguments."""
    return getattr(fusion, "last_used", None)


def evictable_kernels(bsyms: Sequence[BoundSymbol]) -> Iterator[object]:
    """Yield what these lines last ran, out of the bounded caches of nvFuser's wrapper and Thunder's cuDNN binding."""
    yield from (latest_kernel(implementation_of(bsym)) for bsym in bsyms if bsym.sym.is_fusion)
    if any(bsym.sym.name.startswith("cudnn_sdpa") for bsym in bsyms):
        yield from (entry[-1] for entry in list(import_module("thunder.executors.cudnn_sdpa")._cudnnex_cache.values()))


def _names_in(bsyms: Sequence[BoundSymbol]) -> Iterator[str]:
    for bsym in bsyms:
        yield from (proxy.name for proxy in (*bsym.flat_proxy_args, *bsym.flat_proxy_outs))
        yield from _names_in(bsym.subsymbols)


def operator(executor: Executor, name: str, function: Callable[..., Any], **options: Any) -> Symbol:
    """Return a symbol that runs `function`. It is not registered, so it lives only as long as its traces."""
    attach = partial(_attach, {name: function})
    return Symbol(name=name, id=name, is_prim=True, executor=executor, _bind_postprocess=attach, **options)


def _attach(call_ctx: dict[str, Callable[..., Any]], bsym: BoundSymbol) -> None:
    bsym._call_ctx = call_ctx


@contextmanager
def recording(trace: TraceCtx) -> Iterator[list[BoundSymbol]]:
    """Collect the symbols called in this context, with names unique in `trace`, without adding them to it."""
    recorded: list[BoundSymbol] = []
    with tracectx(trace), _grad_enabled():
        trace.push_scope(recorded)
        try:
            yield recorded
        finally:
            trace.pop_scope()


@contextmanager
def tentatively(trace: TraceCtx) -> Iterator[list[BoundSymbol]]:
    """Collect the symbols called in this context, and add them to `trace` unless it ends with an error."""
    lines: list[BoundSymbol] = []
    depth = len(trace.scopes)
    trace.push_scope(lines)
    try:
        yield lines
    finally:
        del trace.scopes[depth:]  # A symbol that raises leaves its own scope open.
    trace.peek_scope().extend(lines)


def switches_a_mode(bsym: BoundSymbol) -> bool:
    return OpTags.CTX_MANAGER_ENTER_EXIT_OP in (bsym.sym.tags or ())


@contextmanager
def _grad_enabled() -> Iterator[None]:
    """Keep Thunder from detaching new tensors, as it does if the traced function ended with gradients off."""
    data = compile_data.get_compile_data() or SimpleNamespace(is_grad_enabled=True)
    before, data.is_grad_enabled = data.is_grad_enabled, True
    try:
        yield
    finally:
        data.is_grad_enabled = before


def latest_line() -> BoundSymbol:
    """Return the line that the current trace got last."""
    return get_tracectx().peek_scope()[-1]


def is_in_place(bsym: BoundSymbol) -> bool:
    """Return whether Thunder itself treats `bsym` as a write, and keeps it in order."""
    return bool(update_aliases._is_inplace_op(bsym))


def is_distributed(tensor: TensorProxy) -> bool:
    return isinstance(tensor, DTensorProxy)


def to_torch(value: Any) -> Any:
    return dtypes.to_torch_dtype(value) if isinstance(value, dtypes.dtype) else value


def is_inexact(tensor: TensorProxy) -> bool:
    return bool(dtypes.is_inexact_dtype(tensor.dtype))


def is_composite(bsym: BoundSymbol) -> bool:
    """Return whether `bsym` has no kernel of its own executor, so that its subsymbols may run in its place."""
    return bool(bsym.subsymbols) and bsym.sym.executor is None


def may_view(bsym: BoundSymbol) -> bool:
    return bool(update_aliases._is_view_creation_op(bsym))


def symbol_for(function: Callable[..., Any]) -> Callable[..., Any] | None:
    return ltorch._torch_to_thunder_function_map.get(function)


def torch_function_of(symbol: Symbol) -> Callable[..., Any] | None:
    """Return one of the torch functions that a symbol of Thunder's stands for."""
    return next(reversed(functions_of(symbol)), None)


def functions_of(symbol: Symbol) -> list[Callable[..., Any]]:
    """Return torch's own functions for which Thunder traces `symbol`, or else its methods, whose order may differ."""
    return _functions_of(symbol, symbol.meta) if symbol.executor is None else []


@cache
def _functions_of(symbol: Symbol, meta: object) -> list[Callable[..., Any]]:
    """Two symbols are equal by their name, as the two `unfold` are. Their meta functions tell them apart."""

    def stands_for(traced: Any) -> bool:
        """For an operator that also takes DTensors, Thunder has a closure over two symbols."""
        return traced is symbol or any(
            cell.cell_contents is symbol for cell in getattr(traced, "__closure__", None) or ()
        )

    functions = [function for function, traced in ltorch._torch_to_thunder_function_map.items() if stands_for(traced)]
    own = list(filter(is_torchs, functions))
    return [function for function in own if getattr(torch.Tensor, function.__name__, None) is not function] or own


def replaced_by(operator: Symbol) -> list[Callable[..., Any]]:
    """Return the functions that an executor's operator `replaces`."""
    return [function for function, symbol in operator.executor._lookasides.items() if symbol is operator]


def with_executor(bsym: BoundSymbol, executor: Executor) -> BoundSymbol:
    return rebound(bsym, sym=dataclasses.replace(bsym.sym, executor=executor, _hash=None))


@contextmanager
def scratch_trace(bsym: BoundSymbol) -> Iterator[list[BoundSymbol]]:
    """Collect the symbols called in this context, in a trace of their own that knows the arguments of `bsym`."""
    trace = TraceCtx()
    trace.names.update(proxy.name for proxy in bsym.flat_proxy_args)
    with recording(trace) as recorded:
        yield recorded


def batch_norm_of_any_dtypes(a: TensorProxy, mean: Any, variance: Any, weight: Any, bias: Any, *options: Any) -> Any:
    """Trace the parts of `batch_norm`, which itself refuses a float32 input with half-precision parameters."""
    return ltorch._native_batch_norm(a, weight, bias, mean, variance, *options)
