"""The functions behind the operators of the binding. Their contracts have been enforced by the time they run."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from thunder_contracts import _compat
from thunder_contracts.cudnn.lengths import lengths_of
from thunder_contracts.cudnn.plans import Plan, Uid, backward_plan, forward_plan
from thunder_contracts.cudnn.problem import Problem
from thunder_contracts.fixups.copy import layout_of


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    rng: Tensor | None,
    *,
    with_stats: bool = True,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    bias = _additive(attn_mask, query.dtype)
    problem, pointers = _describe((query, key, value), bias, rng, with_stats, False, **options)
    plan = forward_plan(problem)
    output, statistics = plan.results
    out = query.new_empty_strided(output.shape, output.strides)
    pointers[Uid.OUT] = out.data_ptr()
    stats = None
    if with_stats:
        stats = query.new_empty(statistics.shape, dtype=torch.float32)
        pointers[Uid.STATS] = stats.data_ptr()
    _run(plan, pointers, query, bias)
    return out, stats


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
    bias = _additive(attn_mask, query.dtype)
    deterministic = torch.are_deterministic_algorithms_enabled()
    problem, pointers = _describe((query, key, value, out, grad_out), bias, rng, mask_grad, deterministic, **options)
    plan = backward_plan(problem)
    if problem.packed:
        buffers = [query.new_empty(query.shape)] * 3
        grads: list[Tensor | None] = [buffers[0], None, None, None]
    else:
        buffers = [query.new_empty_strided(window.shape, window.strides) for window in plan.results]
        grads = [*buffers, None]
    for uid, buffer, window in zip((Uid.GRAD_Q, Uid.GRAD_K, Uid.GRAD_V), buffers, plan.results):
        pointers[uid] = buffer.data_ptr() + window.offset * buffer.itemsize
    pointers[Uid.STATS] = stats.data_ptr()
    if mask_grad and bias is not None:
        grads[3] = grad_bias = bias.new_empty(bias.shape)
        pointers[Uid.GRAD_BIAS] = grad_bias.data_ptr()
    if plan.skips_padding:  # cuDNN does not promise to write the gradients of keys that it skips.
        _compat.zero_all(buffers[1:])
    _run(plan, pointers, query, bias)
    return grads


def _run(plan: Plan, pointers: dict[Uid, int], query: Tensor, bias: Tensor | None) -> None:
    if plan.skips_padding and bias is not None:
        lengths = lengths_of(bias, query.shape[0], query.shape[2])
        pointers[Uid.QUERY_LENGTHS] = lengths.data_ptr()
        pointers[Uid.KEY_LENGTHS] = lengths.data_ptr() + lengths.nbytes // 2
    plan.run(pointers)


def _describe(
    tensors: tuple[Tensor, ...],
    bias: Tensor | None,
    rng: Tensor | None,
    extra: bool,
    deterministic: bool,
    *,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    orders: Any,
    windows: Any,
) -> tuple[Problem, dict[Uid, int]]:
    query = tensors[0]
    operands = (*windows, *((tensor.shape, tensor.stride(), 0) for tensor in tensors[len(windows) :]))
    itemsize = query.itemsize
    pointers = {uid: t.data_ptr() + operand[2] * itemsize for uid, t, operand in zip(_OPERANDS, tensors, operands)}
    described = None
    if bias is not None:
        described = bias.shape, bias.stride(), bias.dtype
        pointers[Uid.BIAS] = bias.data_ptr()
    if rng is not None:
        pointers[Uid.SEED] = rng.data_ptr()
        pointers[Uid.OFFSET] = rng.data_ptr() + 16
    settings = dropout_p, is_causal, scale, orders, extra, deterministic
    return Problem(query.device, query.dtype, operands, bool(windows), described, *settings), pointers


_OPERANDS = (Uid.Q, Uid.K, Uid.V, Uid.OUT, Uid.GRAD_OUT)


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Return a bool mask as a bias, which is all that cuDNN takes. Axes that broadcast, but the last, still do."""
    if mask is None or mask.dtype is not torch.bool:
        return mask
    shape = (*layout_of(mask).distinct_shape[:-1], mask.shape[-1])
    bias = mask.new_full(shape, -torch.inf, dtype=dtype)
    return bias.masked_fill_(mask.as_strided(shape, mask.stride()), 0).expand(mask.shape)
