"""The functions behind the operators of the binding. Their contracts have been enforced by the time they run.

The GPU often waits for these, so whatever does not depend on an address is left to the plan, which is cached.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from thunder_contracts.kernels.attention.block_launch import Attention
from thunder_contracts.kernels.attention.operators import additive
from thunder_contracts.kernels.attention.plans import backward_plan, forward_plan
from thunder_contracts.kernels.attention.problem import Problem


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    rng: Tensor | None,
    *,
    blocks: Tensor | None = None,
    factors: Tensor | None = None,
    any_size: bool = False,
    with_stats: bool = True,
    **options: Any,
) -> list[Tensor | None]:
    """Return the output and the statistics. `factors` are for the gradient rule alone."""
    if any_size or blocks is not None:
        return Attention(query, key, value, attn_mask, rng, blocks, any_size=any_size, **options).forward(with_stats)
    attn_mask = _as_bias(attn_mask, query)
    problem = _describe(query, key, value, attn_mask, (), with_stats, False, **options)
    return forward_plan(problem).run(query, key, value, attn_mask, rng)


def backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    rng: Tensor | None,
    out: Tensor,
    stats: Tensor,
    *,
    mask_grad: bool,
    blocks: Tensor | None = None,
    any_size: bool = False,
    **options: Any,
) -> list[Tensor | None]:
    """Return the gradients of query, key, value and mask."""
    if any_size or blocks is not None:
        attention = Attention(query, key, value, attn_mask, rng, blocks, any_size=any_size, **options)
        return attention.backward(out, stats, grad_out, mask_grad)
    attn_mask = _as_bias(attn_mask, query)
    more = (out.shape, out.stride(), 0), (grad_out.shape, grad_out.stride(), 0)
    deterministic = torch.are_deterministic_algorithms_enabled()
    problem = _describe(query, key, value, attn_mask, more, mask_grad, deterministic, **options)
    return backward_plan(problem).run(query, key, value, attn_mask, rng, out, stats, grad_out)


def _as_bias(mask: Tensor | None, query: Tensor) -> Tensor | None:
    """Return `mask` as a bias. The transform converts a bool mask beforehand, but a direct caller need not."""
    return additive(mask, query.dtype) if mask is not None and mask.dtype is torch.bool else mask


def _describe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    more: tuple[Any, ...],
    extra: bool,
    deterministic: bool,
    *,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    orders: Any,
    windows: Any,
) -> Problem:
    if windows:
        operands, packed = windows, query.shape
    else:
        operands = (query.shape, query.stride(), 0), (key.shape, key.stride(), 0), (value.shape, value.stride(), 0)
        packed = None
    described = None if bias is None else (bias.shape, bias.stride(), bias.dtype)
    settings = dropout_p, is_causal, scale, orders, extra, deterministic
    return Problem(query.get_device(), query.dtype, (*operands, *more), packed, described, *settings)
