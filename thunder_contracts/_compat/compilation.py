"""The private parts of the compilation that Thunder is running, and of what it leaves behind."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import dropwhile
from traceback import walk_stack
from typing import Any
from weakref import WeakSet

import thunder
import thunder.torch as ltorch
from thunder.core import compile_data, interpreter, jit_ext, prims
from thunder.core.codeutils import SigInfo
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace
from thunder.core.transform_common import Transform, unwrap_return_value

from thunder_contracts._compat.autodiff import is_constant

FROM_BACKEND = "thunder_contracts_backend"
"""The compile option by which this package's backend says that it has made the trace."""
DIFFERENTIABLE = "is_differentiable_outputs"
"""The compile option that says which results of the trace get a history."""
FOR_INDUCTOR = "thunder_contracts_inductor"
"""The compile option that holds the options which the user has given for Inductor."""
_THUNDERS_OPTIONS = """
    cache debug_options disable_torch_autograd executors langctx sharp_edges transforms
    auto_recompute_intermediates cudnn_sdpa_bwd_may_cat_grad_qkv disable_inplace_copy_check disable_replace_uniform
    early_transforms executors_list fusion_type nv_disable_options nv_enable_embedding nv_enable_linear nv_enable_matmul
    nv_enable_options nv_enable_scatter nv_enable_sdpa nv_enable_shape_only_fusion nv_save_fake_inputs nv_skip_cache
    nv_store_fusion_inputs sdpa_debug skip_inplace_alias_updates thunderfx_disable_split_autograd
    torch_compile_fullgraph use_apex_cross_entropy use_cudagraphs
    """
THUNDERS_OPTIONS = (*_THUNDERS_OPTIONS.split(), DIFFERENTIABLE)


def is_for_the_backend() -> bool:
    return FROM_BACKEND in getattr(compile_data.get_compile_data(), "compile_options", ())


def traces_for_fixed_sizes() -> tuple[Callable[..., Any], int]:
    """Return the function or module being compiled, and how many traces for fixed sizes and numbers it has so far."""
    data, stats = compile_data._compile_data.get()
    is_fixed = data.cache_option is thunder.CACHE_OPTIONS.CONSTANT_VALUES
    return data.fn, len(stats.interpreter_cache) if is_fixed else 0


def transforms_in_use() -> list[Any]:
    return list(getattr(compile_data.get_compile_data(), "transforms", ()))


def executors_in_use() -> Sequence[Any]:
    return compile_data.get_compile_data().executors_list


def _later_transforms() -> list[Transform]:
    """Return the transforms after ours that change the executable traces."""
    later = dropwhile(lambda transform: not getattr(transform, "keeps_contracts", False), transforms_in_use())
    others = (transform for transform in later if not getattr(transform, "keeps_contracts", False))
    hook = Transform.transform_trace_post_optimization
    return [other for other in others if type(other).transform_trace_post_optimization is not hook]


def has_last_word() -> bool:
    return not _later_transforms()


def rest_of_compilation() -> Callable[[TraceCtx], TraceCtx]:
    """Return what applies the later transforms to another version of the current backward, at any time."""
    transforms = _later_transforms()
    data, stats = compile_data._compile_data.get() if transforms else (None, None)

    def finish(trace: TraceCtx) -> TraceCtx:
        for transform in transforms:
            # The hook of Thunder's graphs insists on a forward before each backward.
            step = getattr(transform, "generate_fused_trace", transform.transform_trace_post_optimization)
            with compile_data.compile_data_and_stats(data, stats):
                trace = step(trace, executors_list=data.executors_list)  # type: ignore[union-attr]
        return trace

    return finish


def take_differentiable_flags() -> list[bool]:
    """Return which results have a history in eager, if the backend has said so, and keep Thunder from using such flags.

    It has one list for all entries of its cache, and its splitter miscounts.
    """
    flags = options().pop(DIFFERENTIABLE, None)
    return flags if flags and is_for_the_backend() else []


def thunders_node(node: Any) -> Any:
    """Return the autograd node that runs Thunder's backward, given the `grad_fn` of a result, or None."""
    if node is not None and node.name() == "ThunderOutputFunctionBackward":
        node = node.next_functions[0][0]
    return node if node is not None and node.name() == "ThunderFunctionBackward" else None


def function_of(trace: TraceCtx, unwraps: bool) -> Callable[..., Any]:
    """Return what Thunder makes of a final trace, but for its decorators. Inference `unwraps` the result."""
    trace = unwrap_return_value(trace) if unwraps else trace
    return thunder.transform_to_torch_types(trace).python_callable(include_decorators=False)


def connect_by_one_function(wanted: bool) -> None:
    """Say whether the function being compiled joins autograd by one `autograd.Function`, and not by two.

    Thunder reads its option for that before any transform is called, so this sets the variable that holds it.
    """
    frames = (frame for frame, _ in walk_stack(None) if frame.f_globals is vars(thunder))
    caller = next((frame for frame in frames if frame.f_code.co_name == "fn_"), None)
    if caller and "thunderfx_disable_split_autograd" not in options():
        connect = caller.f_locals["maybe_connect_to_autograd"]
        connect.__closure__[connect.__code__.co_freevars.index("disable_split_autograd")].cell_contents = wanted


def options() -> dict[str, Any]:
    return compile_data.get_compile_data().compile_options


def unread_options() -> set[str]:
    """Return the user's options for which nothing has asked by `get_compile_option`."""
    data, stats = compile_data._compile_data.get()
    unread = data.compile_options.keys() - stats.last_compile_reasons.keys() if data else ()
    return {name for name in unread if not name.startswith("thunder_contracts_")}


def while_compiling() -> Callable[[], bool]:
    """Return what says, in any thread, whether this one is still tracing a function or transforming its trace."""
    thread, steps = threading.get_ident(), ("acquire_initial_trace", "apply_transforms_and_build_cache_entry")

    def goes_on() -> bool:
        innermost = sys._current_frames().get(thread)
        return bool(innermost) and any(frame.f_code.co_name in steps for frame, _ in walk_stack(innermost))

    return goes_on


def before_tracing(callback: Callable[[], None]) -> None:
    """Have `callback` called in each compilation, before the user's code is traced.

    A transform has no such hook. This takes the interpreter's callback for free variables, which Thunder leaves
    unused, and which first runs for the wrapper that Thunder puts around the function.
    """
    started: WeakSet[Any] = WeakSet()

    @jit_ext.register_general_jit_callback(interpreter.INTERPRETER_CALLBACKS.FREEVAR_CALLBACK)
    def on_free_variable(name: str, cell: Any, **where: Any) -> Any:
        if (context := jit_ext.get_jit_ctx()) not in started:
            started.add(context)
            callback()
        return interpreter.get_cell_contents(cell)


def executor_lookasides() -> Mapping[Callable[..., Any], Callable[..., Any]]:
    """Return what executors trace in place of each function that they replace."""
    return compile_data.get_compile_data().executor_lookasides


def trace_instead(function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """In the tracing that has begun, call `replacement` on proxies for `function`, and note the user's line."""
    noting = interpreter.interpreter_needs_wrap(jit_ext.record_source_loc_in_symbol_header(replacement))
    jit_ext.get_jit_ctx()._executor_lookasides[function] = jit_ext.ensure_recursive_proxies(noting)


def _traces() -> list[TraceCtx]:
    return compile_data._compile_data.get()[1].last_traces


def pending_backward() -> TraceCtx | None:
    """Return the backward that a transform gets next, if it now has the executable trace of forward."""
    stats = compile_data._compile_data.get()[1]
    return stats.last_backward_traces[-1] if stats and stats.last_backward_traces else None


def has_aliased_inputs() -> bool:
    """Return whether Thunder found arguments that share memory. The answer is part of its cache's key."""
    return bool(thunder._get_cache_info().get("alias_tensor_indices"))


def before_alias_updates(trace: TraceCtx) -> TraceCtx:
    """Return `trace` as it was before Thunder's pass for in-place operators, if that was the last to change it."""
    is_fresh = "Update aliases" in str(trace.get_provenance()) and trace is _traces()[-1]
    return _traces()[-2] if is_fresh else trace


def calls_under_no_grad(trace: TraceCtx) -> list[BoundSymbol]:
    """Return the operators with no output that run with gradients off. Thunder marks only outputs.

    Its first trace still has the calls that switch the mode, and these operators in the same order.
    """

    def is_silent(bsym: BoundSymbol) -> bool:
        return bsym.sym.executor is not None and not bsym.flat_proxy_outs

    enabled, modes = thunder._get_cache_info()["is_grad_enabled"], []
    for bsym in calls_as_written():
        if bsym.sym == ltorch._set_grad_enabled_with_warning:
            enabled = bsym.args[0]
        elif is_silent(bsym):
            modes.append(enabled)
    calls = list(filter(is_silent, trace.bound_symbols))
    if len(modes) != len(calls):
        return []
    return [bsym for bsym, enabled in zip(calls, modes) if not enabled]


def calls_as_written() -> Iterator[BoundSymbol]:
    """Yield the calls of the first trace, which still has those that switch a mode."""
    yield from _as_written(_traces()[0].bound_symbols)


def _as_written(bsyms: Sequence[BoundSymbol]) -> Iterator[BoundSymbol]:
    for bsym in bsyms:
        yield from _as_written(bsym.subsymbols) if bsym.sym == ltorch.checkpoint else (bsym,)


def has_switched_gradients_off() -> bool:
    """Return whether the function being traced was called with gradients on, and has them off by now."""
    return thunder._get_cache_info()["is_grad_enabled"] and not compile_data.get_compile_data().is_grad_enabled


def inputs_with_grad(trace: TraceCtx) -> list[Proxy]:
    """Return the inputs for which the current compilation makes a backward pass."""
    data = compile_data.get_compile_data()
    if data is None or data.disable_torch_autograd_support:
        return []
    return [arg for arg in trace.args if isinstance(arg, TensorProxy) and arg.requires_grad]


def gets_a_backward(bsym: BoundSymbol) -> bool:
    return differentiates() and not is_constant(bsym)


def differentiates() -> bool:
    """Return whether the current compilation makes a backward pass."""
    return bool(inputs_with_grad(_traces()[0]))


def extended(trace: TraceCtx, bsyms: Sequence[BoundSymbol], more_args: Sequence[Proxy] = ()) -> TraceCtx:
    """Return a prologue or an epilogue with `bsyms` before its return, and more arguments after its last."""
    result = from_trace(trace)
    unpacking = [prims.unpack_trivial.bind(arg, name=arg.name, output=arg) for arg in more_args]
    result.bound_symbols = [*unpacking, *trace.bound_symbols[:-1], *bsyms, trace.bound_symbols[-1]]
    if more_args:
        result.args = (*trace.args, *more_args)
        result._siginfo = SigInfo.from_name_and_args(trace.siginfo().name, result.args)
    return result


def also_giving_the_epilogue(prologue: TraceCtx, positions: Sequence[int]) -> TraceCtx:
    """Return a prologue that first hands the epilogue the computation's inputs at these positions."""
    *body, ending = prologue.bound_symbols
    inputs, others = ending.args[0]
    result = from_trace(prologue)
    result.bound_symbols = [*body, ending.from_bsym(args=((inputs, (*(inputs[at] for at in positions), *others)),))]
    return result


def starting_with(epilogue: TraceCtx, bsym: BoundSymbol, first_args: Sequence[Proxy]) -> TraceCtx:
    """Return an epilogue with `bsym` before its other bound symbols, and more arguments before its first."""
    result = from_trace(epilogue)
    result.bound_symbols, result.args = [bsym, *epilogue.bound_symbols], (*first_args, *epilogue.args)
    result._siginfo = SigInfo.from_name_and_args(epilogue.siginfo().name, result.args)
    return result


def snapshots_of(model: thunder.ThunderModule) -> Iterator[tuple[dict[str, Any], str, dict[str, Any], str]]:
    """For each parameter and buffer, yield Thunder's table and its key there, then its module's table and key."""
    for table, own in ((model._overrides_parameters, "_parameters"), (model._overrides_buffers, "_buffers")):
        for name in table:
            owner, _, key = name.rpartition(".")
            yield table, name, getattr(model.get_submodule(owner), own), key


def latest_traces(compiled: Any) -> list[TraceCtx]:
    """Return the forward and backward traces behind the latest call of a function from `thunder.jit`.

    After a cache hit, `thunder.last_backward_traces` may belong to another entry of the cache.
    """
    stats = thunder.compile_stats(compiled)
    forward = stats.last_traces or []
    entries = (entry for entry in stats.interpreter_cache if entry.computation_traces is forward)
    return [*forward, *next((entry.backward_traces for entry in entries), stats.last_backward_traces or [])]


def all_traces(compiled: Any) -> list[list[TraceCtx]]:
    """Return the traces of each compilation of a function from `thunder.jit`, forward's and then backward's."""
    entries = thunder.compile_stats(compiled).interpreter_cache
    return [[*entry.computation_traces, *entry.backward_traces] for entry in entries] or [latest_traces(compiled)]
