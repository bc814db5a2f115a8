"""Call a kernel on tensors alone, in a process that has only torch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Slot(int):
    """Stands among a call's arguments for the tensor with this number."""


class Bound(NamedTuple):
    """A function with its other arguments, as a function of the tensors."""

    function: Callable[..., Any]
    args: Any
    kwargs: Any

    def __call__(self, tensors: Sequence[Any]) -> Any:
        return self.function(*_filled(self.args, tensors), **_filled(self.kwargs, tensors))


def _filled(value: Any, tensors: Sequence[Any]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, tensors) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))([_filled(item, tensors) for item in value])
    return tensors[value] if isinstance(value, Slot) else value


def leaves_of(result: Any) -> list[Any]:
    if isinstance(result, dict):
        result = [result[key] for key in sorted(result)]
    nested = isinstance(result, (tuple, list)) or inspect.isgenerator(result)
    return [leaf for item in result for leaf in leaves_of(item)] if nested else [result]


def is_flat(result: Any) -> bool:
    """Return whether `result` is a tensor, or a tuple or list of nothing else."""
    return all(isinstance(item, Tensor) for item in (result if isinstance(result, (tuple, list)) else [result]))


def copies_of(values: Sequence[Any]) -> list[Tensor]:
    """Return a copy of each tensor or number."""
    numbers = (torch.tensor(value) if isinstance(value, (int, float)) else value for value in values)
    return [value.detach().clone() for value in numbers if isinstance(value, Tensor)]


def triton_kernel(kind: type, fn: Any, file: str, do_not_specialize: Any) -> Any:
    """Rebuild a Triton kernel. Triton reads a function's source from its file, whose name pickling drops."""
    fn.__code__ = fn.__code__.replace(co_filename=file)
    return kind(fn, do_not_specialize=do_not_specialize)


def custom_operator(name: str, function: Callable[..., Any]) -> Any:
    """Return a `torch.library` operator if importing its module defines it, and else the function behind it."""
    with suppress(ImportError):
        import_module(function.__module__)
    namespace, name = name.split("::")
    return getattr(getattr(torch.ops, namespace), name, function)
