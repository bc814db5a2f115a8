"""Twins of some of Thunder's symbols, with the same forward and another gradient rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import dtypes, prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol
from thunder.core.transforms import get_grad, put_grad, register_grad

from thunder_contracts._compat import autodiff as _autodiff
from thunder_contracts.ir.proxies import widened
from thunder_contracts.ir.sizes import varies
from thunder_contracts.ir.symbols import executor


def _twin_of(symbol: Symbol) -> Callable[[Callable[..., Any]], Symbol]:
    def with_rule(rule: Callable[..., Any]) -> Symbol:
        twin = Symbol(symbol.name, lambda *args: symbol(*args), id=f"thunder_contracts.{symbol.name}")
        register_grad(twin, rule)
        return twin

    return with_rule


@_twin_of(ltorch.silu)
def silu(a: TensorProxy, in_place: bool) -> TensorProxy:
    """Trace `silu` with a gradient in float32. Thunder's rule rounds to half precision at each step."""
    result, wide = ltorch.silu(a), widened(a)
    sigmoid = ltorch.sigmoid(wide)
    put_grad(a, ltorch.to(widened(get_grad(result)) * sigmoid * (1 + wide * (1 - sigmoid)), a.dtype))
    return result


@_twin_of(prims.take)
def take(a: TensorProxy, index: TensorProxy, dim: int) -> TensorProxy:
    """Trace `take` with a gradient by `index_put`, which sums a repeated index in float32.

    Thunder's `index_add` rounds at every addition on a GPU.
    """
    result = prims.take(a, index, dim)
    rows = ltorch.movedim(get_grad(result), dim, 0)
    zeros = prims.full((a.shape[dim], *rows.shape[1:]), 0, device=a.device, dtype=a.dtype)
    put_grad(a, ltorch.movedim(prims.index_put(zeros, (index,), rows, True), 0, dim))
    return result


def _slice(a: TensorProxy, starts: Sequence[int], ends: Sequence[int], steps: Sequence[int] | None = None) -> Any:
    """Trace a slice and its gradient. Thunder's rule, which any other slice keeps, takes no size that varies."""
    if not varies((a, starts, ends)) or any(step != 1 for step in steps or ()):
        return _thunders_slice(a, starts, ends, steps)
    result = prims.slice_prim(a, starts, ends, steps)
    padding = tuple((start, size - end, 0) for size, start, end in zip(a.shape, starts, ends))
    put_grad(a, prims.pad(get_grad(result), dtypes.dtype_to_numbertype(a.dtype)(0), padding))
    return result


_thunders_slice = _autodiff.grad_rule_of(prims.slice_prim)
register_grad(prims.slice_prim, _slice)


def count_along(a: TensorProxy, axes: Sequence[int]) -> TensorProxy:
    """Trace how many elements a reduction takes in, as a tensor. Thunder cannot divide by a size that varies."""
    return prims.full((), math.prod(a.shape[axis] for axis in axes), device=a.device, dtype=dtypes.int64)


def _var_mean(a: TensorProxy, axes: Sequence[int], /, *, correction: int) -> Any:
    if not varies([a.shape[axis] for axis in axes]) or correction:
        return _thunders_var_mean(a, axes, correction=correction)
    variance, mean = prims.var_mean(a, axes, correction=correction)
    kept = [axis for axis in range(a.ndim) if axis not in axes]
    centre, of_variance, of_mean = (
        prims.broadcast_in_dim(each, a.shape, kept) for each in (mean, get_grad(variance), get_grad(mean))
    )
    put_grad(a, (2 * of_variance * (a - centre) + of_mean) / count_along(a, axes))
    return variance, mean


_thunders_var_mean = _autodiff.grad_rule_of(prims.var_mean)
register_grad(prims.var_mean, _var_mean)


@_twin_of(prims.convolution)
def convolution(a: TensorProxy, weight: TensorProxy, bias: TensorProxy | None, *options: Any) -> TensorProxy:
    """Trace a convolution with ATen's backward.

    Thunder's rule spreads the gradient with zeros and convolves again. That is slow, and spreads a NaN.
    """
    result = prims.convolution(a, weight, bias, *options)
    stride, padding, dilation, transposed, output_padding, groups = options
    axes = a.ndim - 2
    stride, padding, dilation, output_padding = (
        tuple(sizes) * (axes // len(sizes)) for sizes in (stride, padding, dilation, output_padding)
    )
    options = stride, padding, dilation, bool(transposed), output_padding, groups
    gradient = get_grad(result)
    put_grad(a, convolution_backward(gradient, a, weight, *options, of_input=True))
    put_grad(weight, convolution_backward(gradient, a, weight, *options, of_input=False))
    if bias is not None:
        put_grad(bias, gradient.sum((0, *range(2, a.ndim))))
    return result


def _convolution_backward_meta(
    gradient: TensorProxy, a: TensorProxy, weight: TensorProxy, *options: Any, of_input: bool
) -> TensorProxy:
    return TensorProxy(like=a if of_input else weight)


def _convolution_backward(
    gradient: torch.Tensor, a: torch.Tensor, weight: torch.Tensor, *options: Any, of_input: bool
) -> torch.Tensor:
    wanted = [of_input, not of_input, False]
    return torch.ops.aten.convolution_backward(gradient, a, weight, None, *options, wanted)[wanted.index(True)]


convolution_backward = executor.register_operator(
    "contract_convolution_backward", meta=_convolution_backward_meta, fn=_convolution_backward
)
"""Gives one gradient a call, so that one which nobody reads is dropped."""
