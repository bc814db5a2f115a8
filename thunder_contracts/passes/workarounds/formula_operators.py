"""The formulas that take an operator or a gradient rule of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol
from thunder.core.transforms import get_grad, put_grad, register_grad
from thunder.executors import torchex

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.proxies import static_value

index_put = Symbol("index_put_with_gradient", meta=ltorch.index_put, id="thunder_contracts.index_put")
"""Thunder hands the gradient of the values to an index."""


def _index_put_gradient(a: TensorProxy, indices: Sequence[TensorProxy], values: TensorProxy, accumulate: bool) -> Any:
    result = ltorch.index_put(a, indices, values, accumulate)
    gradient = get_grad(result)
    put_grad(a, gradient if accumulate else ltorch.index_put(gradient, indices, ltorch.zeros_like(values), False))
    picked = ltorch.getitem(gradient, tuple(indices))
    sizes = (1,) * (picked.ndim - values.ndim) + tuple(values.shape)
    axes = tuple(axis for axis, size in enumerate(picked.shape) if size != sizes[axis - picked.ndim])
    put_grad(values, ltorch.reshape(ltorch.sum(picked, axes, True) if axes else picked, values.shape))
    return result


register_grad(index_put, _index_put_gradient)


def _resampled_meta(a: TensorProxy, size: Sequence[int], align_corners: bool, *scales: float) -> TensorProxy:
    return TensorProxy(like=a, shape=(*a.shape[:2], *size))


def _backward_meta(gradient: TensorProxy, size: Sequence[int], shape: Sequence[int], *options: Any) -> TensorProxy:
    return TensorProxy(like=gradient, shape=shape)


_aten = torch.ops.aten
_bilinear = _thunder.operator(
    torchex.ex, "upsample_bilinear2d", _aten.upsample_bilinear2d.default, meta=_resampled_meta
)
_bilinear_backward = _thunder.operator(
    torchex.ex, "upsample_bilinear2d_backward", _aten.upsample_bilinear2d_backward.default, meta=_backward_meta
)


def bilinear(a: TensorProxy, size: None, scale: Any, *options: Any) -> TensorProxy:
    """Thunder places the samples by the rounded size, and torch by the scale that it is given."""
    scales = tuple(map(static_value, scale if isinstance(scale, (tuple, list)) else (scale, scale)))
    sizes = tuple(int(length * factor) for length, factor in zip(a.shape[2:], scales))
    return _bilinear(a, sizes, False, *scales)


def _bilinear_gradient(a: TensorProxy, size: Sequence[int], *options: Any) -> TensorProxy:
    result = _bilinear(a, size, *options)
    put_grad(a, _bilinear_backward(get_grad(result), size, tuple(a.shape), *options))
    return result


register_grad(_bilinear, _bilinear_gradient)
