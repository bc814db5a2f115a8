"""Import Thunder on a torch that is later than it. This must load without Thunder, and leaves torch as it was."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch.autograd import Function

_OF_NAMED_TENSORS = ("align_as", "align_to", "has_names", "refine_names", "rename")
"""Methods that torch has dropped. Thunder lists them among those for which it only calls torch."""


def import_thunder() -> None:
    stand_ins: dict[tuple[object, str], object] = {
        (torch.Tensor, name): _dropped(name) for name in _OF_NAMED_TENSORS if not hasattr(torch.Tensor, name)
    }
    is_apply_built_in = inspect.isbuiltin(Function.apply)
    if is_apply_built_in:
        stand_ins[Function, "apply"] = classmethod(_apply)
    import_module("torch._dynamo")  # It takes stock of torch's functions, and must not see the stand-ins.
    with ExitStack() as stack:
        for (owner, name), stand_in in stand_ins.items():
            stack.enter_context(mock.patch.object(owner, name, stand_in, create=True))
        jit_ext = import_module("thunder.core.jit_ext")
    if is_apply_built_in:
        vars(jit_ext)["general_jit_lookaside"] = partial(_lookaside, jit_ext, jit_ext.general_jit_lookaside)


def _dropped(name: str) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> None:
        raise AttributeError(f"torch {torch.__version__} has no `Tensor.{name}`.")

    method.__name__ = name
    return method


_torchs_apply = inspect.getattr_static(Function, "apply")


def _apply(cls: type, *args: Any, **kwargs: Any) -> Any:
    """Stands for `Function.apply`. Thunder keys its tracing of that on a Python function, and torch's is now in C++."""
    return _torchs_apply.__get__(None, cls)(*args, **kwargs)


FUNCTION_APPLY = getattr(_torchs_apply, "__func__", _apply)
"""The function under which Thunder's interpreter looks up `Function.apply`."""


def _lookaside(jit_ext: Any, stock: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return what Thunder's interpreter calls in place of `function`, and take a built-in `apply` for the stand-in."""
    owner = function.__self__ if inspect.isbuiltin(function) and function.__name__ == "apply" else None
    if isinstance(owner, type) and issubclass(owner, Function):
        wrapped = jit_ext.wrap_const(owner)
        return partial(stock(_apply, wrapped, *args, **kwargs), wrapped)
    return stock(function, *args, **kwargs)
