"""The private parts of Thunder's traces, symbols and compilations."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial, reduce
from itertools import compress
from typing import Any

import thunder
import thunder.torch as ltorch
from thunder.core import compile_data, dtypes, interpreter, jit_ext, prims, update_aliases
from thunder.core.codeutils import SigInfo
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx, detached_trace, from_trace, tracectx
from thunder.core.transforms import _get_gradfn_and_executor, augmented_forward_impls
from thunder.executors import pythonex, torchex
from thunder.executors.passes import _transform_for_operator_executor_execution, _update_fusion_call_ctx, del_last_used
from thunder.extend import Executor, FusionExecutor
from thunder.torch.experimental.dtensor_proxy import DTensorProxy


def signature_of(symbol: Symbol) -> inspect.Signature:
    """Return the signature of a symbol's unwrapped meta function. A fusion takes its arguments by position."""
    meta = None if symbol.is_fusion else symbol.meta
    while isinstance(meta, Symbol) or hasattr(meta, "__wrapped__"):
        meta = meta.meta if isinstance(meta, Symbol) else inspect.unwrap(meta)  # type: ignore[arg-type]
    return _signature(meta or _positional)


def _positional(*args: Any) -> None: ...


_signature = lru_cache(maxsize=4096)(inspect.signature)


def shape_of(proxy: TensorProxy) -> tuple[Any, ...]:
    """Return a proxy's sizes. Unlike `.shape`, this never records an operation in the current trace."""
    return tuple(proxy._shape)


def has_function(bsym: BoundSymbol) -> bool:
    """Return whether `bsym` runs a function of its own, rather than one that the trace imports."""
    return bsym.sym.name in (bsym._call_ctx or ())


def implementation_of(bsym: BoundSymbol) -> Callable[..., Any]:
    """Return the function that runs for an executable bound symbol."""
    if bsym._call_ctx:
        return bsym._call_ctx[bsym.sym.name]
    return reduce(getattr, bsym.sym.name.split("."), bsym.sym.module)


def rebound(bsym: BoundSymbol, **changes: Any) -> BoundSymbol:
    """Return a changed copy of `bsym`. Unlike `from_bsym`, this keeps a stateful operator's state."""
    return dataclasses.replace(bsym, **{"tags": set(bsym.tags), **changes})


def with_implementation(bsym: BoundSymbol, function: Callable[..., Any]) -> BoundSymbol:
    """Return `bsym` with `function` running in place of its own. A trace has one function for each name."""
    return rebound(bsym, _call_ctx={bsym.sym.name: function})


def fused_again(fusion: BoundSymbol, subsymbols: list[BoundSymbol]) -> BoundSymbol:
    """Return what the executor of `fusion` makes of other subsymbols, with the same name, arguments and outputs."""
    return _update_fusion_call_ctx(rebound(fusion, subsymbols=subsymbols))


def claimant(bsym: BoundSymbol, executors: Sequence[Executor], trace: TraceCtx) -> Executor | None:
    """Return the executor to which Thunder will give `bsym`, a line of `trace`."""
    with recording(trace):  # A checker may call symbols.
        claims = (ex.can_fuse(bsym) if isinstance(ex, FusionExecutor) else ex.can_execute(bsym) for ex in executors)
        return next(compress(executors, claims), None)


def claimed_by_torch(trace: TraceCtx, executors: Sequence[Executor]) -> list[BoundSymbol]:
    """Return the lines of `trace` as torch runs them, or else one of `executors`, unfused. The rest are left out."""
    choices = [torchex.ex, pythonex.ex, *(ex for ex in executors if not isinstance(ex, FusionExecutor))]
    functions = {symbol: function for function, symbol in ltorch._torch_to_thunder_function_map.items()}

    def runnable(bsyms: Sequence[BoundSymbol]) -> Iterator[BoundSymbol]:
        for bsym in bsyms:
            if bsym.sym.python_impl or bsym.sym.executor or claimant(bsym, choices[:2], trace):
                yield bsym
            elif bsym.subsymbols and (function := functions.get(bsym.sym)):  # Thunder would only run its parts.
                whole = operator(choices[0], f"whole_{bsym.sym.name}", function)
                yield whole.bind(*bsym.args, **bsym.kwargs, output=bsym.output)
            else:
                yield from (bsym,) if claimant(bsym, choices, trace) else runnable(bsym.subsymbols)

    kept = from_trace(trace)
    kept.bound_symbols = list(runnable(trace.bound_symbols))
    return _transform_for_operator_executor_execution(kept, choices).bound_symbols


def swapped(bsym: BoundSymbol, swaps: dict[Any, Proxy]) -> BoundSymbol:
    """Return `bsym` with other proxies, and with the state that it had."""
    return rebound(bsym.from_bsym_swap_proxies(swaps), _call_ctx=bsym._call_ctx)


def with_symbol_id(bsym: BoundSymbol, symbol_id: object) -> BoundSymbol:
    return rebound(bsym, sym=dataclasses.replace(bsym.sym, id=symbol_id, _hash=None))


def with_own_functions(calls: Sequence[tuple[BoundSymbol, Callable[..., Any]]]) -> Iterator[BoundSymbol]:
    """Yield each of these calls of one operator, with a function that runs for that call alone.

    A trace has one function for each name, so all calls but the first are printed under a name of their own.
    """
    for number, (bsym, function) in enumerate(calls):
        name = f"{bsym.sym.name}_call{number}" if number else bsym.sym.name
        functions = {bsym.sym.name: calls[0][1], name: function}
        printer = partial(_print_as, dataclasses.replace(bsym.sym, name=name, _hash=None))
        symbol = dataclasses.replace(bsym.sym, python_printer=printer, _bind_postprocess=partial(_attach, functions))
        yield rebound(bsym, sym=symbol, _call_ctx=functions)


def _print_as(symbol: Symbol, bsym: BoundSymbol, *printables: Any) -> Any:
    return symbol.python_printer(dataclasses.replace(bsym, sym=symbol), *printables)


def run_by_torch(bsym: BoundSymbol) -> BoundSymbol:
    """Return `bsym` as torch's own operator, which no fusion takes."""
    return bsym.from_bsym(sym=torchex.ex.implmap[bsym.sym.id].symbol, subsymbols=())


def compile_lines(
    name: str, body: Sequence[BoundSymbol], inputs: Sequence[Proxy], outputs: Sequence[Proxy]
) -> tuple[Callable[..., Any], list[str]]:
    """Return a function that runs `body` and frees tensors as it goes, and the lines of its source."""
    trace = TraceCtx(None)
    trace.args, trace._siginfo = inputs, SigInfo.from_name_and_args(name, inputs)
    # Objects in the lines were named by their own trace, and this one names them anew.
    lines = [rebound(bsym, _import_ctx={}, _object_ctx={}) for bsym in body]
    trace.bound_symbols = [*lines, prims.python_return.bind(list(outputs), output=None)]
    trace = del_last_used(trace)
    function = trace.python_callable(include_decorators=False)
    return function, trace.python(include_decorators=False).splitlines()


def transforms_in_use() -> list[Any]:
    return list(getattr(compile_data.get_compile_data(), "transforms", ()))


def default_compile_option(name: str, value: Any) -> None:
    """Set an option of the current compilation, unless the user has."""
    compile_data.get_compile_data().compile_options.setdefault(name, value)


def unclaimable(symbol: Symbol) -> Symbol:
    """Return a twin of an executor's operator that runs the same function, but that no pass replaces or merges."""
    return dataclasses.replace(symbol, id=(symbol.name, object()), _hash=None, is_prim=True)


def operator(executor: Executor, name: str, function: Callable[..., Any], **options: Any) -> Symbol:
    """Return a symbol that runs `function`. It is not registered, so it lives only as long as its traces."""
    attach = partial(_attach, {name: function})
    return Symbol(name=name, id=name, is_prim=True, executor=executor, _bind_postprocess=attach, **options)


def _attach(call_ctx: dict[str, Callable[..., Any]], bsym: BoundSymbol) -> None:
    bsym._call_ctx = call_ctx


@contextmanager
def recording(trace: TraceCtx) -> Iterator[list[BoundSymbol]]:
    """Collect the symbols called in this context, with names unique in `trace`, without adding them to it."""
    recorded: list[BoundSymbol] = []
    with tracectx(trace):
        trace.push_scope(recorded)
        try:
            yield recorded
        finally:
            trace.pop_scope()


def is_in_place(bsym: BoundSymbol) -> bool:
    """Return whether Thunder itself treats `bsym` as a write, and keeps it in order."""
    return bool(update_aliases._is_inplace_op(bsym))


def is_distributed(tensor: TensorProxy) -> bool:
    return isinstance(tensor, DTensorProxy)


def is_inexact(tensor: TensorProxy) -> bool:
    return bool(dtypes.is_inexact_dtype(tensor.dtype))


def record_lines_of_replacements(wanted: Callable[[], bool]) -> None:
    """In each compilation where `wanted()`, have Thunder note the user's line where an operator `replaces` a function.

    Left alone, it gives such a call the line of the one before. The cure is made on the compilation's own copies of
    its executors' lookasides. No hook of a transform runs before a function is traced, so this takes the interpreter's
    callback for free variables, which Thunder leaves unused, and which first runs ahead of the user's code.
    """

    @jit_ext.register_general_jit_callback(interpreter.INTERPRETER_CALLBACKS.FREEVAR_CALLBACK)
    def on_free_variable(name: str, cell: Any, **where: Any) -> Any:
        lookasides = compile_data.get_compile_data().executor_lookasides
        for function, symbol in lookasides.items():
            if isinstance(symbol, Symbol) and wanted():
                lookasides[function] = noting = jit_ext.record_source_loc_in_symbol_header(symbol)
                jit_ext.get_jit_ctx()._executor_lookasides[function] = interpreter.interpreter_needs_wrap(noting)
        return interpreter.get_cell_contents(cell)


def is_composite(bsym: BoundSymbol) -> bool:
    """Return whether `bsym` has no kernel of its own executor, so that its subsymbols may run in its place."""
    return bool(bsym.subsymbols) and bsym.sym.executor is None


def is_differentiated_whole(bsym: BoundSymbol) -> bool:
    """Return whether autodiff does more with `bsym` than differentiate its subsymbols in turn."""
    return bsym.sym == ltorch.checkpoint or has_grad_rule(bsym) or bsym.sym.id in augmented_forward_impls


def calls_under_no_grad(trace: TraceCtx) -> list[BoundSymbol]:
    """Return the operators with no output that run with gradients off. Thunder marks only outputs.

    Its first trace still has the lines that switch the mode, and these operators in the same order.
    """

    def is_silent(bsym: BoundSymbol) -> bool:
        return bsym.sym.executor is not None and not bsym.flat_proxy_outs

    enabled, modes = thunder._get_cache_info()["is_grad_enabled"], []
    for bsym in compile_data._compile_data.get()[1].last_traces[0].bound_symbols:
        if bsym.sym == ltorch._set_grad_enabled_with_warning:
            enabled = bsym.args[0]
        elif is_silent(bsym):
            modes.append(enabled)
    calls = list(filter(is_silent, trace.bound_symbols))
    if len(modes) != len(calls):
        return []
    return [bsym for bsym, enabled in zip(calls, modes) if not enabled]


def may_view(bsym: BoundSymbol) -> bool:
    return bsym.sym == ltorch.getitem or bool(update_aliases._is_view_creation_op(bsym))  # 0.2.6 omits indexing.


def executor_grad_rule(bsym: BoundSymbol) -> Callable[..., Any] | None:
    """Return the gradient rule that an executor of the current compilation gives `bsym`, if any."""
    with detached_trace():
        rule, executor = _get_gradfn_and_executor(bsym)
    return rule if executor is not None else None


def has_grad_rule(bsym: BoundSymbol) -> bool:
    with detached_trace():
        return _get_gradfn_and_executor(bsym)[0] is not None


def inputs_with_grad(trace: TraceCtx) -> list[Proxy]:
    """Return the inputs for which the current compilation makes a backward pass."""
    data = compile_data.get_compile_data()
    if data is None or data.disable_torch_autograd_support:
        return []
    return [arg for arg in trace.args if isinstance(arg, TensorProxy) and arg.requires_grad]


def latest_traces(compiled: Any) -> list[TraceCtx]:
    """Return the forward and backward traces behind the latest call of a function from `thunder.jit`.

    After a cache hit, `thunder.last_backward_traces` may belong to another entry of the cache.
    """
    stats = thunder.compile_stats(compiled)
    forward = stats.last_traces or []
    entries = (entry for entry in stats.interpreter_cache if entry.computation_traces is forward)
    return [*forward, *next((entry.backward_traces for entry in entries), stats.last_backward_traces or [])]
