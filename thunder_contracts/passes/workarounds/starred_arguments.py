"""Thunder's interpreter indexes what follows the star in `f(*items)`, so it raises for a generator or a set."""

from __future__ import annotations

from collections.abc import Sequence
from dis import Instruction
from typing import Any

from thunder_contracts._compat import interpreter as _interpreter


def unpack_any_iterable() -> None:
    _interpreter.before_instructions({"CALL_FUNCTION_EX"}, _make_tuple)


def _make_tuple(instruction: Instruction, stack: list[Any]) -> Any:
    place = -1 if instruction.arg == 0 else -2  # Keywords lie above the arguments.
    if not isinstance(stack[place].value, Sequence):
        items = _interpreter.call(tuple, stack[place])
        if items is _interpreter.RAISED:
            return items
        stack[place] = items
    return None
