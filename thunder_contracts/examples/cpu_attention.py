"""An executor around ATen's CPU flash attention, and its contract.

Like a kernel that gets raw pointers, it is not told the last stride of query, key and value, and takes that for 1. An
executor's checker cannot rule other layouts out: it sees proxies, which have no strides. The contract at the end of
this file closes the gap.
"""

from __future__ import annotations

from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.transforms import get_grad, put_grads
from thunder.extend import OperatorExecutor
from torch import Tensor

from thunder_contracts import contract, fresh, non_overlapping, unit_stride

cpu_attention_ex = OperatorExecutor("cpu_attention", version="1")


# 1. The operators. A meta function gives the shapes, and the names by which a contract speaks of the arguments.


def _forward_meta(
    query: TensorProxy,
    key: TensorProxy,
    value: TensorProxy,
    is_causal: bool,
    scale: float | None,
    mask: TensorProxy | None = None,
) -> tuple[TensorProxy, TensorProxy]:
    accumulator = dtypes.float64 if query.dtype is dtypes.float64 else dtypes.float32
    return TensorProxy(like=query), TensorProxy(like=query, shape=query.shape[:-1], dtype=accumulator)


def _bias(mask: Tensor | None, query: Tensor) -> Tensor | None:
    return None if mask is None else query.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)


def _by_pointer(*tensors: Tensor) -> list[Tensor]:
    return [tensor.as_strided(tensor.shape, (*tensor.stride()[:-1], 1)) for tensor in tensors]


def _forward(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None, mask: Tensor | None = None
) -> Any:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(*_by_pointer(query, key, value), 0.0, is_causal, attn_mask=_bias(mask, query), scale=scale)


def _backward_meta(
    grad_out: TensorProxy,
    query: TensorProxy,
    key: TensorProxy,
    value: TensorProxy,
    out: TensorProxy,
    logsumexp: TensorProxy,
    is_causal: bool,
    scale: float | None,
    mask: TensorProxy | None = None,
) -> tuple[TensorProxy, ...]:
    return TensorProxy(like=query), TensorProxy(like=key), TensorProxy(like=value)


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    is_causal: bool,
    scale: float | None,
    mask: Tensor | None = None,
) -> Any:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return kernel(
        grad_out,
        *_by_pointer(query, key, value, out),
        logsumexp,
        0.0,
        is_causal,
        attn_mask=_bias(mask, query),
        scale=scale,
    )


cpu_attention = cpu_attention_ex.register_operator("cpu_attention", meta=_forward_meta, fn=_forward)
cpu_attention_backward = cpu_attention_ex.register_operator("cpu_attention_backward", meta=_backward_meta, fn=_backward)


# 2. When Thunder may use them for `scaled_dot_product_attention`, and how.


def _checker(
    query: TensorProxy,
    key: TensorProxy,
    value: TensorProxy,
    attn_mask: TensorProxy | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> bool:
    plain_mask = attn_mask is None or (attn_mask.dtype is dtypes.bool8 and attn_mask.ndim == 4)
    plain = plain_mask and dropout_p == 0.0 and query.device.type == "cpu" and query.ndim == 4
    return plain and key.shape == value.shape and query.shape[:2] == key.shape[:2]


def _execute(*args: Any, scale: float | None = None) -> TensorProxy:
    query, key, value, mask, _, is_causal = args
    return cpu_attention(query, key, value, is_causal, scale, mask)[0]


def _differentiate(*args: Any, scale: float | None = None) -> TensorProxy:
    query, key, value, mask, _, is_causal = args
    out, logsumexp = cpu_attention(query, key, value, is_causal, scale, mask)
    grads = cpu_attention_backward(get_grad(out), query, key, value, out, logsumexp, is_causal, scale, mask)
    put_grads((query, key, value), grads)
    return out


cpu_attention_ex.register_implementation(
    ltorch.scaled_dot_product_attention, checker=_checker, execution_transform=_execute, grad_transform=_differentiate
)


# 3. The contracts. They ask for no more than the kernel needs, so transposed heads or shared keys are never copied.

contract(
    cpu_attention,
    needs={"query": unit_stride(-1) & non_overlapping, "key value": unit_stride(-1)},
    gives=fresh,
    note="The kernel ignores the last stride. The output copies the query's axis order, which overlap can confuse.",
)
contract(
    cpu_attention_backward,
    needs={"query key value out": unit_stride(-1)},
    gives=fresh,
    note="As forward. The kernel makes `grad_out` contiguous itself.",
)
