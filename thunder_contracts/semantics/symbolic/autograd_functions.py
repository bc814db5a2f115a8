"""Fix each size and number that an `autograd.Function` can see.

Thunder traces both of its passes once, and replays them with no guard on what they have read or kept in `ctx`.
"""

from __future__ import annotations

from collections.abc import Callable
from dis import Instruction
from typing import Any

import torch
from thunder.core import prims
from thunder.core.compile_data import using_symbolic_values
from thunder.core.proxies import NumberProxy, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import get_tracectx

from thunder_contracts._compat import interpreter as _interpreter
from thunder_contracts._compat import symbolic_values as _symbolic_values
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat.interpreter import Wrapped, constant
from thunder_contracts.ir.proxies import twin_of

_FETCHES = {"BINARY_SUBSCR", "CALL", "FOR_ITER", "LOAD_ATTR", "LOAD_DEREF", "LOAD_FAST", "LOAD_GLOBAL"}
"""By these it gets at what is no argument, such as a variable of the function around it."""


def fix_sizes_in_autograd_functions(repairs: bool) -> None:
    if not (repairs and using_symbolic_values()):
        return
    callers: list[list[BoundSymbol]] = []

    def apply(stock: Callable[..., Any], *args: Wrapped, **kwargs: Wrapped) -> Any:
        callers.append(get_tracectx().peek_scope())
        try:
            with _symbolic_values.suspended():
                return stock(*(_fixed(arg, callers[0]) for arg in args), **kwargs)
        finally:
            callers.pop()

    def fix_result(instruction: Instruction, frame: Any) -> None:
        if callers:
            stack = _interpreter.stack_of(frame)
            stack[-1] = _fixed(stack[-1], callers[0])

    _interpreter.intercept(vars(torch.autograd.Function)["apply"].__func__, apply)
    _interpreter.after_instructions(_FETCHES, fix_result)


def _fixed(wrapped: Wrapped, caller: list[BoundSymbol]) -> Wrapped:
    """Return a constant for a value that varies, or for a tuple or a list that has one."""
    value = wrapped.value
    if type(value) in (tuple, list) and any(map(_varies, value)):
        return constant(type(value)(_first(item, caller) for item in value))
    return constant(_first(value, caller)) if _varies(value) else wrapped


def _varies(value: Any) -> bool:
    numbers = _thunder.shape_of(value) if isinstance(value, TensorProxy) else (value,)
    return any(isinstance(number, NumberProxy) for number in numbers)


def _first(value: Any, caller: list[BoundSymbol]) -> Any:
    """Return a number or a tensor as it is in the traced call. `caller` reads its sizes, which guards them."""
    if not isinstance(value, TensorProxy):
        return _symbolic_values.read(value)
    with _thunder.recording(get_tracectx()) as reading:
        shape = tuple(map(_symbolic_values.read, prims.shape(value)))
    caller.extend(reading)
    return twin_of(value, shape=shape)
