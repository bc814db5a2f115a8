"""The functions behind the operators of the binding. Their contracts have been enforced by the time they run.

The GPU often waits for these, so whatever does not depend on an address is left to the plan, which is cached.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from thunder_contracts.attention.plans import backward_plan, forward_plan
from thunder_contracts.attention.problem import Problem
from thunder_contracts.runtime.copy import layout_of


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    rng: Tensor | None,
    *,
    with_stats: bool = True,
    **options: Any,
) -> list[Tensor | None]:
    """Return the output and the statistics."""
    bias = _additive(attn_mask, query.dtype)
    problem = _describe(query, key, value, bias, (), with_stats, False, **options)
    return forward_plan(problem).run(query, key, value, bias, rng)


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
    **options: Any,
) -> list[Tensor | None]:
    """Return the gradients of query, key, value and mask."""
    bias = _additive(attn_mask, query.dtype)
    more = (out.shape, out.stride(), 0), (grad_out.shape, grad_out.stride(), 0)
    deterministic = torch.are_deterministic_algorithms_enabled()
    problem = _describe(query, key, value, bias, more, mask_grad, deterministic, **options)
    return backward_plan(problem).run(query, key, value, bias, rng, out, stats, grad_out)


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


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Return a bool mask as a bias, which is all that cuDNN takes. Axes that broadcast, but the last, still do."""
    if mask is None or mask.dtype is not torch.bool:
        return mask
    shape = (*layout_of(mask).distinct_shape[:-1], mask.shape[-1])
    bias = mask.new_full(shape, -torch.inf, dtype=dtype)
    return bias.masked_fill_(mask.as_strided(shape, mask.stride()), 0).expand(mask.shape)
