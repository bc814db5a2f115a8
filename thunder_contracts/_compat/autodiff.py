"""The private parts of Thunder's gradient rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import thunder.torch as ltorch
from thunder.core.symbol import BoundSymbol, BoundSymbolTag, Symbol
from thunder.core.trace import detached_trace
from thunder.core.transforms import _get_gradfn_and_executor, _grad_fn_map, augmented_forward_impls, is_constant_for_vjp


def is_differentiated_whole(bsym: BoundSymbol) -> bool:
    """Return whether autodiff does more with `bsym` than differentiate its subsymbols in turn."""
    return bsym.sym == ltorch.checkpoint or has_grad_rule(bsym) or bsym.sym.id in augmented_forward_impls


def executor_grad_rule(bsym: BoundSymbol) -> Callable[..., Any] | None:
    """Return the gradient rule that an executor of the current compilation gives `bsym`, if any."""
    with detached_trace():
        rule, executor = _get_gradfn_and_executor(bsym)
    return rule if executor is not None else None


def has_grad_rule(bsym: BoundSymbol) -> bool:
    with detached_trace():
        return _get_gradfn_and_executor(bsym)[0] is not None


def has_own_grad_rule(operator: Symbol) -> bool:
    """Return whether an executor's operator can be differentiated when a program calls it by name."""
    rule = getattr(operator.executor.implmap.get(operator.id), "grad_transform", None)
    return bool(rule) or operator.id in _grad_fn_map or operator.id in augmented_forward_impls


def is_constant(bsym: BoundSymbol) -> bool:
    """Return whether autodiff leaves `bsym` as it is."""
    return BoundSymbolTag.BACKWARD in bsym.tags or is_constant_for_vjp(bsym)
