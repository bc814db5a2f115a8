"""Where no kernel takes an attention, Thunder's formula gives NaN for a row with no key, and rounds the scores to half.

Its symbol also takes the root of the scale, has no `enable_gqa`, and fails on a float32 mask beside half operands.
"""

from __future__ import annotations

import math

import thunder.torch as ltorch
import torch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.core.transforms import get_grad, put_grad, register_grad

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.attention import note_switches
from thunder_contracts.ir.proxies import static_shape
from thunder_contracts.ir.symbols import executor, replaced, substituted, with_lines
from thunder_contracts.passes.state import TraceState


def _mask_meta(attn_mask: TensorProxy, query: TensorProxy) -> TensorProxy:
    return TensorProxy(like=attn_mask, dtype=query.dtype)


def _mask_gradient(attn_mask: TensorProxy, query: TensorProxy) -> TensorProxy:
    result = attention_mask(attn_mask, query)
    put_grad(attn_mask, ltorch.to(get_grad(result), attn_mask.dtype))
    return result


attention_mask = executor.register_operator("contract_attention_mask", meta=_mask_meta, fn=lambda mask, query: mask)
"""Returns the mask, which its contract has had cast."""
register_grad(attention_mask, _mask_gradient)


def _traced(
    query: TensorProxy,
    key: TensorProxy,
    value: TensorProxy,
    attn_mask: TensorProxy | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> TensorProxy:
    if enable_gqa:
        key, value = (ltorch.repeat_interleave(t, query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    if scale is not None and scale < 0:
        query, scale = ltorch.neg(query), -scale
    if attn_mask is not None and dtypes.is_float_dtype(attn_mask.dtype):
        if autocast := _compilation.autocast_dtype(query.device.type):
            attn_mask = attn_mask if attn_mask.dtype in (autocast, dtypes.float64) else ltorch.to(attn_mask, autocast)
        elif attn_mask.dtype != query.dtype:
            attn_mask = attention_mask(attn_mask, query)
    result = ltorch.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)
    note_switches(_thunder.latest_line())
    return result


REPLACEMENTS = {torch.nn.functional.scaled_dot_product_attention: _traced}


def use_eagers_formula(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Give each attention the parts that torch's math kernel has. They run only if no executor claims the whole."""

    def lines_for(bsym: BoundSymbol) -> list[BoundSymbol] | None:
        if bsym.sym != ltorch.scaled_dot_product_attention:
            return None
        return [_thunder.rebound(bsym, subsymbols=replaced(trace, bsym, _attention))]

    return with_lines(trace, substituted(trace.bound_symbols, lines_for))


def _attention(
    query: TensorProxy,
    key: TensorProxy,
    value: TensorProxy,
    attn_mask: TensorProxy | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
) -> TensorProxy:
    dtype = query.dtype
    wide = dtype if dtype is dtypes.float64 else dtypes.float32
    query, key, value = (ltorch.to(tensor, wide) for tensor in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = ltorch.matmul(ltorch.mul(query, scale), ltorch.transpose(key, -2, -1))
    if is_causal:
        scores = ltorch.tril(scores, fill_value=-math.inf)
    if attn_mask is None or 0 in static_shape(scores):
        weights = ltorch.softmax(scores, -1)
    else:
        is_bool = dtypes.is_boolean_dtype(attn_mask.dtype)
        scores = (
            ltorch.where(attn_mask, scores, -math.inf) if is_bool else ltorch.add(scores, ltorch.to(attn_mask, wide))
        )
        no_key = ltorch.eq(ltorch.amax(scores, -1, True), -math.inf)
        weights = ltorch.where(no_key, 0.0, ltorch.softmax(ltorch.where(no_key, 0.0, scores), -1))
    # Thunder's dropout of everything is a constant, which would leave query and key without a gradient.
    kept = ltorch.mul(weights, 0.0) if dropout_p == 1 else ltorch.dropout(weights, dropout_p)
    return ltorch.to(ltorch.matmul(kept, value), dtype)
