"""Sizes that vary from call to call.

Thunder's own symbolic sizes are proxies, and its formulas branch on their first values with no guard. Here such a size
is a `Size`: a constant of the trace, which holds one of torch's symbolic expressions. Thunder takes it for an `int`, so
a trace for any sizes has the same bound symbols as one for fixed sizes. But it answers only what holds for every value,
and raises `UndecidedError` for the rest. The last passes replace it by a variable.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch
from thunder.core.proxies import IntegerProxy, NumberProxy, TensorProxy, numberproxy
from thunder.core.pytree import tree_iter
from thunder.core.trace import get_tracectx
from thunder.core.transforms import register_grad
from thunder.executors import pythonex

from thunder_contracts._compat import shapes as _shapes
from thunder_contracts._compat import thunder as _thunder

NUMBER_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}

Policy = Literal["raise", "unequal", "bound", "guard"]
_FOR_FORMULAS = ("unequal", "bound")
_policy: ContextVar[Policy] = ContextVar("policy", default="unequal")


class UndecidedError(Exception):
    """The answer depends on the value of a size that varies."""


@contextmanager
def if_undecided(policy: Policy) -> Iterator[None]:
    """Say what a `Size` does with a question whose answer varies.

    Args:
        policy: "raise" raises, and "guard" answers for the traced call and adds a guard. The others are for formulas.
            By "unequal", the default, two sizes that may differ count as unequal, which takes the general path, and
            all else raises. "bound" is the same, but that `<` and its like add a guard.
    """
    token = _policy.set(policy)
    try:
        yield
    finally:
        _policy.reset(token)


def may_guard() -> bool:
    return _policy.get() == "guard"


class Symbols:
    """The integers on which the sizes of one trace depend. It is that trace's tag.

    Attributes:
        env: Has their ranges and guards.
        inputs: For each symbol, the argument of the trace that gives its value.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.inputs: dict[Any, IntegerProxy] = {}
        self._used: set[Any] = set()
        self._known: dict[tuple[Any, ...], Any] = {}

    def new_input(self, number: torch.SymInt) -> IntegerProxy:
        """Return a proxy in the current trace for `number`, which is one symbol."""
        symbol = _shapes.expression_of(number)
        name = None if get_tracectx().has_name(str(symbol)) else str(symbol)
        self.inputs[symbol] = IntegerProxy(name, Size(number, self))
        return self.inputs[symbol]

    @property
    def used(self) -> dict[Any, IntegerProxy]:
        """Those of `inputs` on which some size depends. A guard may have replaced a symbol since it was used."""
        used = {each for symbol in self._used for each in self.inputs[symbol].value.expression.free_symbols}
        return {symbol: proxy for symbol, proxy in self.inputs.items() if symbol in used}

    def size(self, number: Any) -> Any:
        """Return a `Size` for one of torch's symbolic integers, or an `int` if it has only one value."""
        if not isinstance(number, torch.SymInt):
            return number
        expression = self.env.simplify(_shapes.expression_of(number))
        if not expression.free_symbols:
            return int(expression)
        if not expression.free_symbols <= self.inputs.keys():
            raise UndecidedError(f"No argument gives the value of {expression}.")
        self._used |= expression.free_symbols
        return Size(self.env.create_symintnode(expression, hint=_shapes.value_of(number)), self)

    def size_of(self, symbol: Any) -> Any:
        return self.size(self.inputs[symbol].value.number)

    def function_of(self, sizes: Sequence[Any]) -> Callable[..., Any]:
        """Return what computes `sizes`, or lists of them, from a value for each symbol that is `used`."""
        return _shapes.function_of(list(self.used), repr(sizes))

    def guarded(self, function: Callable[..., Any], *operands: Any) -> bool:
        """Return the answer for the traced call, and add a guard. From then on, it counts as proven."""
        answer = self._known[_key(function, operands)] = bool(function(*map(symbolic, operands)))
        return answer

    def remembered(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return a `Size` or a proven answer from `function`, or None. Formulas ask the same things over and over."""
        if (found := self._known.get(key := _key(function, operands))) is None:
            found = function(*map(symbolic, operands))
            if isinstance(found, torch.SymBool):
                answer = function(*map(first_value, operands))
                found = answer if _shapes.is_always(found, answer) else None
            found = self._known[key] = self.size(found)
        return found


def _key(function: Callable[..., Any], operands: Sequence[Any]) -> tuple[Any, ...]:
    return function, *(each.expression if is_size(each) else each for each in operands)


def _arithmetic(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return a method and its reflected twin. Only integers stay symbolic."""

    def apply(size: Size, other: Any, order: int) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        if isinstance(other, float) or function in (operator.truediv, operator.pow):
            return function(*(int(size), other)[::order])
        return size.symbols.remembered(function, *(size, other if is_size(other) else int(other))[::order])

    return lambda size, other: apply(size, other, 1), lambda size, other: apply(size, other, -1)


_IF_UNEQUAL = {
    operator.lt: (operator.le, True),
    operator.gt: (operator.ge, True),
    operator.le: (operator.ge, False),
    operator.ge: (operator.le, False),
}


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float))


def _comparison(function: Callable[..., bool]) -> Callable[..., Any]:
    def compare(size: Size, other: Any) -> Any:
        if not _is_number(other):
            return NotImplemented
        is_unequal = function in (operator.eq, operator.ne) and _policy.get() in _FOR_FORMULAS
        # A cache may hold the sizes of another trace.
        if (is_size(other) and other.symbols is not size.symbols) or (is_unequal and size.first != first_value(other)):
            return function is operator.ne
        if (answer := size.symbols.remembered(function, size, other)) is not None:
            return answer
        if is_unequal:
            return function is operator.ne
        # Where one cannot pass the other, this asks only whether they are equal.
        if _policy.get() in _FOR_FORMULAS and size.symbols.remembered(_IF_UNEQUAL[function][0], size, other):
            return _IF_UNEQUAL[function][1]
        if _policy.get() in ("bound", "guard"):
            return size.symbols.guarded(function, size, other)
        raise UndecidedError(f"`{function.__name__}` of {size} and {other} varies.")

    return compare


class Size:
    """An integer that varies.

    `isinstance` takes it for an `int`. It is no subclass, for Python would then use its first value without asking.

    Attributes:
        number: torch's symbolic integer.
        first: Its value in the call that is traced.
        symbols: Those of its trace.
    """

    __class__ = int  # type: ignore[assignment]

    def __init__(self, number: torch.SymInt, symbols: Symbols) -> None:
        self.number, self.first, self.symbols = number, int(_shapes.value_of(number)), symbols

    @property
    def expression(self) -> Any:
        return _shapes.expression_of(self.number)

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def at(self, values: Mapping[str, Any]) -> int:
        """Return its value, given that of each of the trace's arguments by name."""
        inputs, expression = self.symbols.inputs, self.expression
        return int(expression.subs({symbol: values[inputs[symbol].name] for symbol in expression.free_symbols}))

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        with if_undecided("guard" if _policy.get() in ("bound", "guard") else "raise"):
            return self != 0

    def __index__(self) -> int:
        if _policy.get() != "guard" and not self.symbols.remembered(operator.eq, self, self.first):
            raise UndecidedError(f"{self} varies.")
        return int(self.number) if may_guard() else self.first

    def __call__(self) -> Size:
        return self  # Thunder reads `numel` as an attribute, and calls it too.

    def __hash__(self) -> int:
        return hash(self.first if _policy.get() in _FOR_FORMULAS else int(self))  # A set would not ask `==`.

    def __repr__(self) -> str:
        return _shapes.source_of(self.expression)

    def __deepcopy__(self, memo: Any) -> Size:
        return self


_thunder.take_for_an_int(Size)


def is_size(value: object) -> bool:
    return type(value) is Size


def first_value(number: Any) -> Any:
    return number.first if is_size(number) else number


def symbolic(number: Any) -> Any:
    """Return a number as torch's fake tensors take it."""
    return number.number if is_size(number) else number


def sizes_in(tree: Any) -> Iterator[Size]:
    """Yield each `Size` among some arguments, and in the shapes of their tensors."""
    for leaf in tree_iter([tree]):
        yield from filter(is_size, _thunder.shape_of(leaf) if isinstance(leaf, TensorProxy) else (leaf,))


def symbols_of(tree: Any) -> Symbols:
    """Return the symbols of the sizes among some arguments. If all are fixed, there are none."""
    return next((size.symbols for size in sizes_in(tree)), None) or Symbols(None)


def varies(tree: Any) -> bool:
    return next(sizes_in(tree), None) is not None


def fix_sizes(tree: Any) -> None:
    """Add guards by which the sizes among some arguments keep their first values."""
    with if_undecided("guard"):
        for size in sizes_in(tree):
            int(size)


def require_equal(shape: Sequence[Any], other: Sequence[Any]) -> None:
    """Add guards by which the sizes that are now equal in two shapes stay so. These line up as in broadcasting."""
    with if_undecided("guard"):
        for first, second in zip(shape[::-1], other[::-1]):
            if varies((first, second)) and first_value(first) == first_value(second):
                bool(first == second)


def evaluated(number: Any, operand_for: Callable[[Any], Any]) -> NumberProxy:
    """Trace the arithmetic that gives a symbolic number, from what `operand_for` has for each of its symbols."""
    expression = _shapes.expression_of(number)
    symbols = sorted(expression.free_symbols, key=str)
    return _evaluate(_Expression(symbols, expression, NUMBER_TYPES[type(number)]), *map(operand_for, symbols))


class _Expression:
    def __init__(self, symbols: Sequence[Any], expression: Any, kind: type) -> None:
        self.kind, self._source = kind, _shapes.source_of(expression)
        self.function = _shapes.function_of(symbols, self._source)

    def __repr__(self) -> str:
        return self._source


# The result has no value, so no formula can depend on the first.
_evaluate = _thunder.operator(
    pythonex.ex,
    "evaluate",
    lambda expression, *numbers: expression.kind(expression.function(*numbers)),
    meta=lambda expression, *numbers: numberproxy(expression.kind, None),
)
register_grad(_evaluate, lambda *args: _evaluate(*args))
