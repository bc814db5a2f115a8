"""Refuse the changes to Python's state that Thunder's interpreter would make only once, as it traces.

An installed library may still do what it would do only once anyway: add to a cache, or set a variable that was unset.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable
from copy import copy
from dis import Instruction
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from thunder.core.proxies import TensorProxy

from thunder_contracts._compat import interpreter as _interpreter
from thunder_contracts._compat.interpreter import Wrapped
from thunder_contracts.errors import USE_THE_BACKEND, ContractError

Stock = Callable[..., Any]

REPEATED_CHANGES = {
    list: "__setitem__ __delitem__ __iadd__ __imul__ append clear extend insert pop remove reverse sort",
    dict: "__setitem__ __delitem__ clear popitem",  # Thunder builds a dict's other methods on these.
    OrderedDict: "__setitem__ __delitem__ clear popitem",
}
_OTHER_CHANGES = {
    set: "__iand__ __ior__ __isub__ __ixor__ add clear difference_update discard intersection_update pop remove "
    "symmetric_difference_update update",
    deque: "__setitem__ __delitem__ __iadd__ __imul__ append appendleft clear extend extendleft insert pop popleft "
    "remove reverse rotate",
}
_ASSIGNMENTS = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF"}


class _Watched(NamedTuple):
    what: str
    has_changed: Callable[[], bool]
    restore: Callable[[], None]


class Unrepeatable:
    """What one tracing must leave as it was. The keys hold ids, and the values keep those objects alive."""

    def __init__(self) -> None:
        self._watched: dict[object, _Watched] = {}
        self._assigned: dict[object, Any] = {}
        for kind, methods in _OTHER_CHANGES.items():
            for method in methods.split():
                _interpreter.intercept(getattr(kind, method), self.change)
        _interpreter.intercept(next, _refuse_iterator)
        _interpreter.before_instructions(_ASSIGNMENTS, self._assign)
        _interpreter.before_functions(self._watch_defaults)

    def refuse_changes(self) -> None:
        """Raise for the first thing that has changed, and put them all back."""
        changed = [watched for watched in self._watched.values() if watched.has_changed()]
        for watched in changed:
            watched.restore()
        if changed:
            raise ContractError(f"thunder.jit cannot repeat {changed[0].what}. {USE_THE_BACKEND}")

    def change(self, stock: Stock, container: Wrapped, /, *args: Wrapped, **kwargs: Wrapped) -> Any:
        if id(container) not in self._watched and (owner := _interpreter.owner_of(container)):
            original = _interpreter.original(container)
            before, is_changed = copy(original), _is_more_than_a_cache if owner == "library" else _differs
            self._watched[id(container)] = _Watched(
                f"a change to a `{type(original).__name__}` from before the call, in {_interpreter.current_function()}",
                lambda: is_changed(before, container.value),
                partial(fill, original, before),
            )
        return stock(container, *args, **kwargs)

    def _assign(self, instruction: Instruction, frame: Any) -> None:
        if not (variable := _interpreter.outer_variable(instruction, frame)):
            return
        key, before, put = variable
        is_deletion, is_users = instruction.opname.startswith("DELETE"), _interpreter.in_users_code()
        self._assigned[key] = None if is_deletion else _interpreter.stack_of(frame)[-1].value

        def has_changed() -> bool:
            after = self._assigned[key]
            return is_users or _holds_a_tensor(after) or not (_is_unset(before) or after is before)

        what = f"an assignment to the global or nonlocal `{instruction.argval}`"
        what += "; keep it in an attribute" if is_users else f" in {_interpreter.current_function()}"
        self._watched.setdefault(key, _Watched(what, has_changed, partial(put, before)))

    def _watch_defaults(self, function: FunctionType) -> None:
        """Watch each container that is the default of a parameter. Thunder takes it for a constant."""
        what = f"a change to a default argument of `{function.__qualname__}`; keep it in an attribute"
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            if isinstance(default, (*REPEATED_CHANGES, *_OTHER_CHANGES)) and id(default) not in self._watched:
                before = copy(default)
                self._watched[id(default)] = _Watched(
                    what, partial(_differs, before, default), partial(fill, default, before)
                )


def _differs(before: Any, after: Any) -> bool:
    if isinstance(before, set):
        return before != after
    return list(map(id, _items(before))) != list(map(id, _items(after)))


def _is_more_than_a_cache(before: Any, after: Any) -> bool:
    """Return whether a container has done anything but gain keys, whose values hold no tensor."""
    if isinstance(before, set):
        return not before <= after or _holds_a_tensor(after)
    if isinstance(before, dict):
        kept = (key in after and (after[key] is value or _is_unset(value)) for key, value in before.items())
        return not all(kept) or _holds_a_tensor(after)
    return _differs(before, after)


def _is_unset(value: Any) -> bool:
    return value is None or value is False


def _items(container: Any) -> list[Any]:
    return [*container, *(container.values() if isinstance(container, dict) else ())]


def _holds_a_tensor(value: Any) -> bool:
    is_container = isinstance(value, (list, tuple, set, dict, deque))
    return any(map(_holds_a_tensor, _items(value))) if is_container else isinstance(value, TensorProxy)


def _refuse_iterator(stock: Stock, iterator: Wrapped, /, *default: Wrapped) -> Any:
    if not (_interpreter.is_input(iterator) and _interpreter.in_users_code()):
        return stock(iterator, *default)
    return _interpreter.fail(ContractError(f"thunder.jit cannot advance an iterator on each call. {USE_THE_BACKEND}"))


def fill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(items)
