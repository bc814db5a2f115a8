"""Python that Thunder's interpreter gets wrong: comparing dtypes, a branch on a tensor, `max`, and `f(*generator)`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dis import Instruction
from functools import partial
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import get_tracectx

from thunder_contracts._compat import interpreter as _interpreter
from thunder_contracts._compat.interpreter import Wrapped
from thunder_contracts.errors import USE_THE_BACKEND, ContractError
from thunder_contracts.ir.proxies import python_type

_DTYPES = (dtypes.dtype, torch.dtype)


def trace_conditions_as_python(repairs: bool) -> None:
    if not repairs:
        return
    _interpreter.before_instructions({"COMPARE_OP", "IS_OP", "CONTAINS_OP"}, _match_dtypes)
    _interpreter.before_instructions({"CALL_FUNCTION_EX"}, _make_tuple)
    _interpreter.intercept(TensorProxy.__bool__, _truth)
    _interpreter.intercept(max, partial(_extreme, lambda a, b: b if b > a else a))
    _interpreter.intercept(min, partial(_extreme, lambda a, b: b if b < a else a))


def _extreme(choose: Callable[..., Any], stock: Callable[..., Any], *args: Wrapped, **kwargs: Wrapped) -> Any:
    """Choose between an integer and a float. Thunder would make a float of either."""
    is_mixed = len(args) == 2 and not kwargs and {python_type(arg.value) for arg in args} == {int, float}
    return _interpreter.call(choose, *args) if is_mixed else stock(*args, **kwargs)


def _make_tuple(instruction: Instruction, frame: Any) -> Any:
    """Make a tuple of a call's starred argument if it is no sequence, because Thunder indexes it."""
    stack = _interpreter.stack_of(frame)
    place = -1 if instruction.arg == 0 else -2  # Keywords lie above the arguments.
    if not isinstance(stack[place].value, Sequence):
        items = _interpreter.call(tuple, stack[place])
        if items is _interpreter.RAISED:
            return items
        stack[place] = items
    return None


def _match_dtypes(instruction: Instruction, frame: Any) -> None:
    """If the right operand is or holds the left one's dtype, in either library's spelling, put that on the left."""
    stack = _interpreter.stack_of(frame)
    left, right = stack[-2].value, stack[-1].value
    if isinstance(left, _DTYPES):
        for other in right if isinstance(right, (tuple, list, set, frozenset, dict)) else (right,):
            is_foreign = isinstance(other, _DTYPES) and isinstance(other, torch.dtype) != isinstance(left, torch.dtype)
            if is_foreign and dtypes.to_torch_dtype(other) is dtypes.to_torch_dtype(left):
                stack[-2] = _interpreter.constant(other)


def _truth(stock: Callable[..., Any], tensor: Wrapped) -> Any:
    if _never_holds(tensor.value):
        return _interpreter.constant(False)
    message = f"The function branches on the value of a tensor, which thunder.jit cannot trace. {USE_THE_BACKEND}"
    return _interpreter.fail(ContractError(message))


def _never_holds(condition: TensorProxy) -> bool:
    """Return whether `condition` is `torch.rand([]) < 0`, as it is where a layer is dropped with a rate of zero."""
    comparison = _last_use(condition)
    if comparison is None or comparison.sym != ltorch.lt or condition.numel != 1:
        return False
    draw, rate = comparison.args
    source = _last_use(draw, before=comparison)
    return source is not None and source.sym == ltorch.rand and type(rate) in (int, float) and rate <= 0


def _last_use(tensor: Any, before: BoundSymbol | None = None) -> BoundSymbol | None:
    """Return the last bound symbol that makes or takes `tensor`. One that takes it may have written to it."""
    bsyms = (bsym for bsym in reversed(get_tracectx().peek_scope()) if bsym is not before)
    return next((bsym for bsym in bsyms if any(p is tensor for p in (*bsym.flat_outs, *bsym.flat_args))), None)
