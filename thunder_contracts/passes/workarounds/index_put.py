"""Thunder's `index_put` hands the gradient of the values to an index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import thunder.torch as ltorch
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol
from thunder.core.transforms import get_grad, put_grad, register_grad

index_put = Symbol("index_put_with_gradient", meta=ltorch.index_put, id="thunder_contracts.index_put")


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
