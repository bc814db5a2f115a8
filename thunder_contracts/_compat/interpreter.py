"""The private parts of Thunder's bytecode interpreter. Each change holds for the tracing that has begun, and no other.

The interpreter pairs each Python value with its origin, in a *wrapped* value. A lookaside takes and returns those.
"""

from __future__ import annotations

import os
import site
import sysconfig
import weakref
from collections.abc import Callable, Collection, Sequence
from dis import Instruction
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any, Literal

import torch
from thunder.core import interpreter, jit_ext, prims
from thunder.core.interpreter import INTERPRETER_SIGNALS, ProvenanceRecord, PseudoInst
from thunder.core.interpreter import WrappedValue as Wrapped
from thunder.core.proxies import AnyProxy, Proxy
from thunder.core.trace import tracectx
from thunder.executors import pythonex

from thunder_contracts._compat.thunder import operator
from thunder_contracts.errors import ContractError

__all__ = ["RAISED", "Wrapped", "call", "constant", "fail"]

RAISED = INTERPRETER_SIGNALS.EXCEPTION_RAISED
call = interpreter._interpret_call
constant = interpreter.wrap_const
fail = interpreter.do_raise


def intercept(function: Any, lookaside: Callable[..., Any]) -> None:
    """Call `lookaside` for `function`. Its first argument does what Thunder would have done."""
    table = jit_ext.get_jit_ctx()._executor_lookasides
    stock = table.get(function) or jit_ext._general_jit_lookaside_map.get(function)
    stock = stock or interpreter.default_lookaside(function) or interpreter.interpreter_needs_wrap(function)
    table[function] = partial(lookaside, stock)


def stock_getattr(owner: Wrapped, name: Wrapped) -> Any:
    return jit_ext._general_jit_getattr_lookaside(owner, name)


def caught(result: Any, kind: type[Exception]) -> bool:
    """Return whether `result` stands for an exception of `kind`, and if so, handle it."""
    context = interpreter.get_interpreterruntimectx()
    if matches := result is RAISED and isinstance(context.curexc, kind):
        context.curexc = None
    return matches


class _Instructions:
    """Runs each instruction with its hooks. With a wrapper for each, a deep model would pass the recursion limit."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        self._stock = stock
        self.before: dict[str, list[Callable[[Instruction, Any], Any]]] = {}
        self.after: dict[str, list[Callable[[Instruction, Any], None]]] = {}

    def run(self, instruction: Instruction, /, **state: Any) -> Any:
        for prepare in reversed(self.before.get(instruction.opname, ())):
            if prepare(instruction, state["frame"]) is RAISED:
                return RAISED
        if (result := self._stock(instruction, **state)) is None:
            for follow in self.after.get(instruction.opname, ()):
                follow(instruction, state["frame"])
        return result


def _instructions() -> _Instructions:
    context = interpreter.get_interpretercompilectx()
    if not hasattr(context, "contract_instructions"):
        context.contract_instructions = _Instructions(context._opcode_interpreter)
        context._opcode_interpreter = context.contract_instructions.run
    return context.contract_instructions


def before_instructions(opnames: Collection[str], prepare: Callable[[Instruction, Any], Any]) -> None:
    """Call `prepare` with each of these instructions and its frame, before that runs. It may return `RAISED`."""
    for opname in opnames:
        _instructions().before.setdefault(opname, []).append(prepare)


def after_instructions(opnames: Collection[str], follow: Callable[[Instruction, Any], None]) -> None:
    """Call `follow` with each of these instructions and its frame, after that has run without an error."""
    for opname in opnames:
        _instructions().after.setdefault(opname, []).append(follow)


def before_calls(prepare: Callable[[Any, Sequence[Wrapped], bool], None]) -> None:
    """Call `prepare` with each function, all its arguments, and whether it runs outside the interpreter."""
    context = interpreter.get_interpretercompilectx()
    stock = context._fn_lookaside

    def find(function: Any, /, *args: Wrapped, **kwargs: Wrapped) -> Any:
        lookaside = stock(function, *args, **kwargs)
        prepare(function, [*args, *kwargs.values()], lookaside is None and interpreter.is_opaque(function))
        return lookaside

    context._fn_lookaside = find


def known_items(container: Wrapped) -> list[Wrapped]:
    """Return those items of a list, a tuple or a dict that the interpreter has put there or fetched."""
    items = container.item_wrappers or ()
    return [item for item in (items.values() if isinstance(items, dict) else items) if item is not None]


def put_proxies_in(container: Wrapped) -> None:
    """If a list, a tuple or a dict holds real tensors, go on with a copy that holds their proxies."""
    value = container.value
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    if any(isinstance(item, torch.Tensor) for item in items):
        interpreter.populate_item_wrappers(container)
        jit_ext.get_jit_ctx().proxify(container)


def stack_of(frame: Any) -> list[Wrapped]:
    return frame.interpreter_stack._stack


def mark_new(wrapped: Wrapped) -> None:
    """Mark a result of `__new__` as a new object. Thunder does so only if it has not met that method before."""
    wrapped.provenance.inst = PseudoInst.NEW


def is_new(wrapped: Wrapped) -> bool:
    """Return whether the traced call made `wrapped`."""
    return _creates(wrapped.provenance)


def _creates(origin: Any) -> bool:
    if origin.inst is PseudoInst.OPAQUE:
        return getattr(origin.inputs[0].value, "__name__", None) == "__new__"
    return origin.inst is PseudoInst.NEW or getattr(origin.inst, "opname", None) == "BUILD_MAP"


def is_input(wrapped: Wrapped) -> bool:
    """Return whether the prologue can reach `wrapped` from the function and its arguments."""
    root = wrapped.provenance
    while root.inputs:
        root = root.inputs[0]
    is_reached = root is wrapped.provenance or jit_ext.should_register_for_prologue(wrapped.provenance)
    return is_reached and root.inst in (PseudoInst.INPUT_FN, PseudoInst.INPUT_ARGS, PseudoInst.INPUT_KWARGS)


def is_fetched(wrapped: Wrapped) -> bool:
    """Return whether `wrapped` is an input, and not the tuple or dict in which the arguments came."""
    return is_input(wrapped) and bool(wrapped.provenance.inputs)


def outer_variable(instruction: Instruction, frame: Any) -> tuple[object, Any, Callable[[Any], None]] | None:
    """If a store or a deletion outlives the call, return a key for its variable, its value, and what sets it."""
    if instruction.opname.endswith("GLOBAL"):
        table, name = original(frame.globals), instruction.argval
        return (id(table), name), table.get(name), partial(table.__setitem__, name)
    if not is_input(cell := frame.localsplus[instruction.arg]):
        return None
    before = None if cell.value == CellType() else cell.value.cell_contents
    return id(cell.value), before, partial(setattr, cell.value, "cell_contents")


def owner_of(container: Wrapped) -> Literal["user", "library"] | None:
    """Return whose a container is, if it outlives the call and Thunder keeps no record of writes to it.

    An installed library's are those that its own code reaches through globals and closures.
    """
    origin = container.provenance
    if origin.ext_flag & jit_ext.EXT_FLAG_IS_MODULE_MEMBER_DICT or not is_input(container):
        return None
    while origin.inputs:
        origin, step = origin.inputs
        if step.value in ("__globals__", "__closure__") and not in_users_code():
            return "library"
    return "user"


def original(wrapped: Wrapped) -> Any:
    """Return the user's own object, where Thunder may have gone on with a copy."""
    return wrapped.value if wrapped.original_value is wrapped.nothing else wrapped.original_value


def attributes(owner: Wrapped) -> dict[str, Wrapped]:
    """Return what is in the `__dict__` of an object that the traced call made."""
    for name, item in vars(owner.value).items():
        known = owner.attribute_wrappers.get(name)
        if known is None or (item is not known.value and item is not known.original_value):
            origin = ProvenanceRecord(PseudoInst.LOAD_ATTR, inputs=[owner.provenance, constant(name).provenance])
            owner.attribute_wrappers[name] = interpreter.wrap(item, provenance=origin)
    return {name: owner.attribute_wrappers[name] for name in vars(owner.value)}


def _fetched(value: Any, origin: Any) -> AnyProxy:
    """Return a proxy that the prologue fetches from `origin`.

    Thunder names such proxies in two traces, each counting from zero, so these need a prefix of their own.
    """
    with tracectx(jit_ext.get_jit_ctx().computation_trace):
        return AnyProxy(value, prefix="fetched", history=origin)


def input_proxy(wrapped: Wrapped) -> AnyProxy:
    """Return the name under which the prologue fetches `wrapped` on each call."""
    if not hasattr(wrapped, "anyproxy"):
        wrapped.anyproxy = _fetched(wrapped.value, wrapped.provenance)
    return wrapped.anyproxy


def guard(check: Callable[..., Any], wrapped: Wrapped, expected: Any) -> None:
    """Compile again when `check` fails for what a later call finds in the place of `wrapped`."""
    if is_input(wrapped):
        jit_ext.get_jit_ctx().add_constraint((check, _fetched(wrapped.value, wrapped.provenance), expected))


def require(holds: Callable[..., bool], inputs: Sequence[Proxy]) -> None:
    """Compile again unless `holds` is true of what a later call gives for `inputs`."""

    def check(*values: Any) -> None:
        if not holds(*values):
            raise ContractError("The inputs do not lie as those did that were traced.")

    context = jit_ext.get_jit_ctx()
    name, tags = f"check_inputs{len(context._constraints)}", (prims.OpTags.DONT_DCE,)
    context.add_constraint((operator(pythonex.ex, name, check, meta=lambda *_: None, tags=tags), *inputs))


def real_inputs() -> dict[str, torch.Tensor]:
    """Return a dict that gains, under its proxy's name, a meta tensor like each one that the tracing comes upon."""
    context, found = jit_ext.get_jit_ctx(), {}
    stock = weakref.WeakMethod(context.proxify)  # A cycle would hold the first call's tensors.

    def proxify(wrapped: Wrapped) -> Any:
        given, result = wrapped.value, stock()(wrapped)  # type: ignore[misc]
        if isinstance(given, torch.Tensor) and isinstance(wrapped.value, Proxy) and given.layout is torch.strided:
            found[wrapped.value.name] = torch.empty_strided(given.shape, given.stride(), device="meta")
        return result

    context.proxify = proxify
    return found


def _current_code() -> CodeType:
    frames = interpreter.get_interpreterruntimectx().frame_stack
    return next((f.code for f in reversed(frames) if f.code.co_filename != interpreter.__file__), frames[0].code)


def current_function() -> str:
    return f"`{_current_code().co_qualname}`"


def in_users_code() -> bool:
    """Return whether the code being interpreted is neither in Python's library nor in an installed package."""
    return not _current_code().co_filename.startswith(_LIBRARIES)


def in_thunders_code() -> bool:
    """Return whether the code being interpreted is Thunder's, such as an instruction's or a proxy's."""
    code = interpreter.get_interpreterruntimectx().frame_stack[-1].code
    return bool(code.co_filename.startswith(os.path.dirname(interpreter.__file__)))


_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), *site.getsitepackages())


def guard_attribute_count(owner: Wrapped) -> None:
    if is_input(owner):
        origin = ProvenanceRecord(PseudoInst.LOAD_ATTR, inputs=[owner.provenance, constant("__dict__").provenance])
        origin.ext_flag = jit_ext.EXT_FLAG_IS_CALLABLE  # So flagged, it is read from a model and not from its wrapper.
        jit_ext.get_jit_ctx().add_constraint((prims.check_len, _fetched(None, origin), len(vars(owner.value))))


def set_in_copy(owner: Wrapped, name: Wrapped, value: Wrapped | None) -> None:
    """Set an attribute for the rest of the tracing, or delete it if `value` is None. The object stays as it is."""
    table = stock_getattr(owner, constant("__dict__"))
    if table.original_value is table.nothing:
        jit_ext.get_jit_ctx().proxify(table)
    if value is None:
        interpreter.MutMappingWrapperMethods.__delitem__(table, name)
        owner.attribute_wrappers.pop(name.value, None)
    else:
        interpreter.MutMappingWrapperMethods.__setitem__(table, name, value)
        owner.attribute_wrappers[name.value] = value


def is_written_at_once(owner: Wrapped) -> bool:
    """Return whether Thunder writes to the object itself as it traces, which is right if no later call sees it."""
    return is_new(owner) or type(owner.value) in jit_ext._TORCH_DYNAMIC_TYPES


def set_at_once(owner: Wrapped, name: Wrapped, value: Wrapped) -> Any:
    result = jit_ext._raw_object_setattr(owner, name, value)
    if result is not RAISED and name.value in getattr(owner.value, "__dict__", ()):
        owner.attribute_wrappers[name.value] = value
    return result


def is_new_table(table: Wrapped) -> bool:
    """Return whether the traced call made the dict `table`, or the object whose attribute it is."""
    return is_new(table) or (table.provenance.inst is PseudoInst.LOAD_ATTR and _creates(table.provenance.inputs[0]))


set_item = interpreter.MutMappingWrapperMethods.__setitem__


def _find_global(table: Wrapped, name: Wrapped) -> Any:
    """Look up a global directly. Thunder interprets a function for each, which takes half of a model's tracing."""
    context = jit_ext._jit_ctx.get(None)
    if hasattr(context, "contract_steps") and isinstance(table, Wrapped) and type(table.value) is dict:
        get_item = interpreter.MutMappingWrapperMethods.__getitem__
        if name.value in table.value:
            return get_item(table, name)
        if type(builtins := table.value.get("__builtins__")) is dict and name.value in builtins:
            return get_item(get_item(table, constant("__builtins__")), name)
    return _stock_find_global(table, name)


def before_functions(prepare: Callable[[FunctionType], None]) -> None:
    """Call `prepare` with each of the user's functions from before the call, as the interpreter enters it."""
    jit_ext.get_jit_ctx().prepare_function = prepare


def _enter(compiling: Any, running: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    prepare = getattr(jit_ext._jit_ctx.get(None), "prepare_function", None)
    if prepare and not function.value.__code__.co_filename.startswith(_LIBRARIES) and is_input(function):
        prepare(function.value)
    return _stock_enter(compiling, running, function, *args, **kwargs)


_stock_enter = interpreter._setup_frame_and_run_python_function
interpreter._setup_frame_and_run_python_function = _enter
_stock_find_global, interpreter.globals_lookup = interpreter.globals_lookup, _find_global
