"""The private parts of Thunder's traces, symbols and executors."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cache, lru_cache, partial, reduce
from types import SimpleNamespace
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import baseutils, compile_data, dtypes, update_aliases
from thunder.core.prims import OpTags
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx, get_tracectx, tracectx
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


def with_shape(proxy: TensorProxy, shape: Sequence[Any]) -> TensorProxy:
    """Return `proxy` with other sizes. Unlike `replace`, this keeps a size that is a proxy."""
    changed = copy(proxy)
    changed._shape = tuple(shape)
    return changed


def take_for_an_int(kind: type) -> None:
    """Teach Thunder one of this package's classes, where `isinstance` is not how it knows an `int`.

    Nothing changes for any other value. A trace shows these by their `repr`.
    """

    def numel(tensor: TensorProxy) -> Any:
        return tensor._numel if type(tensor._numel) is kind else TensorProxy.__getattr__(tensor, "numel")

    stock = dtypes._numberclass_to_numbertype
    dtypes._numberclass_to_numbertype = lambda cls: int if cls is kind else stock(cls)
    TensorProxy.numel = property(numel)
    baseutils._printable_value_types[kind] = repr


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


def swapped(bsym: BoundSymbol, swaps: dict[Any, Proxy]) -> BoundSymbol:
    """Return `bsym` with other proxies, and with the state that it had."""
    return rebound(bsym.from_bsym_swap_proxies(swaps), _call_ctx=bsym._call_ctx)


def with_symbol_id(bsym: BoundSymbol, symbol_id: object) -> BoundSymbol:
    return rebound(bsym, sym=dataclasses.replace(bsym.sym, id=symbol_id, _hash=None))


def operator(executor: Executor, name: str, function: Callable[..., Any], **options: Any) -> Symbol:
    """Return a symbol that runs `function`. It is not registered, so it lives only as long as its traces."""
    attach = partial(attach_functions, {name: function})
    return Symbol(name=name, id=name, is_prim=True, executor=executor, _bind_postprocess=attach, **options)


def attach_functions(call_ctx: dict[str, Callable[..., Any]], bsym: BoundSymbol) -> None:
    bsym._call_ctx = call_ctx


@contextmanager
def recording(trace: TraceCtx, grad_enabled: bool = True) -> Iterator[list[BoundSymbol]]:
    """Collect the symbols called in this context, with names unique in `trace`, without adding them to it."""
    recorded: list[BoundSymbol] = []
    with tracectx(trace), _grad_mode(grad_enabled):
        depth = len(trace.scopes)
        trace.push_scope(recorded)
        try:
            yield recorded
        finally:
            del trace.scopes[depth:]  # A symbol that raises leaves its own scope open.


@contextmanager
def tentatively(trace: TraceCtx) -> Iterator[list[BoundSymbol]]:
    """Collect the symbols called in this context, and add them to `trace` unless it ends with an error."""
    bsyms: list[BoundSymbol] = []
    depth = len(trace.scopes)
    trace.push_scope(bsyms)
    try:
        yield bsyms
    finally:
        del trace.scopes[depth:]  # A symbol that raises leaves its own scope open.
    trace.peek_scope().extend(bsyms)


def switches_a_mode(bsym: BoundSymbol) -> bool:
    return OpTags.CTX_MANAGER_ENTER_EXIT_OP in (bsym.sym.tags or ())


@contextmanager
def _grad_mode(enabled: bool) -> Iterator[None]:
    """Say whether Thunder leaves new tensors attached. By itself it goes by how the traced function ended."""
    data = compile_data.get_compile_data() or SimpleNamespace(is_grad_enabled=True)
    before, data.is_grad_enabled = data.is_grad_enabled, enabled
    try:
        yield
    finally:
        data.is_grad_enabled = before


def with_formula(symbol: Symbol, formula: Callable[..., Any]) -> Callable[..., Any]:
    """Return what traces a call of `symbol` with the subsymbols of `formula`, and does not run its meta function."""

    def trace(*args: Any, **kwargs: Any) -> Any:
        result = Symbol(symbol.name, formula)(*args, **kwargs)
        scope = get_tracectx().peek_scope()
        scope[-1] = rebound(scope[-1], sym=symbol)
        return result

    return trace


def latest_bsym() -> BoundSymbol:
    """Return the bound symbol that the current trace got last."""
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
    """Cache `functions_of`. Symbols of one name are equal, as the two `unfold` are, so `meta` tells them apart."""

    def stands_for(traced: Any) -> bool:
        """Return whether `traced` is or holds `symbol`. For DTensors too, Thunder has a closure over two symbols."""
        return traced is symbol or any(
            cell.cell_contents is symbol for cell in getattr(traced, "__closure__", None) or ()
        )

    functions = [function for function, traced in ltorch._torch_to_thunder_function_map.items() if stands_for(traced)]
    own = list(filter(is_torchs, functions))
    return [function for function in own if getattr(torch.Tensor, function.__name__, None) is not function] or own


def replaced_by(operator: Symbol) -> list[Callable[..., Any]]:
    """Return the functions that an executor's operator `replaces`."""
    return [function for function, symbol in operator.executor._lookasides.items() if symbol is operator]


def functions_replaced_by(executor: Executor) -> list[Callable[..., Any]]:
    return list(executor._lookasides)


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
    """Trace the subsymbols of `batch_norm`, which itself refuses a float32 input with half-precision parameters."""
    return ltorch._native_batch_norm(a, weight, bias, mean, variance, *options)
