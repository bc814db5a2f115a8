"""The proxies in a trace's arguments, and the values that they had when it was traced."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core.devices import Device, to_device
from thunder.core.dtypes import float32, to_dtype
from thunder.core.proxies import NumberProxy, TensorProxy
from thunder.core.pytree import tree_iter, tree_map
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import thunder as _thunder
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
    return value.value if isinstance(value, NumberProxy) else value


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


def as_example(value: Any) -> Any:
    """Return what torch takes for any argument of a symbol: `empty_like` a tensor, or else `for_torch`."""
    return empty_like(value) if isinstance(value, TensorProxy) else for_torch(value)


def proxy_for(tensor: torch.Tensor) -> TensorProxy:
    return TensorProxy(shape=tuple(tensor.shape), device=to_device(tensor.device), dtype=to_dtype(tensor.dtype))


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
