"""The binding's operators, and the gradient rule that keeps forward and backward a pair.

Each takes the keywords `dropout_p`, `is_causal` and `scale`, and two that say where things lie:

- `orders`: for each of the output, or the three gradients, an axis order, or None to follow the operand.
- `windows`: empty, or if query, key and value are one packed tensor, the (shape, strides, offset) of each within it.

`attn_mask` is a bias. If its block mask is given, as `blocks`, this package's kernels run in place of cuDNN's, and it
may also be the bits of a bool mask. They also run if lengths vary, which `any_size` says, since cuDNN takes 60 ms or
more to plan each pass for a new one. They then take a bool mask as it is. `factors` multiply the rows of the
output's gradient: see `levelling`.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import dtypes
from thunder.core.devices import to_device
from thunder.core.prims import OpTags
from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.transforms import get_grad, put_grad, register_grad
from thunder.extend import OperatorExecutor

from thunder_contracts.fixups.copy import layout_of
from thunder_contracts.kernels.attention.problem import block_mask_shapes

executor = OperatorExecutor("strided_cudnn")


@cache
def kernels(name: str = "kernels") -> ModuleType:
    """Import cuDNN and Triton only once an operator runs."""
    return import_module(f"{__package__}.{name}")


def _forward_meta(
    query: TensorProxy,
    key: TensorProxy,
    value: TensorProxy,
    attn_mask: TensorProxy | None,
    rng: TensorProxy | None,
    *,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    orders: Any,
    windows: Any,
    blocks: TensorProxy | None = None,
    factors: TensorProxy | None = None,
    any_size: bool = False,
) -> tuple[TensorProxy, TensorProxy]:
    queries, values = (windows[0][0], windows[2][0]) if windows else (query.shape, value.shape)
    rows, width = queries[:3], values[3]
    return TensorProxy(like=query, shape=(*rows, width)), TensorProxy(
        like=query, shape=(*rows, 1), dtype=dtypes.float32
    )


def _attention_meta(*args: Any, **options: Any) -> TensorProxy:
    return _forward_meta(*args, **options)[0]


_attention_meta.__wrapped__ = _forward_meta  # type: ignore[attr-defined]


def _backward_meta(
    grad_out: TensorProxy,
    query: TensorProxy,
    key: TensorProxy,
    value: TensorProxy,
    attn_mask: TensorProxy | None,
    rng: TensorProxy | None,
    out: TensorProxy,
    stats: TensorProxy,
    *,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    orders: Any,
    windows: Any,
    mask_grad: bool,
    blocks: TensorProxy | None = None,
    any_size: bool = False,
) -> tuple[TensorProxy | None, ...]:
    inputs = (query, *((None, None) if windows else (key, value)), attn_mask if mask_grad else None)
    return tuple(None if tensor is None else TensorProxy(like=tensor) for tensor in inputs)


_COSTLY = (OpTags.DONT_AUTO_RECOMPUTE_IN_BACKWARD,)

attention = executor.register_operator(
    "strided_cudnn_sdpa",
    meta=_attention_meta,
    fn=lambda *args, **options: kernels().forward(*args, with_stats=False, **options)[0],
    tags=_COSTLY,
)
attention_forward = executor.register_operator(
    "strided_cudnn_sdpa_fwd",
    meta=_forward_meta,
    fn=lambda *args, **options: kernels().forward(*args, **options),
    tags=_COSTLY,
)
attention_backward = executor.register_operator(
    "strided_cudnn_sdpa_bwd", meta=_backward_meta, fn=lambda *args, **options: kernels().backward(*args, **options)
)

draw_rng = executor.register_operator(
    "strided_cudnn_rng",
    meta=lambda device, draw: TensorProxy(shape=(4,), device=to_device(device), dtype=dtypes.int64),
    fn=lambda device, draw: torch.randint(2**62, (4,), device=device),
    tags=(OpTags.RANDOM_OP,),
)
"""Draws dropout's seed and offset, 16 bytes apart, from torch's generator. `draw` keeps two draws from being merged."""


def additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a bool mask as a bias. Axes that broadcast, but the last, still do."""
    shape = (*layout_of(mask).distinct_shape[:-1], mask.shape[-1])
    bias = mask.new_full(shape, -torch.inf, dtype=dtype)
    return bias.masked_fill_(mask.as_strided(shape, mask.stride()), 0).expand(mask.shape)


def _constant(mask: TensorProxy, dtype: dtypes.dtype, **more: Any) -> TensorProxy:
    return TensorProxy(like=mask, dtype=dtype, tags={ProxyTag.DETACHED_AUTOGRAD_GRAPH}, **more)


def _blocks_meta(attn_mask: TensorProxy, any_size: bool, number: int) -> tuple[TensorProxy, TensorProxy | None]:
    entries, bits = block_mask_shapes(attn_mask.shape)
    blocks = _constant(attn_mask, dtypes.int32, shape=entries)
    return blocks, _constant(attn_mask, dtypes.int64, shape=bits) if dtypes.is_boolean_dtype(attn_mask.dtype) else None


def _level_meta(attn_mask: TensorProxy, any_size: bool, number: int) -> tuple[TensorProxy, TensorProxy]:
    factors = TensorProxy(like=attn_mask, dtype=dtypes.float32, shape=(*attn_mask.shape[:-1], 1))
    return TensorProxy(like=attn_mask), factors


# `number` keeps Thunder from merging two calls across a write to the mask.
as_bias = executor.register_operator(
    "strided_cudnn_bias",
    meta=lambda attn_mask, dtype, number: _constant(attn_mask, dtypes.to_dtype(dtype)),
    fn=lambda attn_mask, dtype, number: additive(attn_mask, dtype),
    tags=_COSTLY,
)
level = executor.register_operator(
    "strided_cudnn_level",
    meta=_level_meta,
    fn=lambda attn_mask, any_size, number: kernels("levelling").levelled(attn_mask, any_size),
    tags=_COSTLY,
)
find_blocks = executor.register_operator(
    "strided_cudnn_block_mask",
    meta=_blocks_meta,
    fn=lambda attn_mask, any_size, number: kernels("block_mask").find_blocks(attn_mask, any_size),
    tags=_COSTLY,
)


def _gradient(
    query: TensorProxy, key: TensorProxy, value: TensorProxy, attn_mask: TensorProxy | None, rng: Any, **options: Any
) -> TensorProxy:
    factors = options.pop("factors", None)
    out, stats = attention_forward(query, key, value, attn_mask, rng, **options)
    incoming = get_grad(out) if factors is None else ltorch.to(get_grad(out) * factors, out.dtype)
    mask_grad = (
        attn_mask is not None
        and dtypes.is_float_dtype(attn_mask.dtype)
        and options.get("blocks") is None
        and ProxyTag.DETACHED_AUTOGRAD_GRAPH not in attn_mask.tags
    )
    options = {**options, "orders": (None,) * 3, "mask_grad": mask_grad}
    grads = attention_backward(incoming, query, key, value, attn_mask, rng, out, stats, **options)
    for tensor, grad in zip((query, key, value, attn_mask), grads):
        if grad is not None:
            put_grad(tensor, grad)
    return out


def _level_gradient(attn_mask: TensorProxy, any_size: bool, number: int) -> tuple[TensorProxy, TensorProxy]:
    bias, factors = level(attn_mask, any_size, number)
    put_grad(attn_mask, get_grad(bias))
    return bias, factors


register_grad(attention, _gradient)
register_grad(level, _level_gradient)
