"""Tell whose dtypes a contract's function compares with. Thunder's, which proxies have, equal none of torch's."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

import torch
from thunder.core import dtypes

from thunder_contracts.contracts import Clause

_CONVERSIONS = frozenset({"dtypes", "to_dtype", "to_torch_dtype", "true_dtype", "bytes"})


@lru_cache(maxsize=1024)
def speaks_of_torch_dtypes(clause: Clause) -> bool:
    """Return whether `clause`, or a function that it calls, names torch's dtypes and none of Thunder's."""
    found = list(_mentioned(inspect.unwrap(clause), set()))
    is_thunders = (isinstance(v, dtypes.dtype) or (isinstance(v, str) and v in _CONVERSIONS) for v in found)
    return any(isinstance(value, torch.dtype) for value in found) and not any(is_thunders)


def _mentioned(function: object, seen: set[object]) -> Iterator[object]:
    """Yield the names in a function's code, and the values that they may stand for."""
    if not inspect.isfunction(function) or function in seen:
        return
    seen.add(function)
    names = list(_names(function.__code__))
    values = [*inspect.getclosurevars(function).nonlocals.values(), *(function.__defaults__ or ())]
    values += [function.__globals__.get(name) for name in names]
    values += [vars(torch).get(name) for name in names if any(value is torch for value in values)]
    yield from names
    for value in values:
        yield from value if isinstance(value, (tuple, list, set, frozenset, dict)) else (value,)
        if inspect.isfunction(value) and value.__module__ == function.__module__:
            yield from _mentioned(value, seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner))
