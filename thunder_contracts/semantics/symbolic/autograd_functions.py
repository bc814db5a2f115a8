"""Fix each size and number that an `autograd.Function` can see.

Thunder traces both of its passes once, and replays them with no guard on what they have read or kept in `ctx`.
"""

from __future__ import annotations

from collections.abc import Callable
from dis import Instruction
from operator import is_not
from typing import Any

from thunder.core import prims
from thunder.core.compile_data import using_symbolic_values
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.trace import get_tracectx

from thunder_contracts._compat import interpreter as _interpreter
from thunder_contracts._compat import symbolic_values as _symbolic_values
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat.importing import FUNCTION_APPLY
from thunder_contracts._compat.interpreter import Wrapped, constant
from thunder_contracts.ir.proxies import static_shape, twin_of

_FETCHES = {"BINARY_SUBSCR", "CALL", "FOR_ITER", "LOAD_ATTR", "LOAD_DEREF", "LOAD_FAST", "LOAD_GLOBAL"}
"""By these it gets at what is no argument, such as a variable of the function around it."""


def fix_sizes_in_autograd_functions(repairs: bool) -> None:
    if not (repairs and using_symbolic_values()):
        return
    callers: list[_Caller] = []

    def apply(stock: Callable[..., Any], *args: Wrapped, **kwargs: Wrapped) -> Any:
        callers.append(callers[0] if callers else _Caller())
        try:
            with _symbolic_values.suspended():
                return stock(*map(callers[0].fixed, args), **kwargs)
        finally:
            callers.pop()

    def fix_result(instruction: Instruction, frame: Any) -> None:
        if callers:
            stack = _interpreter.stack_of(frame)
            stack[-1] = callers[0].fixed(stack[-1])

    _interpreter.intercept(FUNCTION_APPLY, apply)
    _interpreter.after_instructions(_FETCHES, fix_result)


class _Caller:
    """The trace at the call of a function. It reads the sizes of each tensor that the function sees, to guard them."""

    def __init__(self) -> None:
        self._trace = get_tracectx()
        self._scope, self._unread = self._trace.peek_scope(), set(self._trace.names)

    def fixed(self, wrapped: Wrapped) -> Wrapped:
        """Fix all that a value holds. Return a constant for what varied, unless that is a container that may change."""
        first = self._first(wrapped.value)
        return wrapped if first is wrapped.value else constant(first)

    def _first(self, value: Any) -> Any:
        if isinstance(value, TensorProxy):
            return self._tensor(value)
        if not isinstance(value, (tuple, list, dict)):
            return _symbolic_values.read(value)
        items = [self._first(item) for item in (value.values() if isinstance(value, dict) else value)]
        return tuple(items) if type(value) is tuple and any(map(is_not, items, value)) else value

    def _tensor(self, tensor: TensorProxy) -> TensorProxy:
        """Thunder takes some sizes that vary for constants, so those are read too."""
        if tensor.name in self._unread:
            self._unread.remove(tensor.name)
            with _thunder.recording(self._trace) as reading:
                self._first(prims.shape(tensor))
            self._scope.extend(reading)
        is_symbolic = any(isinstance(size, Proxy) for size in _thunder.shape_of(tensor))
        return twin_of(tensor, shape=static_shape(tensor)) if is_symbolic else tensor
