"""The operators into which in-place writes are functionalized. Each has its gradient rule here, if it has one."""

from __future__ import annotations

from typing import Any

import torch
from thunder.core import dtypes, prims
from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.transforms import get_grad, put_grad, register_grad

from thunder_contracts.ir.proxies import like_first
from thunder_contracts.ir.symbols import executor
from thunder_contracts.semantics.writes import stores
from thunder_contracts.semantics.writes.markers import new_token
from thunder_contracts.semantics.writes.views import take_view


def constant(like: TensorProxy, **changes: Any) -> TensorProxy:
    """Return a new proxy through which no gradient flows."""
    return TensorProxy(like=like, tags={ProxyTag.DETACHED_AUTOGRAD_GRAPH}, **changes)


def _view_meta(base: TensorProxy, *view: Any, shape: Any, dtype: Any) -> TensorProxy:
    return constant(base, shape=shape, dtype=dtype)


def _store_meta(target: TensorProxy, *args: Any, **options: Any) -> TensorProxy:
    return new_token()


def _view(base: torch.Tensor, *view: Any, **meta: Any) -> torch.Tensor:
    return take_view(base, *view)


view = executor.register_operator("contract_view", meta=_view_meta, fn=_view)
"""Takes a view as eager does. No fusion can turn it into a copy."""

part = executor.register_operator(
    "contract_part", meta=lambda base, *view, shape: TensorProxy(like=base, shape=shape), fn=_view
)
"""The same with a gradient, for a view in which no element repeats."""

store = executor.register_operator("contract_store", meta=_store_meta, fn=stores.store)
"""Writes to real memory. `protect` keeps it in order."""

is_view = executor.register_operator(
    "contract_is_view",
    meta=lambda tensor, base: constant(base, shape=(), dtype=dtypes.bool8),
    fn=lambda tensor, base: base.new_full((), stores.shares_memory(tensor, base), dtype=torch.bool),
)

scatter = executor.register_operator("contract_scatter", meta=like_first, fn=stores.scatter)
"""The pure form of a write to a view. Without a view, it is a copy in the first argument's layout."""

with_gradient = executor.register_operator(
    "contract_with_gradient", meta=like_first, fn=lambda value, _: value.detach()
)
"""Has the values of its first argument, and hands its gradient to the second."""

eager_strides = executor.register_operator("contract_eager_strides", meta=like_first, fn=lambda tensor: tensor)
"""Returns its argument, which its contract has had laid out as in eager."""

adopt_history = executor.register_operator("contract_adopt_history", meta=lambda *_: None, fn=stores.adopt_history)


def view_like(like: TensorProxy, base: TensorProxy, *picked: Any) -> TensorProxy:
    return view(base, *picked, shape=tuple(like.shape), dtype=like.dtype)


def _scatter_gradient(base: TensorProxy, value: TensorProxy, *picked: Any) -> TensorProxy:
    result = scatter(base, value, *picked)
    gradient = get_grad(result)
    if picked:
        put_grad(base, scatter(gradient, 0, *picked))
        gradient = view_like(value, gradient, *picked)
    put_grad(value, gradient)
    return result


def _part_gradient(base: TensorProxy, *picked: Any, shape: Any) -> TensorProxy:
    result = part(base, *picked, shape=shape)
    put_grad(base, scatter(prims.full(base.shape, 0, device=base.device, dtype=base.dtype), get_grad(result), *picked))
    return result


def _with_gradient_gradient(value: TensorProxy, carrier: TensorProxy) -> TensorProxy:
    result = with_gradient(value, None)  # What only carries the gradient is then never computed.
    put_grad(carrier, get_grad(result))
    return result


register_grad(part, _part_gradient)
register_grad(scatter, _scatter_gradient)
register_grad(with_gradient, _with_gradient_gradient)
