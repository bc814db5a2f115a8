"""Calls whose decomposition in Thunder gives another value or gradient than torch's, restated so that it does not.

`FORMULAS` has one row for each. Most differ only at special values, such as a bound, a tie, a zero or an overflow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import thunder.torch as ltorch
from thunder.core import dtypes
from thunder.core.compile_data import using_symbolic_values
from thunder.core.proxies import NumberProxy, TensorProxy
from thunder.core.pytree import tree_iter
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx
from thunder.torch import where

from thunder_contracts._compat import autodiff as _autodiff
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.proxies import static_value, tensors_in, widened
from thunder_contracts.ir.symbols import replaced, with_lines
from thunder_contracts.passes.prologue import require_traced_sizes
from thunder_contracts.passes.state import TraceState
from thunder_contracts.passes.workarounds import interpolation, losses
from thunder_contracts.passes.workarounds.index_put import index_put


def _sigmoid(a: TensorProxy) -> TensorProxy:
    wide = widened(a)
    small = ltorch.exp(where(wide > 0, -wide, wide))
    return ltorch.to(where(wide > 0, 1, small) / (1 + small), a.dtype)


def _linear_above(activation: Symbol, bound: float, slope: float, a: TensorProxy, *args: Any) -> TensorProxy:
    """The exponential overflows on the side that is not chosen, and its gradient of zero becomes NaN."""
    *options, in_place = args
    result = where(a > bound, slope * a, activation(where(a > bound, 0, a), *options))
    return ltorch.copy_(a, result) if in_place else result


def _clamp(a: TensorProxy, low: Any, high: Any) -> TensorProxy:
    a = a if low is None else where((a >= low) | ltorch.isnan(a), a, low)
    return a if high is None else where((a <= high) | ltorch.isnan(a), a, high)


def _pow(a: TensorProxy, exponent: Any) -> TensorProxy:
    if not isinstance(exponent, TensorProxy):
        return ltorch.pow(where(a == 0, 1, a), exponent)
    at_zero = (a == 0) & (exponent >= 0)
    of_zero = ltorch.pow(where(at_zero & (exponent != 0), a, 1), ltorch.detach(ltorch.expand(exponent, at_zero.shape)))
    return where(at_zero, of_zero, ltorch.pow(where(at_zero, 1, a), exponent))


def _prod(a: TensorProxy, *axes: Any, **options: Any) -> TensorProxy:
    zeros, zero = ltorch.sum(a == 0, *axes), ltorch.sum(where(a == 0, a, 0), *axes)
    rest = ltorch.prod(where(a == 0, 1, a), *axes, **options)
    overflows = ltorch.isinf(rest) & (ltorch.sum(ltorch.isinf(a), *axes) == 0)
    return where(zeros == 0, rest, where(overflows, 0, rest) * where(zeros == 1, zero, 0))


def _normalize(a: TensorProxy, p: float, dim: Any, eps: float, out: None) -> TensorProxy:
    is_zero = ltorch.sum(a != 0, dim, True) == 0
    return where(is_zero, where(is_zero, a, 0) / eps, ltorch.normalize(where(is_zero, 1, a), p, dim, eps))


def _max(a: TensorProxy, dim: int, keepdim: bool) -> tuple[TensorProxy, TensorProxy]:
    indices = ltorch.argmax(a, dim, True)
    values = ltorch.gather(a, dim, indices)
    return (values, indices) if keepdim else (ltorch.squeeze(values, dim), ltorch.squeeze(indices, dim))


def _lerp(start: TensorProxy, end: TensorProxy, weight: Any) -> TensorProxy:
    weight = widened(weight) if isinstance(weight, TensorProxy) else weight
    return widened(start) * (1 - weight) + widened(end) * weight


def _atan2(a: TensorProxy, b: TensorProxy) -> TensorProxy:
    at_origin = (a == 0) & (b == 0)
    return where(at_origin, ltorch.atan2(ltorch.detach(a), ltorch.detach(b)), ltorch.atan2(a, where(at_origin, 1, b)))


def _embedding(indices: TensorProxy, weight: TensorProxy, padding: int, *options: Any) -> TensorProxy:
    return ltorch.embedding(indices, weight, padding + weight.shape[0], *options)


def _max_pool1d(a: TensorProxy, size: Any, stride: Any, padding: Any, dilation: Any, *options: Any) -> TensorProxy:
    """Thunder multiplies each window by zeros, which gives NaN for padding, and shares the gradient at a tie."""
    window = ((1, size), (1, stride or size), (0, padding), (1, dilation))
    return ltorch.squeeze(ltorch.max_pool2d(ltorch.unsqueeze(a, -2), *(tuple(tree_iter(pair)) for pair in window)), -2)


def _max_pool3d(a: TensorProxy, size: Any, stride: None, *options: Any) -> TensorProxy:
    """The gradient rule of Thunder's torch executor has no default for the stride."""
    return ltorch.max_pool3d(a, size, size, *options)


def _drops_everything(a: TensorProxy, p: Any, training: bool, in_place: bool) -> bool:
    """Thunder returns new zeros, which have no history and hide a NaN."""
    return bool(training) and static_value(p) == 1


def _is_read_from_a_tensor(a: Any, b: Any, alpha: Any = 1) -> bool:
    """Thunder takes such an `alpha` for 1. Dynamo passes any float that varies in a tensor."""
    return isinstance(alpha, NumberProxy) and alpha.value is None


def _may_be_zero(a: Any, exponent: Any) -> bool:
    return isinstance(a, TensorProxy) and (isinstance(exponent, TensorProxy) or static_value(exponent) == 0)


class Formula(NamedTuple):
    """`restate` and `when` take the arguments of `symbol`.

    Attributes:
        in_value: Whether the result is wrong, or an executor's own gradient rule, and not just Thunder's gradient.
        is_certain: Whether the fault shows whatever the tensors hold. The report lists only those.
    """

    symbol: Symbol
    restate: Callable[..., Any]
    when: Callable[..., bool] = lambda *args, **kwargs: True
    in_value: bool = False
    is_certain: bool = False


FORMULAS = [
    Formula(ltorch.sigmoid, _sigmoid),
    Formula(ltorch.elu, partial(_linear_above, ltorch.elu, 0, 1)),
    Formula(ltorch.celu, partial(_linear_above, ltorch.celu, 0, 1)),
    Formula(ltorch.selu, partial(_linear_above, ltorch.selu, 0, 1.0507009873554805)),
    Formula(ltorch.mish, partial(_linear_above, ltorch.mish, 40, 1)),
    Formula(ltorch.clamp, _clamp),
    Formula(ltorch.pow, _pow, _may_be_zero),
    Formula(ltorch.prod, _prod),
    Formula(ltorch.normalize, _normalize),
    Formula(ltorch.torch_max, _max, lambda a, dim, keepdim: a.ndim > 0 and type(static_value(dim)) is int),
    Formula(ltorch.minimum, lambda a, b: -ltorch.maximum(-a, -b), lambda *both: all(map(_thunder.is_inexact, both))),
    Formula(ltorch.lerp, _lerp),
    Formula(ltorch.add, lambda a, b, alpha: a + b * alpha, _is_read_from_a_tensor, in_value=True),
    Formula(ltorch.sub, lambda a, b, alpha: a - b * alpha, _is_read_from_a_tensor, in_value=True),
    Formula(ltorch.atan2, _atan2, lambda *both: all(isinstance(a, TensorProxy) for a in both)),
    Formula(ltorch.index_put, index_put, is_certain=True),
    Formula(ltorch.embedding, _embedding, lambda i, w, padding, *_: static_value(padding or 0) < 0, is_certain=True),
    Formula(ltorch.cross_entropy, losses.cross_entropy, losses.is_smoothed_mean, in_value=True),
    Formula(ltorch.cross_entropy, losses.cross_entropy, losses.needs_rows),
    Formula(ltorch.nll_loss, losses.nll_loss, lambda *args: args[3] is None or losses.needs_rows(*args), in_value=True),
    Formula(ltorch.max_pool1d, _max_pool1d),
    Formula(ltorch.max_pool3d, _max_pool3d, lambda a, size, stride, *_: stride is None, in_value=True),
    Formula(ltorch.dropout, lambda a, *_: a * 0, _drops_everything, in_value=True),
    Formula(ltorch.interpolate, interpolation.by_aten, interpolation.misplaces_samples, in_value=True),
]


def restate_formulas(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """A formula holds for the numbers that it was traced with. Only a certain fault is worth compiling for each."""
    gradients, restated = Gradients(trace), []

    def lines(bsym: BoundSymbol) -> list[BoundSymbol]:
        gradients.follow([bsym])
        if formula := _formula_for(bsym, gradients):
            restated.append(bsym)
            return replaced(trace, bsym, partial(_in_dtype, formula.restate, next(tensors_in(bsym.output)).dtype))
        if bsym.sym.name.endswith("_") and _thunder.is_in_place(bsym):  # It is the pure operator, and a copy.
            parts = [line for part in bsym.subsymbols for line in lines(part)]
            if list(map(id, parts)) != list(map(id, bsym.subsymbols)):
                return [_thunder.rebound(bsym, subsymbols=parts)]
        return [bsym]

    result = with_lines(trace, (line for bsym in trace.bound_symbols for line in lines(bsym)))
    require_traced_sizes(filter(_varies, restated), state)
    return result


def certain_faults(trace: TraceCtx, state: TraceState) -> Iterator[BoundSymbol]:
    gradients = Gradients(trace)
    gradients.follow(trace.bound_symbols)
    return (bsym for bsym in trace.bound_symbols if (formula := _formula_for(bsym, gradients)) and formula.is_certain)


def _varies(bsym: BoundSymbol) -> bool:
    return using_symbolic_values() and any(isinstance(arg, NumberProxy) for arg in tree_iter(bsym.args))


def _formula_for(bsym: BoundSymbol, gradients: Gradients) -> Formula | None:
    for formula in (formula for formula in FORMULAS if formula.symbol is bsym.sym):
        tensors = list(tensors_in((bsym.args, bsym.output)))
        is_plain = all(type(t) is TensorProxy and not dtypes.is_complex_dtype(t.dtype) for t in tensors)
        is_wrong = formula.in_value or (gradients.reach(bsym.output) and not _autodiff.executor_grad_rule(bsym))
        is_cured = is_plain and (formula.is_certain or not _varies(bsym))
        if is_cured and is_wrong and formula.when(*bsym.args, **bsym.kwargs):
            return formula
    return None


def _in_dtype(restate: Callable[..., Any], dtype: dtypes.dtype, /, *args: Any, **kwargs: Any) -> Any:
    result = restate(*args, **kwargs)
    return ltorch.to(result, dtype) if isinstance(result, TensorProxy) and result.dtype != dtype else result
