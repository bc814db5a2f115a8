"""Thunder's shapes are plain tuples. Where Python asks for the type or the text of one, give it a `torch.Size`.

Elsewhere it stays a tuple, which can hold symbolic sizes.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dis import Instruction
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core.proxies import TensorProxy

from thunder_contracts._compat import interpreter as _interpreter
from thunder_contracts._compat.interpreter import RAISED, Wrapped, constant

Stock = Callable[..., Any]

_ASK_FOR_TYPE = (isinstance, type)
_ASK_FOR_TEXT = (format, print, repr, str)


def type_shapes_as_torch(repairs: bool) -> None:
    if not repairs:
        return
    _interpreter.intercept(getattr, _attribute)
    _interpreter.intercept(ltorch.size, lambda stock, *args, **kwargs: _marked(stock(*args, **kwargs)))
    _interpreter.intercept(tuple.__getitem__, _part)
    _interpreter.before_instructions({"BINARY_OP"}, _note_operands)
    _interpreter.after_instructions({"BINARY_OP"}, _mark_result)
    _interpreter.before_instructions({"CALL"}, _convert_argument)
    _interpreter.before_instructions({"FORMAT_SIMPLE", "FORMAT_VALUE"}, _convert_field)


def is_shape(wrapped: Wrapped) -> bool:
    return hasattr(wrapped, "is_shape")


def _marked(result: Any) -> Any:
    """Mark a copy, since the interpreter has one wrapped value for all uses of an object, such as `()`."""
    if result is not RAISED and type(result.value) is tuple:
        result = copy(result)
        result.is_shape = True
    return result


def _attribute(stock: Stock, owner: Wrapped, name: Wrapped, *default: Wrapped) -> Any:
    result = stock(owner, name, *default)
    return _marked(result) if isinstance(owner.value, TensorProxy) and name.value == "shape" else result


def _part(stock: Stock, whole: Wrapped, index: Wrapped) -> Any:
    return _marked(stock(whole, index)) if is_shape(whole) else stock(whole, index)


def _note_operands(instruction: Instruction, frame: Any) -> None:
    frame.has_shape_operand = any(map(is_shape, _interpreter.stack_of(frame)[-2:]))


def _mark_result(instruction: Instruction, frame: Any) -> None:
    if frame.has_shape_operand:
        stack = _interpreter.stack_of(frame)
        stack[-1] = _marked(stack[-1])


def _convert_argument(instruction: Instruction, frame: Any) -> None:
    stack, count = _interpreter.stack_of(frame), instruction.argval
    if count and is_shape(stack[-count]) and not _interpreter.in_thunders_code():
        for callee in stack[-count - 2 : -count]:  # The other is a placeholder. Their order varies with Python.
            if any(callee.value is function for function in _ASK_FOR_TYPE):
                stack[-count] = constant(torch.Size())  # Its own sizes would be read, and so fixed.
            elif any(callee.value is function for function in _ASK_FOR_TEXT):
                stack[-count] = constant(torch.Size(stack[-count].value))


def _convert_field(instruction: Instruction, frame: Any) -> None:
    if is_shape((stack := _interpreter.stack_of(frame))[-1]):
        stack[-1] = constant(torch.Size(stack[-1].value))
