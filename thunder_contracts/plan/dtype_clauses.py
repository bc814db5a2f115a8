"""Proxies have Thunder's dtypes and devices, which equal none of torch's. Give a function those that it speaks of."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

import torch
from thunder.core import dtypes
from thunder.core.devices import to_torch_device
from thunder.core.proxies import TensorProxy

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.contract import Clause
from thunder_contracts.ir.proxies import static_value

_CONVERSIONS = frozenset({"dtypes", "to_dtype", "to_torch_dtype", "true_dtype", "bytes", "device_str", "devicetype"})


@lru_cache(maxsize=1024)
def speaks_of_torch_dtypes(clause: Clause) -> bool:
    """Return whether `clause`, or a function that it calls, names torch's dtypes and none of Thunder's."""
    found = list(_mentioned(inspect.unwrap(clause), set()))
    is_thunders = (isinstance(v, dtypes.dtype) or (isinstance(v, str) and v in _CONVERSIONS) for v in found)
    return any(map(_is_torchs, found)) and not any(is_thunders)


def _is_torchs(value: object) -> bool:
    is_attribute = isinstance(value, str) and value in ("is_floating_point", "itemsize")
    return is_attribute or value is torch.device or isinstance(value, (torch.dtype, torch.device))


class _TorchTyped(TensorProxy):
    dtype = property(lambda self: dtypes.to_torch_dtype(super().dtype))
    device = property(lambda self: to_torch_device(super().device))


def as_in_torch(value: Any) -> Any:
    """Return an argument with torch's dtype and device. A proxy's twin is for reading, not for a trace."""
    if not isinstance(value, TensorProxy):
        return _thunder.to_torch(static_value(value))
    twin: Any = object.__new__(_TorchTyped)
    vars(twin).update(vars(value))
    return twin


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
