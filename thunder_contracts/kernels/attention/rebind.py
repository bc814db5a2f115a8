"""Put the strided binding where Thunder would use its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import dtypes
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.extend import Executor

from thunder_contracts._compat import claiming as _claiming
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.builtin.cudnn_limits import is_candidate
from thunder_contracts.contracts.registry import contract_of, declares_writes
from thunder_contracts.ir.attention import with_float32_mask
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.proxies import static_shape, tensors_in
from thunder_contracts.ir.sizes import is_size, varies
from thunder_contracts.ir.symbols import kind_of, with_bsyms
from thunder_contracts.kernels.attention import operators
from thunder_contracts.kernels.attention.masks import Masks, suits_block_mask, suits_own_kernels
from thunder_contracts.kernels.attention.patterns import Patterns
from thunder_contracts.kernels.attention.problem import ARCHITECTURES_FOR_OWN_KERNELS, Problem, row_major
from thunder_contracts.plan.call import Call
from thunder_contracts.state import TraceState

_WIDEST_HEAD = 256


def bypass_cudnns_checker(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Have cuDNN's executor claim what the strided binding might take. `rebind_attention` then asks cuDNN itself."""
    state.executors = [
        _claiming.with_checker(executor, _may_take) if executor.name == "cudnn" else executor
        for executor in state.executors
    ]
    _claiming.use_executors(state.executors)
    return trace


def _may_take(bsym: BoundSymbol) -> bool:
    if bsym.sym is not ltorch.scaled_dot_product_attention or not is_candidate(bsym.args[0]):
        return False
    widths = (static_shape(tensor)[-1] for tensor in bsym.args[:3])
    return all(width % 8 == 0 and width <= _WIDEST_HEAD for width in widths)


def rebind_attention(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Return `trace` with the strided binding for each attention that goes to cuDNN. Thunder's own gets no call."""
    executors = state.executors
    if all(executor.name != "cudnn" for executor in executors):
        return trace
    gradients = Gradients.of(trace)

    def goes_to_cudnn(bsym: BoundSymbol) -> bool:
        mask_grad = bsym.args[3] is not None and gradients.reach(bsym.args[3])
        if bsym.sym is with_float32_mask and mask_grad:  # cuDNN gives a mask's gradient only in the query's dtype.
            return False
        claimant = _claiming.claimant(bsym.from_bsym(sym=ltorch.scaled_dot_product_attention), executors, trace)
        if getattr(claimant, "name", None) != "cudnn" or not _can_take(bsym):
            return False
        return operators.kernels("plans").has_plans(_as_problem(bsym, mask_grad), gradients.reach(bsym.output))

    trace = rebind_where(trace, goes_to_cudnn, executors, _has_own_kernels)
    state.executors = [executor for executor in executors if executor.name != "cudnn"]
    _claiming.use_executors(state.executors)
    return trace


def _as_problem(bsym: BoundSymbol, mask_grad: bool) -> Problem:
    """Return the backward of an attention, at the sizes that were traced, with each tensor row-major."""
    query, key, value, mask, dropout_p, is_causal = bsym.args
    queries, keys, values = map(static_shape, (query, key, value))
    out, dtype, bias = (*queries[:3], values[3]), _thunder.to_torch(query.dtype), None
    if mask is not None:
        *leading, rows, _ = static_shape(mask)
        shape, strides, _ = row_major((*leading, queries[2] if mask_grad else rows, keys[2]))
        bias = shape, strides, dtype if mask.dtype is dtypes.bool8 else _thunder.to_torch(mask.dtype)
    operands = tuple(map(row_major, (queries, keys, values, out, out)))
    settings = dropout_p, is_causal, bsym.kwargs["scale"], (None,), mask_grad
    return Problem(query.device.index, dtype, operands, None, bias, *settings)


def _has_own_kernels(tensor: TensorProxy) -> bool:
    return torch.cuda.get_device_capability(tensor.device.index)[0] in ARCHITECTURES_FOR_OWN_KERNELS


def rebind_where(
    trace: TraceCtx,
    chosen: Callable[[BoundSymbol], bool],
    executors: Sequence[Executor] = (),
    has_own_kernels: Callable[[TensorProxy], bool] = lambda tensor: True,
) -> TraceCtx:
    """Return `trace` with the strided binding for each `chosen` attention that it can take."""
    draws = count()
    writing_executors = list(filter(declares_writes, executors))

    def may_write(bsym: BoundSymbol) -> bool:
        if kind_of(bsym):
            return bool(Call(bsym, contract_of(bsym.sym), symbolic=True).changed)
        if bsym.sym.executor is not None or _thunder.is_in_place(bsym):
            return True
        return any(bsym.sym.id in executor.implmap for executor in writing_executors) or any(
            map(may_write, bsym.subsymbols)
        )

    bsyms = trace.bound_symbols
    gradients = Gradients(trace)
    gradients.follow(bsyms)
    patterns = Patterns(bsyms, may_write, gradients)
    masks = Masks(patterns)

    def prepared(bsym: BoundSymbol, position: int) -> dict[str, Any]:
        query, key, _, mask, *_ = bsym.args
        may_be_own = suits_own_kernels(bsym) and has_own_kernels(query)
        any_size = may_be_own and varies((query.shape[2], key.shape[2]))
        given: dict[str, Any] = {"any_size": True} if any_size else {}
        if mask is None:
            return {**given, "attn_mask": None}
        shared = patterns.unexpanded(mask)
        has_blocks = may_be_own and not gradients.reach(mask) and suits_block_mask(bsym, shared, any_size)
        mask = shared if has_blocks else mask
        if gradients.reach(bsym.output):
            mask, factors = masks.levelled(mask, key, position, any_size)
            given |= {} if factors is None else {"factors": factors}
        if has_blocks:
            return given | masks.blocks(mask, position, any_size)
        return given | {"attn_mask": mask if any_size else masks.bias(mask, query.dtype, position)}

    def replacement(position: int, bsym: BoundSymbol) -> list[BoundSymbol]:
        if not (
            bsym.sym in (ltorch.scaled_dot_product_attention, with_float32_mask) and chosen(bsym) and _can_take(bsym)
        ):
            return [bsym]
        with _thunder.recording(trace) as recorded:
            rng = operators.draw_rng(bsym.output.device.device_str(), next(draws)) if bsym.args[4] else None
            given = prepared(bsym, position)
        recorded.append(
            _rebound(bsym, patterns, len(bsyms) if gradients.reach(bsym.output) else position, rng, **given)
        )
        origin = {"source_filename": bsym.source_filename, "source_positions": bsym.source_positions}
        return [_thunder.rebound(new, tags=set(bsym.tags), **origin) for new in recorded]

    return with_bsyms(trace, [new for position, bsym in enumerate(bsyms) for new in replacement(position, bsym)])


def _can_take(bsym: BoundSymbol) -> bool:
    query, key, value, mask, *numbers = bsym.args
    tensors = list(tensors_in(bsym.args))
    return (
        not any(isinstance(number, Proxy) or is_size(number) for number in (*numbers, *bsym.kwargs.values()))
        and all(type(t) is TensorProxy and t.device == query.device and 0 not in static_shape(t) for t in tensors)
        and query.dtype in (dtypes.float16, dtypes.bfloat16)
        and all((t.dtype, t.ndim, t.shape[0]) == (query.dtype, 4, query.shape[0]) for t in (query, key, value))
        and (mask is None or 2 <= mask.ndim <= 4)
    )


def _rebound(
    bsym: BoundSymbol,
    patterns: Patterns,
    last_read: int,
    rng: TensorProxy | None,
    attn_mask: TensorProxy | None,
    **more: Any,
) -> BoundSymbol:
    query, key, value, _, dropout_p, is_causal = bsym.args
    fewer = [patterns.ungrouped(tensor, last_read) for tensor in (key, value)]
    if fewer[0].shape[1] == fewer[1].shape[1]:
        key, value = fewer
    operands, windows = [query, key, value], ()
    if packed := patterns.packed(operands):
        operands, windows = [packed[0]] * 3, tuple(map(tuple, packed[1]))  # type: ignore[assignment]
    settings = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": bsym.kwargs["scale"], "windows": windows}
    orders = (patterns.wanted_order(bsym.output),)
    return operators.attention.bind(*operands, attn_mask, rng, **settings, **more, orders=orders, output=bsym.output)
