"""The private parts of Thunder's gradient rules, and of how forward hands tensors to backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import thunder.torch as ltorch
from thunder.core import transforms
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol, BoundSymbolTag, Symbol
from thunder.core.trace import TraceCtx, detached_trace, from_trace
from thunder.core.transforms import _get_gradfn_and_executor, _grad_fn_map, augmented_forward_impls, is_constant_for_vjp
from thunder.executors.passes import del_last_used
from thunder.executors.pythonex import clear_mutable_collection


def is_differentiated_whole(bsym: BoundSymbol) -> bool:
    """Return whether autodiff does more with `bsym` than differentiate its subsymbols in turn."""
    return bsym.sym == ltorch.checkpoint or has_grad_rule(bsym) or bsym.sym.id in augmented_forward_impls


def executor_grad_rule(bsym: BoundSymbol) -> Callable[..., Any] | None:
    """Return the gradient rule that an executor of the current compilation gives `bsym`, if any."""
    with detached_trace():
        rule, executor = _get_gradfn_and_executor(bsym)
    return rule if executor is not None else None


def grad_rule_of(symbol: Symbol) -> Callable[..., Any]:
    return _grad_fn_map[symbol.id]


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


def also_saving(forward: TraceCtx, proxies: Sequence[Proxy]) -> TraceCtx:
    """Return the executable trace of forward with some tensors and numbers saved after the others of their kind."""
    *bsyms, ending = forward.bound_symbols
    data, (tensors, others) = ending.args
    saved = transforms._split_saved_for_backward_into_tensors_and_other([*tensors, *others, *proxies])
    result = from_trace(forward)
    result.bound_symbols = [*bsyms, ending.from_bsym(args=(data, tuple(map(tuple, saved))))]
    return del_last_used(result)


def unpacking_all(backward: TraceCtx, also_saved: Sequence[Proxy]) -> TraceCtx:
    """Return the executable trace of backward with calls that unpack and release each argument, read or not."""
    result = from_trace(backward)
    result.bound_symbols = [bsym for bsym in backward.bound_symbols if bsym.sym != clear_mutable_collection]
    tensors, others = backward.args[0]
    transforms._update_backward_with_new_saved_for_backward(result, [*tensors, *others, *also_saved])
    return del_last_used(result, clear_mutable_collections=True)
