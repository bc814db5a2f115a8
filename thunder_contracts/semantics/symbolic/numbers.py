"""Thunder's primitives on numbers, as arithmetic on torch's symbolic ones."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from thunder.core.prims import PrimIDs
from thunder.core.proxies import ComplexProxy, FloatProxy, NumberProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import shapes as _shapes
from thunder_contracts._compat import symbolic_values as _symbolic_values

_TAKE_A_RATE = ("attention", "attention_with_float32_mask", "cross_entropy", "dropout", "norm")
"""No kernel takes a call whose name ends so, unless its floats are known."""


def _is_integer(number: Any) -> bool:
    return isinstance(number, (int, torch.SymInt))


def _divided(a: Any, b: Any) -> Any:
    """Thunder rounds a quotient of integers towards zero."""
    if not (_is_integer(a) and _is_integer(b)):
        return a / b
    return _sign(a) * _sign(b) * ((a * _sign(a)) // (b * _sign(b)))


def _remainder(a: Any, b: Any) -> Any:
    return a - b * _divided(a, b) if _is_integer(a) and _is_integer(b) else math.fmod(a, b)


def _sign(number: Any) -> int:
    return 1 if number >= 0 else -1


def _converted(a: Any, kind: type) -> Any:
    return {int: torch.sym_int, float: torch.sym_float}.get(kind, kind)(a)


_FUNCTIONS: dict[PrimIDs, Callable[..., Any]] = {
    **{PrimIDs[name.upper()]: getattr(operator, name) for name in "abs add eq ge gt le lt mul ne neg pow sub".split()},  # noqa: SIM905
    PrimIDs.CEIL: math.ceil,
    PrimIDs.CONVERT_ELEMENT_TYPE: _converted,
    PrimIDs.DIV: _divided,
    PrimIDs.FLOOR: math.floor,
    PrimIDs.FMOD: lambda a, b: a % b if a >= 0 and b > 0 else _remainder(a, b),
    PrimIDs.MAXIMUM: torch.sym_max,
    PrimIDs.MINIMUM: torch.sym_min,
    PrimIDs.REMAINDER: operator.mod,
    PrimIDs.SIGNBIT: lambda a: a < 0,
}


def is_arithmetic(bsym: BoundSymbol) -> bool:
    proxies = (*bsym.flat_proxy_args, bsym.output)
    is_primitive = isinstance(bsym.sym.id, PrimIDs) and bsym.sym.id is not PrimIDs.UNPACK_TRIVIAL
    return is_primitive and all(isinstance(proxy, NumberProxy) for proxy in proxies)


def computed(bsym: BoundSymbol, operands: Sequence[Any]) -> Any:
    """Return the result of some arithmetic. A comparison becomes a guard, as do the operands of any unlisted call."""
    if any(map(_shapes.is_symbolic, operands)) and bsym.sym.id in _FUNCTIONS:
        result = _FUNCTIONS[bsym.sym.id](*operands)
        return bool(result) if isinstance(result, torch.SymBool) else result
    for operand in operands:
        fixed(operand)
    return bsym.output.value


def fixed(number: Any) -> Any:
    """Return the first value of `number`, and add a guard that it keeps that."""
    return (
        int(number)
        if isinstance(number, torch.SymInt)
        else float(number)
        if isinstance(number, torch.SymFloat)
        else number
    )


def needing_values(bsyms: Sequence[BoundSymbol]) -> set[str]:
    """Return the names of the numbers that must be constants: those that Python has read, and some float inputs.

    Only an integer can have a guard of another kind, so a float is fixed if an integer or a bool depends on it.
    That may be one step of float arithmetic from integers, but no more: sympy would reorder them, and round otherwise.
    """
    numbers = (
        p for bsym in bsyms for p in (*bsym.flat_proxy_args, *bsym.flat_proxy_outs) if isinstance(p, NumberProxy)
    )
    read = {number.name for number in numbers if _symbolic_values.was_read(number)}
    floats = set[str]()
    for bsym in reversed(bsyms):
        output = bsym.output
        decides = is_arithmetic(bsym) and (output.name in read | floats or output.python_type in (int, bool))
        if decides or bsym.sym.name.endswith(_TAKE_A_RATE):
            floats.update(arg.name for arg in bsym.flat_proxy_args if isinstance(arg, (FloatProxy, ComplexProxy)))
    makers = {bsym.output.name: bsym for bsym in bsyms if is_arithmetic(bsym)}
    rounded = {name for name in floats & makers.keys() if makers[name].sym.id is not PrimIDs.CONVERT_ELEMENT_TYPE}
    chained = (arg.name for name in floats | read if name in makers for arg in makers[name].flat_proxy_args)
    return read | (floats - makers.keys()) | rounded.intersection(chained)
