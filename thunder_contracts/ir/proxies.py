"""The proxies in a trace's arguments, and the values that they had when it was traced."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core.devices import Device, to_device
from thunder.core.dtypes import float32, to_dtype
from thunder.core.proxies import NumberProxy, TensorProxy
from thunder.core.pytree import tree_iter, tree_map
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx, tracectx

from thunder_contracts._compat import fakes as _fakes
from thunder_contracts._compat import shapes as _shapes
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.sizes import Symbols, UndecidedError, first_value, is_size, sizes_in, symbolic, varies
from thunder_contracts.ir.strides import dense_strides

ANY_LAYOUT = "only fusions read it"
"""The tag of a fusion's result that may lie as its compiler likes, such as channels-last between two convolutions."""


def tensors_in(tree: Any) -> Iterator[TensorProxy]:
    return (leaf for leaf in tree_iter(tree) if isinstance(leaf, TensorProxy))


def static_shape(proxy: TensorProxy) -> tuple[int, ...]:
    """Return the sizes that a tensor had when it was traced."""
    return tuple(map(static_value, _thunder.shape_of(proxy)))


def static_bytes(proxy: TensorProxy) -> int:
    return math.prod(static_shape(proxy)) * proxy.dtype.bytes


def static_value(value: Any) -> Any:
    return first_value(value.value if isinstance(value, NumberProxy) else value)


def python_type(value: Any) -> type:
    """Return the type of `value`, or of the number for which it stands."""
    return value.python_type if isinstance(value, NumberProxy) else type(value)


def per_spatial_axis(a: TensorProxy, value: Any) -> tuple[Any, ...]:
    """Return a size or a scale, given as one number or several, for each axis of `a` after batch and channels."""
    return tuple(map(static_value, value if isinstance(value, (tuple, list)) else [value] * (a.ndim - 2)))


def for_torch(value: Any) -> Any:
    """Return an argument that is no tensor as torch takes it. A symbolic number gets the value that was traced."""
    return value.device_str() if isinstance(value, Device) else _thunder.to_torch(static_value(value))


def empty_like(proxy: TensorProxy, strides: Sequence[int] | None = None, shape: Sequence[int] | None = None) -> Any:
    """Return a tensor for `proxy`, by default row-major and as large as was traced. Call it with fake tensors on."""
    shape = static_shape(proxy) if shape is None else shape
    strides = dense_strides(tuple(shape)) if strides is None else strides
    return torch.empty_strided(shape, strides, dtype=_thunder.to_torch(proxy.dtype), device=proxy.device.device_str())


def faking(arguments: Any) -> AbstractContextManager[None]:
    """Return the context in which `as_example` makes fake tensors for some arguments of a symbol."""
    return _fakes.faking([size.number for size in sizes_in(arguments)])


@contextmanager
def probing(arguments: Any) -> Iterator[None]:
    """Enter the context in which meta tensors may have the sizes among some arguments.

    Raises:
        UndecidedError: Where torch would add a guard.
    """
    with ExitStack() as stack:
        if (size := next(sizes_in(arguments), None)) is not None:
            stack.enter_context(faking(arguments))
            stack.enter_context(_shapes.raising_for_a_guard(size.symbols.env, UndecidedError))
        yield


def fake_shape(proxy: TensorProxy) -> tuple[Any, ...]:
    return tuple(symbolic(size) if is_size(size) else static_value(size) for size in _thunder.shape_of(proxy))


def as_example(value: Any) -> Any:
    """Return what torch takes for any argument of a symbol. A tensor is row-major, and a `Size` stays symbolic."""
    if isinstance(value, TensorProxy):
        return torch.empty(fake_shape(value), dtype=_thunder.to_torch(value.dtype), device=value.device.device_str())
    return symbolic(value) if is_size(value) else for_torch(value)


def proxy_for(tensor: torch.Tensor, symbols: Symbols | None = None) -> TensorProxy:
    shape = tuple(map(symbols.size, tensor.shape) if symbols else tensor.shape)
    return TensorProxy(shape=shape, device=to_device(tensor.device), dtype=to_dtype(tensor.dtype))


def at_first_sizes(tree: Any) -> Any:
    """Return some arguments as they are in the call that is traced."""

    def fixed(leaf: Any) -> Any:
        if isinstance(leaf, TensorProxy):
            return twin_of(leaf, shape=static_shape(leaf)) if varies(leaf) else leaf
        return static_value(leaf)

    return tree_map(fixed, tree)


def twin_of(proxy: Any, **changes: Any) -> Any:
    """Return a changed copy of `proxy` with the same name."""
    with tracectx(TraceCtx()):
        return proxy.replace(**changes)


def like_first(tensor: TensorProxy, *others: Any) -> TensorProxy:
    """The meta function of an operator whose result is like its first argument."""
    return TensorProxy(like=tensor)


def widened(a: TensorProxy) -> TensorProxy:
    """Trace the cast of a half-precision tensor to float32."""
    return ltorch.to(a, float32) if a.dtype.bytes < 4 else a


def bound_to(symbol: Symbol, args: Any, kwargs: Any, with_results: bool = True) -> BoundSymbol:
    """Return a call of `symbol`, in no trace, on proxies for real arguments."""

    def proxy(leaf: Any) -> Any:
        return proxy_for(leaf) if isinstance(leaf, torch.Tensor) else leaf

    with _thunder.recording(TraceCtx()) as recorded:
        args, kwargs = tree_map(proxy, (args, kwargs))
        if not with_results:
            return symbol.bind(*args, **kwargs, output=None)
        symbol(*args, **kwargs)
    return recorded[-1]
