"""Where Python itself needs the value of a symbolic number, give it that, and fix the number.

Thunder's interpreter would hand it a proxy, which is in no set, has another text, and is no `int`.
"""

from __future__ import annotations

from collections.abc import Callable
from dis import Instruction
from typing import Any

import torch
from thunder.core.compile_data import using_symbolic_values
from thunder.core.proxies import NumberProxy, Proxy, TensorProxy

from thunder_contracts._compat import interpreter as _interpreter
from thunder_contracts._compat import symbolic_values as _symbolic_values
from thunder_contracts._compat.interpreter import Wrapped, call, constant

Stock = Callable[..., Any]

_NEED_VALUES = (str, repr, format, hash, dict.get, str.format, str.__mod__, torch.tensor)


def read_numbers_as_python(repairs: bool) -> None:
    if not (repairs and using_symbolic_values()):
        return
    for function in _NEED_VALUES:
        _interpreter.intercept(function, lambda stock, *args, **kwargs: stock(*map(_read, args), **kwargs))
    _interpreter.intercept(isinstance, _is_instance)
    _interpreter.intercept(len, _length)
    _interpreter.before_instructions({"BINARY_SUBSCR", "CONTAINS_OP", "FORMAT_VALUE"}, _read_operand)
    _interpreter.before_instructions({"RESUME"}, lambda *_: _symbolic_values.note_program_scope())


def _read(wrapped: Wrapped) -> Wrapped:
    """Return a constant for a symbolic number, or for a tuple or a list that has one."""
    value = wrapped.value
    if type(value) in (tuple, list) and any(isinstance(item, NumberProxy) for item in value):
        return constant(type(value)(_symbolic_values.read(item) for item in value))
    return constant(_symbolic_values.read(value)) if isinstance(value, NumberProxy) else wrapped


def _read_operand(instruction: Instruction, frame: Any) -> None:
    stack = _interpreter.stack_of(frame)
    if instruction.opname == "FORMAT_VALUE":
        position, is_due = -2 if (instruction.arg or 0) & 4 else -1, True
    elif instruction.opname == "CONTAINS_OP":
        position, is_due = -2, isinstance(stack[-1].value, (set, frozenset, dict, range))
    else:
        position, is_due = -1, not isinstance(stack[-2].value, Proxy)
    if is_due:
        stack[position] = _read(stack[position])


def _is_instance(stock: Stock, value: Wrapped, kinds: Wrapped) -> Any:
    if isinstance(value.value, NumberProxy) and isinstance(value.value.python_type(), kinds.value):
        return constant(True)
    return stock(value, kinds)


def _length(stock: Stock, value: Wrapped) -> Any:
    return (
        call(lambda tensor: tensor.shape[0], value)
        if isinstance(value.value, TensorProxy) and value.value.ndim
        else stock(value)
    )
