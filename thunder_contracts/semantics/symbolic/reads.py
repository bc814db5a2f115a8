"""Where Python itself needs the value of a symbolic number, give it that, and fix the number.

Thunder's interpreter would hand it a proxy, which is no `int`, and has only some of an `int`'s arithmetic.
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
from thunder_contracts.ir.proxies import python_type

Stock = Callable[..., Any]

_NEED_VALUES = (divmod, enumerate, round, torch.tensor)
_SYMBOLIC_OPERATORS = ("+", "-", "*", "/", "//", "%", "**")
_METHODS = {name for name in (*dir(int), *dir(float)) if not name.startswith("_")}


def read_numbers_as_python(repairs: bool) -> None:
    if not (repairs and using_symbolic_values()):
        return
    for function in _NEED_VALUES:
        _interpreter.intercept(function, lambda stock, *args, **kwargs: stock(*map(_read, args), **kwargs))
    _interpreter.intercept(isinstance, _is_instance)
    _interpreter.intercept(type, _type)
    _interpreter.intercept(len, _length)
    _interpreter.before_instructions(_READS, _read_operands)
    _interpreter.before_instructions({"RESUME"}, lambda *_: _symbolic_values.note_program_scope())


def _has_number(value: Any) -> bool:
    return any(map(_has_number, value)) if type(value) in (tuple, list) else isinstance(value, NumberProxy)


def _plain(value: Any) -> Any:
    return type(value)(map(_plain, value)) if type(value) in (tuple, list) else _symbolic_values.read(value)


def _read(wrapped: Wrapped) -> Wrapped:
    """Return a constant for a symbolic number, or for tuples and lists that have one."""
    return constant(_plain(wrapped.value)) if _has_number(wrapped.value) else wrapped


def _is_pythons(name: str, left: Any, right: Any) -> bool:
    """Return whether Thunder has Python's result for an operator on two values."""
    kinds = {python_type(left), python_type(right)}
    if name not in _SYMBOLIC_OPERATORS or not kinds <= {int, float}:
        return isinstance(left, TensorProxy) or isinstance(right, TensorProxy)
    if name == "**" and kinds == {int}:  # A negative exponent gives a float.
        return type(right) is int and right >= 0
    return name not in ("//", "%") or kinds == {int}


def _of_operator(instruction: Instruction, left: Any, right: Any) -> tuple[bool, ...]:
    is_read = not _is_pythons(instruction.argrepr.rstrip("="), left, right)
    return is_read and isinstance(left, NumberProxy), is_read and isinstance(right, NumberProxy)


def _of_subscript(instruction: Instruction, container: Any, index: Any) -> tuple[bool, ...]:
    """Thunder makes a constant tensor of a list in a tensor's index."""
    parts = index if type(index) is tuple else (index,)
    has_list = any(type(part) in (list, tuple) and _has_number(part) for part in parts)
    return False, has_list or not isinstance(container, Proxy)


def _of_unary(instruction: Instruction, value: Any) -> tuple[bool, ...]:
    return (python_type(value) is bool,)


def _of_attribute(instruction: Instruction, owner: Any) -> tuple[bool, ...]:
    return (isinstance(owner, NumberProxy) and instruction.argval in _METHODS,)


_READS: dict[str, tuple[int, Callable[..., tuple[bool, ...]]]] = {
    "BINARY_OP": (2, _of_operator),
    "BINARY_SUBSCR": (2, _of_subscript),
    "IS_OP": (2, lambda _, left, right: (python_type(left) is python_type(right) is bool,) * 2),
    "LOAD_ATTR": (1, _of_attribute),
    "LOAD_METHOD": (1, _of_attribute),
    "STORE_SUBSCR": (2, _of_subscript),
    "UNARY_INVERT": (1, _of_unary),
    "UNARY_NEGATIVE": (1, _of_unary),
}
"""For an instruction, its number of operands, and what says of each whether Python needs its value."""


def _read_operands(instruction: Instruction, frame: Any) -> None:
    stack, (count, are_read) = _interpreter.stack_of(frame), _READS[instruction.opname]
    for position, is_read in enumerate(are_read(instruction, *(each.value for each in stack[-count:])), -count):
        if is_read:
            stack[position] = _read(stack[position])


def _is_instance(stock: Stock, value: Wrapped, kinds: Wrapped) -> Any:
    if isinstance(value.value, NumberProxy) and isinstance(value.value.python_type(), kinds.value):
        return constant(True)
    return stock(value, kinds)


def _type(stock: Stock, value: Wrapped) -> Any:
    is_number = isinstance(value.value, NumberProxy) and not _interpreter.in_thunders_code()
    return constant(value.value.python_type) if is_number else stock(value)


def _length(stock: Stock, value: Wrapped) -> Any:
    return (
        call(lambda tensor: tensor.shape[0], value)
        if isinstance(value.value, TensorProxy) and value.value.ndim
        else stock(value)
    )
