"""Thunder's interpreter loses or refuses most writes to attributes, and cannot return an object that the call made.

Here an object from before the call is written in a copy, and the epilogue repeats the last write to each attribute.
An object made by the call is written at once, and the epilogue makes it again if it is returned or kept.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from copy import copy
from dataclasses import is_dataclass
from dis import Instruction
from enum import Enum
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any

import torch
from thunder.core import prims
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.trace import TraceCtx, tracectx

from thunder_contracts._compat import epilogue as _epilogue
from thunder_contracts._compat import interpreter as _interpreter
from thunder_contracts._compat.interpreter import RAISED, Wrapped, call, constant
from thunder_contracts.errors import USE_THE_BACKEND, ContractError
from thunder_contracts.ir.gradients import requires_grad
from thunder_contracts.semantics.shape_types import is_shape
from thunder_contracts.semantics.unrepeatable import REPEATED_CHANGES, Unrepeatable, fill

Stock = Callable[..., Any]

_LITERALS = (NoneType, Enum, torch.dtype, type, ModuleType, BuiltinFunctionType)


def trace_objects_as_python(repairs: bool) -> None:
    if not repairs:
        return
    objects = _Objects()
    _interpreter.intercept(getattr, objects.get)
    _interpreter.intercept(object.__getattribute__, lambda stock, owner, name: _look_up(owner, name))
    _interpreter.intercept(hasattr, objects.has)
    _interpreter.intercept(setattr, objects.assign)
    _interpreter.intercept(delattr, _remove)
    for base in (object, SimpleNamespace):
        _interpreter.intercept(base.__new__, objects.create)
        _interpreter.intercept(base.__setattr__, objects.set)
        _interpreter.intercept(base.__delattr__, objects.delete)
    for table in (dict, OrderedDict):
        _interpreter.intercept(table.__setitem__, _set_item)
    for kind, methods in REPEATED_CHANGES.items():
        for method in methods.split():
            _interpreter.intercept(getattr(kind, method), objects.change)
    _interpreter.after_instructions({"LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"}, objects.guard_read)
    _epilogue.complete_epilogue(objects.replay, objects.rebuild)


class _Objects:
    """What one tracing has done to objects. The keys hold ids, and the values keep those objects alive."""

    def __init__(self) -> None:
        self._writes: dict[tuple[int, str], tuple[Wrapped, Wrapped | None]] = {}
        self._probed: dict[tuple[int, str], Wrapped] = {}
        self._containers: dict[int, tuple[Wrapped, Any]] = {}
        self._classes: dict[type, dict[str, Any]] = {}
        self._rebuilt: dict[int, Proxy] = {}
        self._read: dict[int, Wrapped] = {}
        self._unrepeatable = Unrepeatable()
        self._new: list[Wrapped] = []  # Thunder forgets the origin of a value that only a dict's literal holds.

    def create(self, stock: Stock, /, *args: Wrapped, **kwargs: Wrapped) -> Any:
        if (result := stock(*args, **kwargs)) is not RAISED:
            _interpreter.mark_new(result)
            self._new.append(result)
        return result

    def get(self, stock: Stock, owner: Wrapped, name: Wrapped, *default: Wrapped) -> Any:
        if name.value == "requires_grad" and isinstance(owner.value, TensorProxy):
            return constant(requires_grad(owner.value))
        kind = type(owner.value)
        is_custom = isinstance(kind.__getattribute__, FunctionType) and not name.value.startswith("__")
        if is_custom or _getter(owner, name):
            result = call(kind.__getattribute__, owner, name)
            if hasattr(kind, "__getattr__") and _interpreter.caught(result, AttributeError):
                result = call(kind.__getattr__, owner, name)
        else:
            result = stock(owner, name)
        if result is RAISED:
            self._probed[id(owner.value), name.value] = owner
        return default[0] if default and _interpreter.caught(result, AttributeError) else result

    def has(self, stock: Stock, owner: Wrapped, name: Wrapped) -> Any:
        self._probed[id(owner.value), name.value] = owner
        if not any(written is owner for written, _ in self._writes.values()):
            return stock(owner, name)
        result = call(getattr, owner, name)
        if _interpreter.caught(result, AttributeError):
            return constant(False)
        return result if result is RAISED else constant(True)

    def assign(self, stock: Stock, owner: Wrapped, name: Wrapped, value: Wrapped) -> Any:
        if not isinstance(owner.value, (torch.nn.Module, Proxy, type, ModuleType)):
            # Thunder would take `value` for what the attribute now is, though `__setattr__` may store another.
            return call(type(owner.value).__setattr__, owner, name, value)
        if isinstance(owner.value, type) and _interpreter.is_input(owner):  # A class has no copy to write to.
            self._classes.setdefault(owner.value, dict(vars(owner.value)))
            self._note(owner, name, value)
        return stock(owner, name, value)

    def set(self, stock: Stock, owner: Wrapped, name: Wrapped, value: Wrapped) -> Any:
        descriptor = _class_attribute(owner, name)
        if isinstance(descriptor, property) and descriptor.fset:
            return call(descriptor.fset, owner, value)
        if isinstance(getattr(type(descriptor), "__set__", None), FunctionType):
            return call(type(descriptor).__set__, constant(descriptor), owner, value)
        if _interpreter.is_written_at_once(owner) or isinstance(owner.value, Proxy):
            return _interpreter.set_at_once(owner, name, value)
        if hasattr(descriptor, "__set__") or not hasattr(owner.value, "__dict__"):
            what = f"`{type(owner.value).__name__}.{name.value}`, which is not kept in a `__dict__`"
            return _interpreter.fail(ContractError(f"thunder.jit cannot repeat a write to {what}. {USE_THE_BACKEND}"))
        return self._write(owner, name, value)

    def delete(self, stock: Stock, owner: Wrapped, name: Wrapped) -> Any:
        if _interpreter.is_written_at_once(owner):
            owner.attribute_wrappers.pop(name.value, None)
            return stock(owner, name)
        self._probed[id(owner.value), name.value] = owner
        if name.value not in _interpreter.stock_getattr(owner, constant("__dict__")).value:
            return _interpreter.fail(AttributeError(name.value))
        return self._write(owner, name, None)

    def change(self, stock: Stock, container: Wrapped, /, *args: Wrapped, **kwargs: Wrapped) -> Any:
        owner = None if id(container) in self._containers else _interpreter.owner_of(container)
        if owner == "library":
            return self._unrepeatable.change(stock, container, *args, **kwargs)
        if owner:
            _interpreter.guard(prims.check_len, container, len(container.value))
            _interpreter.input_proxy(container)  # Once it is changed, a list has another origin.
            self._containers[id(container)] = container, copy(_interpreter.original(container))
        return stock(container, *args, **kwargs)

    def guard_read(self, instruction: Instruction, frame: Any) -> None:
        """Compile again if the user's code would find another None, function or length than it has just loaded."""
        found = _interpreter.stack_of(frame)[-1]
        if id(found) in self._read or not isinstance(found, Wrapped) or not _interpreter.in_users_code():
            return
        self._read[id(found)] = found
        is_function = isinstance(found.value, (FunctionType, BuiltinFunctionType)) and instruction.opname != "LOAD_ATTR"
        if found.value is None or is_function:
            _interpreter.guard(prims.check_literal_like, found, found.value)
        elif type(found.value) in (list, tuple, dict) and id(found) not in self._containers:
            _interpreter.guard(prims.check_len, found, len(found.value))

    def _write(self, owner: Wrapped, name: Wrapped, value: Wrapped | None) -> Wrapped:
        self._note(owner, name, value)
        _interpreter.set_in_copy(owner, name, value)
        return constant(None)

    def _note(self, owner: Wrapped, name: Wrapped, value: Wrapped | None) -> None:
        key = id(owner.value), str(name.value)
        if key not in self._writes:
            self._guard_earlier_read(owner, key[1])
        self._writes[key] = owner, value

    def _guard_earlier_read(self, owner: Wrapped, name: str) -> None:
        """Guard what was read of an attribute before its first write.

        The next call may find what this one writes, and Thunder guards only tensors, numbers and strings.
        """
        old = owner.attribute_wrappers.get(name)
        is_own = name in vars(owner.value)
        if (id(owner.value), name) in self._probed or (old and not is_own):
            _interpreter.guard_attribute_count(owner)
        if not old or isinstance(old.value, (Proxy, int, float, str)):
            return
        if isinstance(old.value, (*_LITERALS, FunctionType)):
            _interpreter.guard(prims.check_literal_like, old, old.value)
        elif isinstance(old.value, (list, tuple, dict, set)):
            _interpreter.guard(prims.check_len, old, len(old.value))
        elif not isinstance(old.value, torch.nn.Module):
            _interpreter.guard(prims.check_type, old, type(old.value))

    def replay(self, stock: Stock, epilogue: TraceCtx) -> None:
        try:
            self._unrepeatable.refuse_changes()
            _replay_buffers(stock)
            with tracectx(epilogue):
                _epilogue.redirect_buffer_writes(_store_buffer)
                self._replay_writes()
        finally:
            self._undo()

    def _replay_writes(self) -> None:
        for (_, name), (owner, value) in self._writes.items():
            target = _interpreter.input_proxy(owner) if _interpreter.is_input(owner) else _held(owner.value)
            if value is None:
                _epilogue.append_call(_discard, target, name)
            else:
                _epilogue.append_call(_store, target, name, _epilogue.rebuilt(value))
        for container, _ in self._containers.values():
            _epilogue.append_call(fill, _interpreter.input_proxy(container), _epilogue.rebuilt_items(container))

    def _undo(self) -> None:
        """Restore the lists, dicts and classes that tracing changed. The first call must find them as they were."""
        for container, before in self._containers.values():
            fill(_interpreter.original(container), before)
        for (_, name), (owner, _) in self._writes.items():
            if isinstance(owner.value, type):
                before = self._classes[owner.value]
                setattr(owner.value, name, before[name]) if name in before else delattr(owner.value, name)

    def rebuild(self, stock: Stock, wrapped: Wrapped) -> Any:
        """Return what stands for `wrapped` in the epilogue."""
        value = wrapped.value
        if id(value) in self._rebuilt:
            return self._rebuilt[id(value)]
        if _interpreter.is_new(wrapped) and _is_plain_object(value):
            result = self._rebuilt[id(value)] = _epilogue.append_call(_new, _held(type(value)))
            for name, item in _interpreter.attributes(wrapped).items():
                _epilogue.append_call(_store, result, name, _epilogue.rebuilt(item))
            return result
        if is_shape(wrapped):
            return _epilogue.append_call(torch.Size, stock(wrapped))
        if type(value) is dict and not _interpreter.is_input(wrapped):  # Thunder would put proxies for its keys.
            return _epilogue.rebuilt_items(wrapped)
        try:
            return stock(wrapped)
        except NotImplementedError as error:
            if _is_constant(value):
                return _held(value)
            raise _cannot_outlive(value) from error


def _replay_buffers(stock: Stock) -> None:
    try:
        stock()
    except (NotImplementedError, AssertionError) as error:
        raise ContractError(
            "thunder.jit cannot repeat a change to the parameters, submodules or `__dict__` of a module. "
            f"{USE_THE_BACKEND}"
        ) from error


def _class_attribute(owner: Wrapped, name: Wrapped) -> Any:
    return next((vars(base)[name.value] for base in type(owner.value).__mro__ if name.value in vars(base)), None)


def _getter(owner: Wrapped, name: Wrapped) -> Any:
    found = None if isinstance(owner.value, Proxy) else _class_attribute(owner, name)
    return found.fget if type(found) is property and isinstance(found.fget, FunctionType) else None


def _look_up(owner: Wrapped, name: Wrapped) -> Any:
    """Return an attribute, running a property each time. Thunder would keep its first value despite later writes."""
    getter = _getter(owner, name)
    return call(getter, owner) if getter else _interpreter.stock_getattr(owner, name)


def _remove(stock: Stock, owner: Wrapped, name: Wrapped) -> Any:
    return call(type(owner.value).__delattr__, owner, name)


def _set_item(stock: Stock, table: Wrapped, key: Wrapped, value: Wrapped) -> Any:
    return (_interpreter.set_item if _interpreter.is_new_table(table) else stock)(table, key, value)


def _is_plain_object(value: Any) -> bool:
    """Return whether `value` has all its state in its `__dict__`. Thunder itself rebuilds a dataclass."""
    kind: Any = type(value)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_plain = kind.__new__ in (object.__new__, SimpleNamespace.__new__) and not has_slots
    return is_plain and hasattr(value, "__dict__") and not is_dataclass(value)


def _is_constant(value: Any) -> bool:
    if isinstance(value, FunctionType):
        held = [*(cell.cell_contents for cell in value.__closure__ or ()), *(value.__defaults__ or ())]
        return all(type(item) in (bool, int, float, str) or isinstance(item, _LITERALS) for item in held)
    return isinstance(value, _LITERALS)


def _cannot_outlive(value: Any) -> ContractError:
    return ContractError(
        f"The function returns or keeps a `{type(value).__name__}`, which thunder.jit cannot make again on each call. "
        f"{USE_THE_BACKEND}"
    )


def _held(value: Any) -> Proxy:
    """Return a name for this very object. As an argument of a bound symbol, it might be printed and so copied."""
    return _epilogue.append_call(lambda: value)


def _new(kind: Any) -> Any:
    return kind.__new__(kind)


def _store(owner: Any, name: str, value: Any) -> None:
    """Set an attribute without `__setattr__`, which has been traced and must not run again."""
    value = _epilogue.unwrapped_module(value)
    if isinstance(owner, type):
        type.__setattr__(owner, name, value)
    else:
        vars(_epilogue.unwrapped_module(owner))[name] = value
        if name in vars(owner):  # Thunder's wrapper has a `training` of its own, which the prologue reads.
            vars(owner)[name] = value


def _store_buffer(root: Any, path: str, value: Any) -> None:
    """Assign a buffer of the user's model. Thunder would set only its own snapshot, and misname one of the root."""
    path = path.removeprefix(".")
    owner, _, name = path.rpartition(".")
    vars(_epilogue.unwrapped_module(root).get_submodule(owner))["_buffers"][name] = value
    if root is not _epilogue.unwrapped_module(root):
        root.set_buffer(path, value)


def _discard(owner: Any, name: str) -> None:
    vars(_epilogue.unwrapped_module(owner)).pop(name, None)
