"""The private parts of Thunder's epilogue, the trace that repeats a call's writes to objects and makes its result."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from thunder.core import interpreter, jit_ext, prims
from thunder.core.module import ThunderModule
from thunder.core.proxies import AnyProxy, Proxy
from thunder.core.symbol import Symbol
from thunder.core.trace import TraceCtx, get_tracectx

from thunder_contracts._compat.interpreter import Wrapped, attributes, is_input, is_new


def rebuilt(wrapped: Wrapped) -> Any:
    """Return what stands for `wrapped` in the epilogue, which is the current trace."""
    return jit_ext.build_value_from_wrapped(wrapped)


def rebuilt_items(container: Wrapped) -> Any:
    """Return a list or a dict of what stands for each item in the epilogue."""
    interpreter.populate_item_wrappers(container)
    if isinstance(container.value, dict):
        return {key: rebuilt(container.item_wrappers[key]) for key in container.value}
    return list(map(rebuilt, container.item_wrappers))


def append_call(function: Callable[..., Any], *args: Any) -> Proxy:
    """Add a call of `function` to the epilogue, which is the current trace, and return its result."""
    result = AnyProxy(None, prefix="rebuilt")
    name = f"make_{result.name}"
    bsym = Symbol(name, meta=lambda *_: result, is_prim=True).bind(*args, output=result, _call_ctx={name: function})
    get_tracectx().bound_symbols.append(bsym)
    return result


def redirect_buffer_writes(store: Callable[[Any, str, Any], None]) -> None:
    """Have the epilogue, which is the current trace, call `store` with the module, path and value of a new buffer."""
    bsyms = get_tracectx().bound_symbols
    writes = [bsym for bsym in bsyms if bsym.sym is prims.pack_buffer]
    bsyms[:] = [bsym for bsym in bsyms if bsym.sym is not prims.pack_buffer]
    for write in writes:
        append_call(store, *write.args)


def unwrapped_module(value: Any) -> Any:
    """Return the user's model for a `ThunderModule`, which the prologue gives in its place, or else `value`."""
    return value._model if isinstance(value, ThunderModule) else value


def complete_epilogue(replay: Callable[..., None], rebuild: Callable[..., Any]) -> None:
    """Call `replay` for Thunder's step that adds writes to the epilogue, and `rebuild` for its step that adds a value.

    Each gets that step as its first argument.
    """
    compiling, running = interpreter.get_interpretercompilectx(), copy(interpreter.get_interpreterruntimectx())
    running._original_callsite = None  # That frame would close a cycle, which would hold the first call's results.

    def resumed(step: Callable[..., Any], *args: Any) -> Any:
        with interpreter.interpretercompilectx(compiling), interpreter.interpreterruntimectx(running):
            return step(*args)

    jit_ext.get_jit_ctx().contract_steps = partial(resumed, replay), partial(resumed, rebuild)


def _replay(context: Any, epilogue: TraceCtx) -> None:
    stock = partial(_stock_replay, context, epilogue)
    steps = getattr(context, "contract_steps", None)
    return steps[0](stock, epilogue) if steps else stock()


def _rebuild(wrapped: Wrapped) -> Any:
    steps = getattr(jit_ext.get_jit_ctx(), "contract_steps", None)
    if not steps:
        return _stock_rebuild(wrapped)
    return steps[1](_rebuild_with_items, wrapped)


def _rebuild_with_items(wrapped: Wrapped) -> Any:
    """Track the items of `wrapped`, then rebuild it. Thunder leaves an untracked item as it is, proxies and all."""
    if isinstance(wrapped.value, (list, tuple, dict)) and not is_input(wrapped):
        interpreter.populate_item_wrappers(wrapped)
    if is_dataclass(wrapped.value) and is_new(wrapped):
        attributes(wrapped)
    return _stock_rebuild(wrapped)


# Thunder has no hook between the end of the function and the making of its epilogue.
_stock_replay, jit_ext.process_recorded_modifications = jit_ext.process_recorded_modifications, _replay
_stock_rebuild, jit_ext.build_value_from_wrapped = jit_ext.build_value_from_wrapped, _rebuild
