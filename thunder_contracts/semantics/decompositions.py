"""Decompositions of our own, for operators on a model's hot path that Thunder gets wrong.

Any other such operator is left to torch by `trust.py`, which needs no formula.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import thunder.torch as ltorch
from thunder.core import dtypes, prims
from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import autodiff as _autodiff
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.proxies import static_shape, tensors_in, widened
from thunder_contracts.ir.sizes import fix_sizes, require_equal, varies
from thunder_contracts.ir.symbols import replaced, rewritten
from thunder_contracts.semantics import gradient_rules
from thunder_contracts.semantics.writes.memory import has_write
from thunder_contracts.state import TraceState


def _relu(a: TensorProxy, inplace: bool) -> TensorProxy:
    """Trace a `relu` that keeps NaN. Thunder's turns it into zero."""
    return ltorch.where(a <= 0, 0, a)


def _in_float32(function: Callable[..., TensorProxy], a: TensorProxy, /, *args: Any, **kwargs: Any) -> TensorProxy:
    """Trace `function` in float32, and cast the result to the dtype of `a`.

    Thunder rounds between subsymbols. A norm's gradient is a difference of two, and may lose most of its digits.
    """
    return ltorch.to(function(widened(a), *args, **kwargs), a.dtype)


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
    """Trace attention as torch's math kernel computes it.

    Thunder's gives NaN for a row with no key, and rounds the scores to half precision.
    """
    dtype = query.dtype
    query, key, value = map(widened, (query, key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = ltorch.matmul(ltorch.mul(query, scale), ltorch.transpose(key, -2, -1))
    if is_causal:
        rows, columns = (
            prims.iota(size, start=0, step=1, device=scores.device, dtype=dtypes.int64) for size in scores.shape[-2:]
        )
        attn_mask = ltorch.ge(ltorch.unsqueeze(rows, 1), columns)
    if attn_mask is not None and dtypes.is_boolean_dtype(attn_mask.dtype):
        scores = ltorch.add(scores, ltorch.to(ltorch.where(attn_mask, 0.0, -math.inf), scores.dtype))
    elif attn_mask is not None:
        scores = ltorch.add(scores, ltorch.to(attn_mask, scores.dtype))
    if 0 in static_shape(scores):
        weights = scores
    else:
        no_key = ltorch.eq(ltorch.amax(scores, -1, True), -math.inf)
        weights = ltorch.where(no_key, 0.0, ltorch.softmax(ltorch.where(no_key, 0.0, scores), -1))
    # Thunder's dropout of everything is a constant, which would leave query and key without a gradient.
    kept = ltorch.mul(weights, 0.0) if dropout_p == 1 else ltorch.dropout(weights, dropout_p)
    return ltorch.to(ltorch.matmul(kept, value), dtype)


def attention_of_any_size(symbol: Symbol, *args: Any, scale: float | None) -> TensorProxy:
    """Trace one of the symbols for attention, whose lengths may vary. Thunder's own causal mask takes no `Size`."""
    fix_sizes([_thunder.shape_of(tensor)[-1] for tensor in args[:3]])  # Each width has its own kernels.
    query, key, value, mask, _, is_causal = args
    scores = *_thunder.shape_of(query)[:-1], _thunder.shape_of(key)[-2]
    require_equal(_thunder.shape_of(key)[:-1], _thunder.shape_of(value)[:-1])  # torch's fake attention checks none.
    require_equal(_thunder.shape_of(query)[:-2], _thunder.shape_of(key)[:-2])
    require_equal(scores, () if mask is None else _thunder.shape_of(mask))
    return (_thunder.with_formula(symbol, _attention) if is_causal and varies(args) else symbol)(*args, scale=scale)


def _instance_norm(a: TensorProxy, running_mean: Any, running_var: Any, *options: Any) -> TensorProxy:
    """Trace the norm and update its running statistics. Thunder's updates a copy, which nvFuser cannot compile."""
    result, (*_, momentum, _) = ltorch.instance_norm(a, None, None, *options), options
    statistics = (ltorch.mean(each, 0) for each in _statistics(a, tuple(range(2, a.ndim))))
    _update((running_mean, running_var), statistics, momentum)
    return result


def batch_norm_of_any_size(a: TensorProxy, running_mean: Any, running_var: Any, *options: Any) -> TensorProxy:
    """Trace the norm. Thunder's divides one size by another to update the running variance."""
    *_, training, momentum, _ = options
    if not (training and varies(a)):
        return ltorch.batch_norm(a, running_mean, running_var, *options)
    result = ltorch.batch_norm(a, None, None, *options)
    _update((running_mean, running_var), _statistics(a, (0, *range(2, a.ndim))), momentum)
    return result


def _statistics(a: TensorProxy, axes: tuple[int, ...]) -> tuple[TensorProxy, TensorProxy]:
    """Trace the mean and the unbiased variance, for any sizes."""
    wide, count = widened(a), gradient_rules.count_along(a, axes)
    centred = wide - (mean := ltorch.sum(wide, axes, keepdim=True) / count)
    return ltorch.squeeze(mean, axes), ltorch.sum(centred * centred, axes) / (count - 1)


def _update(running: Iterable[TensorProxy | None], seen: Iterable[TensorProxy], momentum: float) -> None:
    for old, statistic in zip(running, seen):
        if old is not None:
            new = ltorch.to(ltorch.add(ltorch.mul(old, 1 - momentum), statistic, alpha=momentum), old.dtype)
            new.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
            prims.copy_(new, old, grad_enabled=False)


def _is_differentiated(bsym: BoundSymbol) -> bool:
    return _compilation.gets_a_backward(bsym) and not _autodiff.executor_grad_rule(bsym)


def _trains_in_half(bsym: BoundSymbol) -> bool:
    return bsym.args[0].dtype in (dtypes.float16, dtypes.bfloat16) and _compilation.gets_a_backward(bsym)


def _trains_in_half_on_a_gpu(bsym: BoundSymbol) -> bool:
    return _trains_in_half(bsym) and bsym.args[0].device.type == "cuda"


class Decomposition(NamedTuple):
    """How to trace a symbol anew.

    Attributes:
        function: Takes the symbol's arguments.
        when: Whether it applies to a call.
        keeps_symbol: Whether only the subsymbols change, so that an executor can still take the call whole.
        is_reported: Whether Thunder's result is wrong for any values, so that the report names the call.
        within: The symbol among whose subsymbols alone it applies.
    """

    function: Callable[..., Any]
    when: Callable[[BoundSymbol], bool] = lambda bsym: True
    keeps_symbol: bool = True
    is_reported: bool = False
    within: Symbol | None = None


DECOMPOSITIONS: dict[Symbol, Decomposition] = {
    ltorch.relu: Decomposition(_relu, lambda bsym: _thunder.is_inexact(bsym.output)),
    ltorch.scaled_dot_product_attention: Decomposition(_attention),
    ltorch.batch_norm: Decomposition(partial(_in_float32, _thunder.batch_norm_of_any_dtypes), _trains_in_half),
    ltorch.group_norm: Decomposition(partial(_in_float32, ltorch.group_norm), _trains_in_half),
    ltorch.layer_norm: Decomposition(partial(_in_float32, ltorch.layer_norm), _trains_in_half),
    ltorch.gelu: Decomposition(partial(_in_float32, ltorch.gelu), _trains_in_half),
    ltorch.instance_norm: Decomposition(_instance_norm, has_write, keeps_symbol=False, is_reported=True),
    ltorch.silu: Decomposition(gradient_rules.silu, lambda b: _trains_in_half(b) and _is_differentiated(b), False),
    prims.convolution: Decomposition(gradient_rules.convolution, _is_differentiated, keeps_symbol=False),
    prims.take: Decomposition(
        gradient_rules.take, _trains_in_half_on_a_gpu, False, is_reported=True, within=ltorch.getitem
    ),
}


def _decompositions_in(bsym: BoundSymbol, outer: tuple[Symbol, ...] = ()) -> Iterator[tuple[int, Decomposition]]:
    """Yield the id of `bsym`, and of each subsymbol at any depth, for which a row of the table is meant."""
    found = DECOMPOSITIONS.get(bsym.sym)
    if found and (found.within is None or found.within in outer):
        is_plain = all(type(tensor) is TensorProxy for tensor in tensors_in(bsym.args))
        if is_plain and not dtypes.is_complex_dtype(bsym.output.dtype) and found.when(bsym):
            yield id(bsym), found
    for sub in bsym.subsymbols:
        yield from _decompositions_in(sub, (*outer, bsym.sym))


def decompose(trace: TraceCtx, state: TraceState) -> TraceCtx:
    trace = rewritten(trace, lambda bsym: None)  # This parts each call with `inplace=True` from its copy.
    chosen = dict(pair for bsym in trace.bound_symbols for pair in _decompositions_in(bsym))

    def replacement(bsym: BoundSymbol) -> list[BoundSymbol] | None:
        if (found := chosen.get(id(bsym))) is None:
            return None
        bsyms = replaced(trace, bsym, found.function)
        return [_thunder.rebound(bsym, subsymbols=bsyms)] if found.keeps_symbol else bsyms

    return rewritten(trace, replacement)


def wrongly_decomposed(trace: TraceCtx, state: TraceState) -> Iterator[BoundSymbol]:
    gradients = Gradients.of(trace)
    for bsym in trace.bound_symbols:
        matters = gradients.reach(bsym.output) or bsym.sym is ltorch.instance_norm
        if matters and any(found.is_reported for _, found in _decompositions_in(bsym)):
            yield bsym
