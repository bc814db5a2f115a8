"""The private parts of Thunder's own symbolic numbers, which `cache="symbolic values"` turns on."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import thunder
import torch
from thunder.core import compile_data, jit_ext, prims
from thunder.core.codeutils import SigInfo
from thunder.core.interpreter import ProvenanceRecord, PseudoInst, interpreter_needs_wrap
from thunder.core.proxies import ComplexProxy, FloatProxy, IntegerProxy, NumberProxy, Proxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace, get_tracectx

_SUSPENDED, _SEEN, _SCOPES = "thunder_contracts_suspended", "thunder_contracts_seen", "thunder_contracts_scopes"
_READ = "Python has read its value"


def suspend() -> None:
    """Have the current compilation go on as one for fixed sizes, until `resume`."""
    data = compile_data.get_compile_data()
    if data.cache_option is thunder.CACHE_OPTIONS.SYMBOLIC_VALUES:
        data.cache_option, data.compile_options[_SUSPENDED] = thunder.CACHE_OPTIONS.CONSTANT_VALUES, True


def resume() -> None:
    if (data := compile_data.get_compile_data()) and data.compile_options.pop(_SUSPENDED, False):
        data.cache_option = thunder.CACHE_OPTIONS.SYMBOLIC_VALUES


@contextmanager
def suspended() -> Iterator[None]:
    """Trace as for fixed sizes within this context, which may be nested."""
    was_symbolic = compile_data.using_symbolic_values()
    suspend()
    try:
        yield
    finally:
        if was_symbolic:
            resume()


def was_read(number: NumberProxy) -> bool:
    """Return whether the program has branched on `number`, or made a plain number of it, as `range` does."""
    return number.is_static_constrained() or _READ in number.tags


def read(value: Any) -> Any:
    """Return the first value of a symbolic number, and note that. Any other value stays as it is."""
    if not isinstance(value, NumberProxy):
        return value
    value.tags.add(_READ)
    return value.value


def vary_only(may_vary: Callable[[Any, bool, set[str]], bool]) -> None:
    """In the tracing that has begun, have Thunder take each other input as it does with fixed sizes.

    `may_vary` gets a value, whether it is among the function's arguments, and a set that lasts for that input.
    A number in a list, a tuple or a dict never varies, since a call that takes the container finds no proxy there.
    """

    class Context(jit_ext.JitCtx):
        def proxify(self, wrapped: Any) -> Any:
            if isinstance(wrapped.value, (torch.Tensor, int, float, complex, str, slice)):
                inputs = compile_data.get_compile_data().compile_options.setdefault(_SEEN, {})
                seen = inputs.setdefault(str(wrapped.provenance), set())
                is_item = _is_item(wrapped.provenance) and not isinstance(wrapped.value, torch.Tensor)
                if is_item or not may_vary(wrapped.value, _is_argument(wrapped.provenance), seen):
                    with suspended():
                        return super().proxify(wrapped)
            return super().proxify(wrapped)

    jit_ext.get_jit_ctx().__class__ = Context


def _is_item(record: ProvenanceRecord) -> bool:
    if record.inst is not PseudoInst.BINARY_SUBSCR:
        return False
    container = record.inputs[0]
    is_namespace = container.inst is PseudoInst.LOAD_ATTR and container.inputs[1].value in ("__dict__", "__globals__")
    return not is_namespace and container.inst not in (PseudoInst.INPUT_ARGS, PseudoInst.INPUT_KWARGS)


def _is_argument(record: ProvenanceRecord) -> bool:
    while record.inst is PseudoInst.BINARY_SUBSCR:
        record = record.inputs[0]
    return record.inst in (PseudoInst.INPUT_ARGS, PseudoInst.INPUT_KWARGS)


def with_arguments(trace: TraceCtx, args: Sequence[Proxy], bsyms: Sequence[BoundSymbol], output: Any) -> TraceCtx:
    """Return a computation like `trace` with other arguments, calls and results."""
    result = from_trace(trace)
    result.args, result._siginfo = tuple(args), SigInfo.from_name_and_args(trace.siginfo().name, args)
    unpacking = [prims.unpack_trivial.bind(arg, name=arg.name, output=arg) for arg in args]
    ending = trace.bound_symbols[-1].from_bsym(args=({"output": output, "flat_args": list(args)},))
    result.bound_symbols = [*unpacking, *bsyms, ending]
    return result


def also_returning(prologue: TraceCtx, call: BoundSymbol) -> TraceCtx:
    """Return a prologue that ends with `call`, and hands the computation its results after the other inputs."""
    *body, ending = prologue.bound_symbols
    inputs, others = ending.args[0]
    result = from_trace(prologue)
    result.bound_symbols = [*body, call, ending.from_bsym(args=(((*inputs, *call.flat_proxy_outs), others),))]
    return result


def note_program_scope() -> None:
    """Say that the program's own code runs in the current scope, as in a checkpoint's. A formula runs in any other."""
    trace = get_tracectx()
    vars(trace).setdefault(_SCOPES, {})[id(trace.peek_scope())] = trace.peek_scope()


def _noting_reads(convert: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    def method(number: NumberProxy, *args: Any) -> Any:
        if (trace := get_tracectx()) is not None and id(trace.peek_scope()) in vars(trace).get(_SCOPES, ()):
            return convert(read(number), *args)
        return stock(number, *args)

    jit_ext._general_jit_lookaside_map[method] = interpreter_needs_wrap(method)  # It must run, not be interpreted.
    return method


_CONVERSIONS: dict[str, Callable[..., Any]] = {
    "__index__": operator.index,
    **{f"__{convert.__name__}__": convert for convert in (bool, complex, float, format, hash, int, repr)},
}
"""The methods by which Python gets at a number's value. Thunder keeps no record of them, or gives a proxy's text."""

for _kind in (IntegerProxy, FloatProxy, ComplexProxy):
    for _name in _CONVERSIONS.keys() & dir(_kind):
        setattr(_kind, _name, _noting_reads(_CONVERSIONS[_name], getattr(_kind, _name)))
