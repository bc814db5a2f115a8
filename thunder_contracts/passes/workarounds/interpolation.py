"""Thunder's `interpolate` rounds some sizes down by one, and may misplace samples unless the scale is whole.

It turns a size into a scale and back, places bilinear samples by the rounded size, and shrinks by an even stride.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.compile_data import using_symbolic_values
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_map
from thunder.core.symbol import Symbol
from thunder.core.trace import TraceCtx
from thunder.core.transforms import get_grad, put_grad, register_grad
from thunder.executors import torchex

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.primitives import at_any_depth
from thunder_contracts.ir.proxies import static_shape, static_value
from thunder_contracts.passes.prologue import require_traced_sizes
from thunder_contracts.passes.state import TraceState

_LARGEST_EXACT_FACTOR = 40
"""ATen multiplies by the inverse in float32, and there 41 * (1 / 41) is less than 1. Thunder repeats each sample."""


def _traced(input: TensorProxy, size: Any = None, scale_factor: Any = None, *args: Any, **kwargs: Any) -> TensorProxy:
    if using_symbolic_values():  # See `compile_for_each_size`.
        size, scale_factor = tree_map(static_value, (size, scale_factor))
        input = prims.reshape(input, static_shape(input))
    if size is not None and scale_factor is None and len(_per_axis(input, size)) == input.ndim - 2:
        pairs = list(zip(static_shape(input)[2:], _per_axis(input, size)))
        if all(map(all, pairs)) and any(int(old * (new / old)) != new for old, new in pairs):
            size, scale_factor = None, tuple(math.nextafter(new / old, math.inf) for old, new in pairs)
    return ltorch.interpolate(input, size, scale_factor, *args, **kwargs)


REPLACEMENTS = {torch.nn.functional.interpolate: _traced}


def compile_for_each_size(trace: TraceCtx, state: TraceState) -> TraceCtx:
    calls = (bsym for bsym in at_any_depth(trace.bound_symbols) if bsym.sym is ltorch.interpolate)
    require_traced_sizes(calls, state)
    return trace


def _per_axis(a: TensorProxy, value: Any) -> tuple[Any, ...]:
    return tuple(map(static_value, value if isinstance(value, (tuple, list)) else [value] * (a.ndim - 2)))


def misplaces_samples(a: TensorProxy, size: Any, scale: Any, mode: str, *options: Any) -> bool:
    lengths = static_shape(a)[2:]
    if mode == "bilinear":
        return size is None and any(old * factor % 1 for old, factor in zip(lengths, _per_axis(a, scale)))
    factors = _per_axis(a, scale) if size is None else (new / old for old, new in zip(lengths, _per_axis(a, size)))
    return any(factor % 1 or factor > _LARGEST_EXACT_FACTOR for factor in factors)


def by_aten(a: TensorProxy, size: Any, scale: Any, mode: str, *options: Any) -> TensorProxy:
    scales = _per_axis(a, scale)
    sizes = _per_axis(a, size) if scale is None else tuple(int(n * by) for n, by in zip(static_shape(a)[2:], scales))
    align_corners = [False] if mode == "bilinear" else []
    return _OPERATORS[mode, len(sizes)](a, sizes, *align_corners, *scales)


def _meta(a: TensorProxy, size: Sequence[int], *options: Any) -> TensorProxy:
    return TensorProxy(like=a, shape=(*a.shape[:2], *size))


def _backward_meta(gradient: TensorProxy, size: Sequence[int], shape: Sequence[int], *options: Any) -> TensorProxy:
    return _meta(gradient, shape[2:])


def _gradient(forward: Symbol, backward: Symbol, a: TensorProxy, size: Sequence[int], *options: Any) -> TensorProxy:
    result = forward(a, size, *options)
    put_grad(a, backward(get_grad(result), size, tuple(a.shape), *options))
    return result


def _operator(name: str) -> Symbol:
    forward, backward = (
        _thunder.operator(torchex.ex, each.lstrip("_"), getattr(torch.ops.aten, each).default, meta=meta)
        for each, meta in ((name, _meta), (f"{name}_backward", _backward_meta))
    )
    register_grad(forward, partial(_gradient, forward, backward))
    return forward


_OPERATORS = {
    ("bilinear", 2): _operator("upsample_bilinear2d"),
    **{("nearest", axes): _operator(f"upsample_nearest{axes}d") for axes in (1, 2, 3)},
    **{("nearest-exact", axes): _operator(f"_upsample_nearest_exact{axes}d") for axes in (1, 2, 3)},
}
