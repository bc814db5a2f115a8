"""Formulas of our own, for calls that Thunder gets wrong and that every fuser should take all the same."""

from __future__ import annotations

from collections.abc import Callable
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
from thunder_contracts.ir.proxies import tensors_in, widened
from thunder_contracts.ir.symbols import replaced, with_pure_calls
from thunder_contracts.passes.state import TraceState
from thunder_contracts.passes.workarounds import interpolation, losses


def _sigmoid(a: TensorProxy) -> TensorProxy:
    """Thunder's exponential overflows, and its gradient is then NaN."""
    wide = widened(a)
    small = ltorch.exp(where(wide > 0, -wide, wide))
    return ltorch.to(where(wide > 0, 1, small) / (1 + small), a.dtype)


def _relu(a: TensorProxy, inplace: bool) -> TensorProxy:
    """Thunder's turns NaN into zero."""
    return where(a <= 0, 0, a)


class Formula(NamedTuple):
    """`restate` and `when` take the arguments of `symbol`.

    Attributes:
        in_value: Whether the result is wrong, or an executor's own gradient rule, and not just Thunder's gradient.
        in_parts: Whether only the call's parts change, so that an executor can still take it whole.
    """

    symbol: Symbol
    restate: Callable[..., Any]
    when: Callable[..., bool] = lambda *args, **kwargs: True
    in_value: bool = False
    in_parts: bool = False


FORMULAS = [
    Formula(ltorch.sigmoid, _sigmoid),
    Formula(ltorch.relu, _relu, lambda a, inplace: _thunder.is_inexact(a), in_value=True, in_parts=True),
    Formula(ltorch.cross_entropy, losses.cross_entropy, losses.is_smoothed_mean, in_value=True),
    Formula(ltorch.cross_entropy, losses.cross_entropy, losses.needs_rows),
    Formula(ltorch.nll_loss, losses.nll_loss, lambda *args: args[3] is None or losses.needs_rows(*args), in_value=True),
    Formula(ltorch.interpolate, interpolation.by_aten, interpolation.misplaces_samples, in_value=True),
]


def restate_formulas(trace: TraceCtx, state: TraceState) -> TraceCtx:
    gradients = Gradients(trace)

    def lines(bsym: BoundSymbol) -> list[BoundSymbol]:
        gradients.follow([bsym])
        if formula := _formula_for(bsym, gradients):
            new = replaced(trace, bsym, partial(_in_dtype, formula.restate, next(tensors_in(bsym.output)).dtype))
            return [_thunder.rebound(bsym, subsymbols=new)] if formula.in_parts else new
        return [bsym]

    return with_pure_calls(trace, lines)


def _varies(bsym: BoundSymbol) -> bool:
    """A formula holds for the numbers that it was traced with."""
    return using_symbolic_values() and any(isinstance(arg, NumberProxy) for arg in tree_iter(bsym.args))


def _formula_for(bsym: BoundSymbol, gradients: Gradients) -> Formula | None:
    for formula in (formula for formula in FORMULAS if formula.symbol is bsym.sym):
        tensors = list(tensors_in((bsym.args, bsym.output)))
        is_plain = all(type(t) is TensorProxy and not dtypes.is_complex_dtype(t.dtype) for t in tensors)
        is_wrong = formula.in_value or (gradients.reach(bsym.output) and not _autodiff.executor_grad_rule(bsym))
        if is_plain and not _varies(bsym) and is_wrong and formula.when(*bsym.args, **bsym.kwargs):
            return formula
    return None


def _in_dtype(restate: Callable[..., Any], dtype: dtypes.dtype, /, *args: Any, **kwargs: Any) -> Any:
    result = restate(*args, **kwargs)
    return ltorch.to(result, dtype) if isinstance(result, TensorProxy) and result.dtype != dtype else result
