"""Give a symbol to each size and integer that may vary, and have the prologue check their guards."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

import torch
from thunder.core.compile_data import using_symbolic_values
from thunder.core.proxies import IntegerProxy, NumberProxy, Proxy, TensorProxy
from thunder.core.trace import TraceCtx, tracectx

from thunder_contracts._compat import shapes as _shapes
from thunder_contracts._compat import symbolic_values as _symbolic_values
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.proxies import static_shape, twin_of
from thunder_contracts.ir.sizes import Symbols
from thunder_contracts.ir.symbols import bind


def choose_symbolic_inputs(repairs: bool) -> None:
    if repairs and using_symbolic_values():
        _symbolic_values.vary_only(_may_vary)


def _may_vary(value: Any, is_argument: bool, seen: set[str]) -> bool:
    """An argument varies at once, and an attribute or a global once it has changed. A flag or a name never does."""
    if isinstance(value, (bool, str, slice)):
        return False
    if not is_argument and len(seen) < 2:
        seen.add(repr(getattr(value, "shape", value)))
    return is_argument or len(seen) > 1


class Inputs:
    """The inputs of a trace.

    Args:
        symbols: Gets the new symbols.
        fixed: The names of the numbers whose value the trace needs.
    """

    def __init__(self, symbols: Symbols, fixed: Collection[str]) -> None:
        self._symbols, self._fixed = symbols, fixed
        self._varying: list[Proxy] = []
        self._integers: list[Any] = []
        """What each size of a tensor in `_varying`, and each integer there, is in the trace."""
        self._constants: list[NumberProxy] = []
        self._positions: list[int] = []
        """Where among `_integers` each symbol is."""

    def add(self, proxy: Proxy) -> Any:
        """Return what stands for an input: a proxy, one of torch's symbolic integers, or a constant."""
        if isinstance(proxy, TensorProxy):
            return self._tensor(proxy)
        if not isinstance(proxy, NumberProxy):
            return proxy
        if proxy.name in self._fixed:
            self._constants.append(proxy)
            return proxy.value
        if proxy.python_type is int:
            self._varying.append(proxy)
            return self._integer(proxy.value, is_size=False)
        return twin_of(proxy, value=None)

    def checked_by(self, prologue: TraceCtx) -> TraceCtx:
        """Return a prologue that checks the guards, and hands the computation a value for each symbol."""
        with tracectx(prologue):
            values = [IntegerProxy() for _ in self._positions]
        args, why = [*self._constants, *self._varying], "The guards on sizes and numbers"
        call = bind("symbols", 0, self._read, args, values or None, why, prologue.bound_symbols[-1])
        return _symbolic_values.also_returning(prologue, call)

    def _tensor(self, proxy: TensorProxy) -> TensorProxy:
        if not any(isinstance(size, Proxy) for size in _thunder.shape_of(proxy)):
            return proxy
        self._varying.append(proxy)
        shape = [self._symbols.size(self._integer(size, is_size=True)) for size in static_shape(proxy)]
        return twin_of(proxy, shape=tuple(shape))

    def _integer(self, value: int, is_size: bool) -> Any:
        number = _shapes.new_symbol(self._symbols.env, value, is_size)
        if isinstance(number, torch.SymInt):
            self._positions.append(len(self._integers))
            self._symbols.new_input(number)
        self._integers.append(number)
        return number

    @cached_property
    def _guard(self) -> Callable[..., bool]:
        """It is built at the first call, by when every pass and executor has added its guards."""
        return _shapes.guard_on(self._symbols.env, self._integers)

    @cached_property
    def _expected(self) -> list[str]:
        return [repr(proxy.value) for proxy in self._constants]  # This tells two zeros apart, and NaN equals itself.

    def _read(self, *args: Any) -> Sequence[int]:
        count = len(self._constants)
        integers = [each for arg in args[count:] for each in getattr(arg, "shape", (arg,))]
        if list(map(repr, args[:count])) != self._expected or not self._guard(*integers):
            raise ContractError("The trace does not serve these sizes and numbers.")
        return [integers[position] for position in self._positions]
