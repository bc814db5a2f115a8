"""The operators that a region has in place of some of Thunder's primitives. Each also runs unfused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from thunder.core import dtypes, prims
from thunder.core.devices import to_device
from thunder.core.proxies import TensorProxy
from thunder.core.transforms import get_grad, put_grad

from thunder_contracts._compat import inductor as _inductor
from thunder_contracts.ir.symbols import executor


def _seeds_meta(count: int, device: str, direction: str) -> tuple[TensorProxy, ...]:
    return tuple(TensorProxy(shape=(2,), device=to_device(device), dtype=dtypes.int64) for _ in range(count))


def _seeds(count: int, device: str, direction: str) -> tuple[torch.Tensor, ...]:
    return torch.randint(2**62, (count, 2), device=device).unbind()  # Two a row keep each aligned.


seeds = executor.register_operator("contract_seeds", meta=_seeds_meta, fn=_seeds, tags=(prims.OpTags.RANDOM_OP,))
"""Draws a seed for each `uniform` of one pass from torch's generator."""


def _uniform_meta(seed: TensorProxy, shape: Sequence[int], low: float, high: float, dtype: torch.dtype) -> TensorProxy:
    return TensorProxy(like=seed, shape=shape, dtype=dtypes.to_dtype(dtype))


def _uniform(seed: torch.Tensor, shape: Sequence[int], low: float, high: float, dtype: torch.dtype) -> torch.Tensor:
    values = (_inductor.random(shape, seed) * (high - low) + low).to(dtype)
    return torch.where(values == high, low, values)  # Rounding may reach the end that is excluded.


uniform = executor.register_operator("contract_uniform", meta=_uniform_meta, fn=_uniform)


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


def convolution_gradient(a: TensorProxy, weight: TensorProxy, bias: TensorProxy | None, *options: Any) -> TensorProxy:
    """Thunder's own rule spreads the gradient with zeros and convolves again, which is several times slower."""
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


def _ordered(a: torch.Tensor, ranks: Sequence[int]) -> torch.Tensor:
    order = sorted(range(len(ranks)), key=lambda axis: -ranks[axis])
    return a.permute(order).contiguous().permute([order.index(axis) for axis in range(len(ranks))])


ordered = executor.register_operator("contract_ordered", meta=lambda a, ranks: TensorProxy(like=a), fn=_ordered)
"""`stride_order`, which torch's executor does by a write."""
