"""Every use of a private part of Thunder, torch or Triton. An upgrade of one should break this module alone."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial, reduce
from itertools import compress, islice
from typing import Any

import thunder
import thunder.torch as ltorch
import torch
from thunder.core import compile_data, dtypes, prims, update_aliases
from thunder.core.codeutils import SigInfo
from thunder.core.jit_ext import record_source_loc_in_symbol_header
from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx, detached_trace, from_trace, tracectx
from thunder.core.transforms import _get_gradfn_and_executor, augmented_forward_impls
from thunder.dynamo.compiler import ThunderCompiler, ThunderFXCompiledObject
from thunder.executors import pythonex, torchex
from thunder.executors.passes import _transform_for_operator_executor_execution, _update_fusion_call_ctx, del_last_used
from thunder.extend import Executor, FusionExecutor
from thunder.torch.experimental.dtensor_proxy import DTensorProxy
from torch._C._dynamo.guards import TensorGuards
from torch._dynamo import OptimizedModule
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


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


def fake_tensors() -> AbstractContextManager[Any]:
    mode = FakeTensorMode()
    mode.cache_enabled = False  # Its cache is global, and keeps an entry for every layout.
    return mode


def real_tensors() -> AbstractContextManager[Any]:
    return unset_fake_temporarily()


def may_alias(op: torch._ops.OpOverload) -> bool:
    """Return whether an ATen operator writes to an argument, or returns a view of one."""
    return op.__name__.startswith("_unsafe_view") or any(argument.alias_info for argument in op._schema.arguments)


def is_torch_operator(function: object) -> bool:
    return isinstance(function, torch._ops.OpOverload)


def definition_of(value: object) -> tuple[str, Callable[..., Any]] | None:
    """Return the name and the Python function of a `torch.library.custom_op`, or None for any other value."""
    value = value.overloadpacket if isinstance(value, torch._ops.OpOverload) else value
    if isinstance(value, torch._ops.OpOverloadPacket):
        value = OPDEFS.get(value._qualified_op_name)
    return (value._qualname, value._init_fn) if isinstance(value, CustomOpDef) else None


def swapped(bsym: BoundSymbol, swaps: dict[Any, Proxy]) -> BoundSymbol:
    """Return `bsym` with other proxies, and with the state that it had."""
    return rebound(bsym.from_bsym_swap_proxies(swaps), _call_ctx=bsym._call_ctx)


def kept_out_of_thunders_graphs(bsym: BoundSymbol) -> BoundSymbol:
    """Return `bsym` with the one id for which `CUDAGraphTransform` leaves an operation on the host."""
    return rebound(bsym, sym=dataclasses.replace(bsym.sym, id=PrimIDs.ITEM, _hash=None))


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


def keep_random_numbers_on_the_device() -> None:
    """Have nvFuser draw from torch's generator in its kernels. By default Thunder reads the generator on the host."""
    compile_data.get_compile_data().compile_options["disable_replace_uniform"] = True


def current_stream(device: int) -> int:
    """Return the handle of a device's current stream, without the cost of making a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device)


device_guard = torch.cuda._DeviceGuard
"""`torch.cuda.device`, for an index alone."""

empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
"""Inductor's allocation, which skips the dispatcher. It takes a shape and strides, as plain tuples, and a dtype."""


def run_cudnn_graph(graph: Any, pointers: Mapping[int, int], workspace: int, handle: int) -> None:
    """Do what `execute` does, but for its conversion of each argument to a pointer in Python."""
    graph._execute(pointers, workspace, handle)


def triton_launcher(kernel: Any, programs: int, numbers: Sequence[Any]) -> Callable[..., None]:
    """Load a compiled kernel on the current device. Return a function of a stream and the addresses before `numbers`.

    Like Inductor's launchers, it skips Triton's dispatch and hooks, which take longer than the launch.
    """
    kernel._init_handles()
    run, handles = partial(kernel.run, programs, 1, 1), (kernel.function, kernel.packed_metadata, None, None, None)
    return lambda stream, *addresses: run(stream, *handles, *addresses, *numbers)


def users_of(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def layout_checker(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a fast test that tensors have these types, sizes, strides and flags, under the same inference mode."""
    # TensorGuards fails any call that holds one tensor twice, so repeats go to a checker of their own.
    firsts = {id(tensor): position for position, tensor in reversed(list(enumerate(tensors)))}
    is_first = [firsts[id(tensor)] == position for position, tensor in enumerate(tensors)]
    if not all(is_first):
        is_repeat = [not first for first in is_first]
        one, other = (layout_checker(list(compress(tensors, mask))) for mask in (is_first, is_repeat))
        return lambda *given: one(*compress(given, is_first)) and other(*compress(given, is_repeat))
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[arg-type]


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def with_lazy_bits(tensor: torch.Tensor, *, conj: bool, neg: bool) -> torch.Tensor:
    tensor = tensor.conj() if conj else tensor
    return torch._neg_view(tensor) if neg else tensor


def abandon_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """Tell the allocator that a capture into `pool` is over, which torch omits if CUDA rejects the capture."""
    torch._C._cuda_endAllocateToPool(device.index, pool)
    torch._C._cuda_releasePool(device.index, pool)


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


def record_lines_of_replacements(executor: Executor) -> None:
    """Have Thunder note the user's line where an operator `replaces` a function. Left alone, it reuses the last one."""
    for function, symbol in list(executor._lookasides.items()):
        if isinstance(symbol, Symbol):
            executor._lookasides[function] = record_source_loc_in_symbol_header(symbol)


def is_composite(bsym: BoundSymbol) -> bool:
    """Return whether `bsym` has no kernel of its own executor, so that its subsymbols may run in its place."""
    return bool(bsym.subsymbols) and bsym.sym.executor is None


def is_differentiated_whole(bsym: BoundSymbol) -> bool:
    """Return whether autodiff does more with `bsym` than differentiate its subsymbols in turn."""
    return bsym.sym == ltorch.checkpoint or has_grad_rule(bsym) or bsym.sym.id in augmented_forward_impls


UNDER_NO_GRAD = "under no_grad"


def tag_calls_under_no_grad(trace: TraceCtx) -> None:
    """Tag the operators with no output that run with gradients off. Thunder marks only outputs.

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
    for bsym, enabled in zip(calls, modes if len(modes) == len(calls) else ()):
        if not enabled:
            bsym.tags.add(UNDER_NO_GRAD)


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


def backend_of(compiled: Any) -> ThunderCompiler | None:
    """Return Thunder's backend, given itself or a result of `thunderfx` or `torch.compile`."""
    if isinstance(compiled, ThunderFXCompiledObject):
        return compiled._backend
    found = getattr(compiled, "_compiled_call_impl", None) or compiled
    if isinstance(found, OptimizedModule):
        found = found.dynamo_ctx.callback
    elif inspect.isfunction(found := getattr(found, "__func__", found)) and hasattr(found, "get_compiler_config"):
        found = inspect.getclosurevars(found).nonlocals.get("callback")
    links = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable", "compiler_fn")
    while found is not None and not isinstance(found, ThunderCompiler):
        found = next((getattr(found, link) for link in links if hasattr(found, link)), None)
    return found


def function_behind(compiled: Any) -> Any:
    """Return what `compiled` wraps; for a module, its `forward`."""
    compiled = compiled._func if isinstance(compiled, ThunderFXCompiledObject) else compiled
    compiled = compiled._orig_mod if isinstance(compiled, OptimizedModule) else compiled
    return compiled.forward if isinstance(compiled, torch.nn.Module) else compiled


def frame_of(module: torch.fx.GraphModule) -> int:
    """Return the number of the Python frame that Dynamo traced into `module`. Its recompilations share it."""
    return module.meta["dynamo_compile_id"].frame_id


def generate_lazy_code(model: thunder.ThunderModule) -> None:
    """Have FX write each module's code now. From torch 2.12 it waits for the first call, which Thunder cannot trace."""
    for module in model._model.modules():
        _LazyGraphModule.force_recompile(module)


def node_at(file: str, line: int) -> torch.fx.Node | None:
    """Return the node behind a line of generated code, if the function being compiled is a module from FX."""
    root = getattr(compile_data.get_compile_data(), "fn", None)
    for module in root.modules() if isinstance(root, torch.fx.GraphModule) else ():
        if isinstance(module, torch.fx.GraphModule) and (code := module.forward.__code__).co_filename == file:
            index = (module._lineno_map or {}).get(line - code.co_firstlineno)
            return None if index is None else next(islice(module.graph.nodes, index, None))
    return None
