"""Symbols for `torch.library` operators, so that Thunder runs them and a contract can speak of them."""

from __future__ import annotations

import inspect
from functools import cache, partial
from typing import Any

import torch
from thunder.core.pytree import tree_map
from thunder.core.symbol import Symbol
from thunder.core.transforms import register_grad

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.errors import ContractError
from thunder_contracts.ir import history
from thunder_contracts.ir.history import HISTORY, executor
from thunder_contracts.ir.proxies import as_example, faking, proxy_for, tensors_in
from thunder_contracts.ir.sizes import symbols_of


def name_of(op: Any) -> str:
    return str(op).removesuffix(".default").replace(".", "_")


@cache
def symbol_of(op: Any) -> Symbol:
    """Return the symbol for one overload. Its arguments have the names that the schema gives them."""
    meta, run = partial(_meta, op), partial(history.run, op)
    keyword = inspect.Parameter(HISTORY, inspect.Parameter.KEYWORD_ONLY, default=None)
    signature = _torch.signature_of(op)
    vars(meta).update(__signature__=signature.replace(parameters=[*signature.parameters.values(), keyword]))
    vars(run).update(operator=op, __name__=name_of(op))
    symbol = executor.register_operator(name_of(op), meta=meta, fn=run)
    if not _torch.written_by(op):
        register_grad(symbol, partial(_gradient, symbol))
    return symbol


def operator_of(symbol: Symbol) -> Any:
    """Return the overload behind a result of `symbol_of`, or None for another symbol."""
    return getattr(_thunder.function_of(symbol), "operator", None) if symbol.executor is executor else None


def _meta(op: Any, *args: Any, **kwargs: Any) -> Any:
    symbols = symbols_of((args, kwargs))

    def proxy(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return proxy_for(leaf, symbols)
        if leaf is not None:
            raise ContractError(f"{op} returns {leaf!r}, and Thunder can trace only operators that return tensors.")
        return None

    kwargs.pop(HISTORY, None)
    try:
        with faking((args, kwargs)):
            result = op(*tree_map(as_example, args), **tree_map(as_example, kwargs))
    except Exception as error:
        raise ContractError(
            f"Thunder cannot tell the sizes that {op} returns from its fake implementation: {error}"
        ) from error
    return tree_map(proxy, result) if result is not None else None


def _gradient(symbol: Symbol, *args: Any, **kwargs: Any) -> Any:
    """Trace a call and its gradient. Before autodiff, its `HISTORY` may say which of its tensors need one."""
    wanted = kwargs.pop(HISTORY, None) or list(map(_thunder.is_inexact, tensors_in((args, kwargs))))
    return history.differentiate(symbol, wanted, args, kwargs)
