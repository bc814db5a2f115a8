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
from thunder.core.trace import TraceCtx, tracectx
from thunder.extend import Executor

from thunder_contracts._compat import claiming as _claiming
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.registry import contract_of, declares_writes
from thunder_contracts.ir.attention import with_float32_mask
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.proxies import static_shape, tensors_in
from thunder_contracts.ir.sizes import is_size, varies
from thunder_contracts.ir.symbols import kind_of, with_bsyms
from thunder_contracts.kernels.attention import operators
from thunder_contracts.kernels.attention.masks import Masks, suits_block_mask, suits_own_kernels
from thunder_contracts.kernels.attention.patterns import Patterns
from thunder_contracts.kernels.attention.problem import ARCHITECTURES_FOR_OWN_KERNELS
from thunder_contracts.plan.call import Call
from thunder_contracts.state import TraceState


def rebind_attention(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Return `trace` with the strided binding for each attention that Thunder would give to cuDNN."""
    executors = state.executors
    if all(executor.name != "cudnn" for executor in executors):
        return trace
    gradients = Gradients.of(trace)

    def goes_to_cudnn(bsym: BoundSymbol) -> bool:
        if bsym.sym is with_float32_mask:  # Thunder's checker asks cuDNN for the mask's gradient, which it cannot give.
            query, key, value, mask, *options = bsym.args
            if gradients.reach(mask):
                return False
            with tracectx(trace):
                args = query, key, value, TensorProxy(like=mask, dtype=query.dtype), *options
            bsym = bsym.from_bsym(sym=ltorch.scaled_dot_product_attention, args=args)
        return getattr(_claiming.claimant(bsym, executors, trace), "name", None) == "cudnn"

    return rebind_where(trace, goes_to_cudnn, executors, _has_own_kernels)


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
            bsym.sym in (ltorch.scaled_dot_product_attention, with_float32_mask) and _can_take(bsym) and chosen(bsym)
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
