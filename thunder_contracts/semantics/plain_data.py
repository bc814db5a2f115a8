"""Guard the lists, dicts, sets and arrays of plain data that the function reads other than item by item.

Thunder guards each number that its interpreter fetches. It does not see what `sum(sizes)` or `sizes == [2, 1]` reads.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dis import Instruction
from typing import Any

import numpy as np

from thunder_contracts._compat import interpreter as _interpreter
from thunder_contracts._compat.interpreter import Wrapped

_SCALARS = (int, float, complex, str, bytes, range, np.generic)
_COLLECTIONS = (list, tuple, set, frozenset, deque)

_OPERANDS = {"COMPARE_OP": 2, "DICT_UPDATE": 1, "FORMAT_SIMPLE": 1, "FORMAT_VALUE": 2, "SET_UPDATE": 1}
"""The instructions that Thunder leaves to Python, and how many values at the top of the stack each may read."""
_READ_KEYS = (list.__len__, tuple.__len__, dict.__len__, dict.get, dict.__contains__)
_READ_NOTHING = ("__get__", "__getattribute__", "callable", "id")


def guard_plain_data(repairs: bool) -> None:
    if not repairs:
        return
    guarded: dict[tuple[int, object], Wrapped] = {}

    def guard(values: Iterable[Wrapped], describe: Callable[[Any], object]) -> None:
        for wrapped in values:
            if not isinstance(wrapped.value, (*_COLLECTIONS, dict, range, np.ndarray)):
                continue
            if not _interpreter.is_fetched(wrapped):
                guard(_interpreter.known_items(wrapped) if describe is _contents else (), describe)
            elif (id(wrapped), describe) not in guarded and _interpreter.owner_of(wrapped) == "user":
                guarded[id(wrapped), describe] = wrapped
                _interpreter.require(_unchanged(describe), [_interpreter.input_proxy(wrapped)])
                if describe is _contents:
                    _interpreter.put_proxies_in(wrapped)

    def before_call(function: Any, args: Sequence[Wrapped], is_opaque: bool) -> None:
        if is_opaque and function is not object.__init__ and function.__name__ not in _READ_NOTHING:
            guard(args, _contents)
        elif any(function is reader for reader in _READ_KEYS) and _interpreter.in_users_code():
            guard(args[:1], _keys)

    def before_instruction(instruction: Instruction, frame: Any) -> None:
        guard(_interpreter.stack_of(frame)[-_OPERANDS[instruction.opname] :], _contents)

    _interpreter.before_calls(before_call)
    _interpreter.before_instructions(_OPERANDS, before_instruction)


def _unchanged(describe: Callable[[Any], object]) -> Callable[[Any], bool]:
    """Return a test that a value is as in the first call. By then, what tracing wrote to it has been undone."""
    first: list[object] = []

    def holds(value: Any) -> bool:
        if not first:
            first.append(describe(value))
        return describe(value) == first[0]

    return holds


def _contents(value: Any) -> object:
    """Return what tells plain data apart, even two zeros. A tensor or any other object counts by its type alone."""
    if isinstance(value, dict):
        return [(_contents(key), _contents(item)) for key, item in value.items()]
    if isinstance(value, _COLLECTIONS):
        return type(value), list(map(_contents, value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return repr(value) if isinstance(value, _SCALARS) else type(value)


def _keys(value: Any) -> object:
    return list(map(_contents, value)) if isinstance(value, dict) else len(value)
