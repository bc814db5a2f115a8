"""Twins of some of Thunder's symbols, with the same forward and another gradient rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol
from thunder.core.transforms import get_grad, put_grad, register_grad

from thunder_contracts.ir.proxies import widened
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
