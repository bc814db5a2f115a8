"""The private parts of `thunder.jit` by which a trace that was made elsewhere becomes an entry of its cache."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

import thunder
import thunder.torch as ltorch
import torch
from thunder.core import compile_data, langctxs, prims
from thunder.core.codeutils import SigInfo
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.pytree import tree_iter
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, tracectx
from thunder.executors.torch_autograd import ThunderFunction
from thunder.extend import get_always_executors
from thunder.transforms.autodiff import grad_transform_on_trace

from thunder_contracts._compat import claiming as _claiming
from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts._compat import torch as _torch
from thunder_contracts._compat.compilation import DIFFERENTIABLE
from thunder_contracts._compat.thunder import scratch_trace


@contextmanager
def compiling(jitted: Any, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Enter a compilation of a result of `thunder.jit`. It looks for shared memory among `tensors`."""
    data, stats = thunder.compile_data(jitted), thunder.compile_stats(jitted)
    data.cache_option = thunder.CACHE_OPTIONS.CONSTANT_VALUES
    token = thunder._cache_info_ctx.set({})
    language = langctxs.set_langctx(langctxs.resolve_language(langctxs.Languages.TORCH))
    try:
        with _dynamo.compiling(), compile_data.compile_data_and_stats(data, stats):
            with _torch.autocast({}):
                data.populate_cache_info(thunder._get_cache_info(), *tensors)
            _claiming.restore_executors()  # The last compilation may have raised before it could.
            yield
    finally:
        langctxs.reset_langctx(language)
        thunder._cache_info_ctx.reset(token)


def follow_grad_mode() -> None:
    """Have Thunder trace the next symbols as torch's gradient mode now stands."""
    if compile_data.get_compile_data().is_grad_enabled != torch.is_grad_enabled():
        ltorch._set_grad_enabled_with_warning(torch.is_grad_enabled())


def as_function(trace: TraceCtx, name: str, args: Sequence[Proxy], result: Any) -> TraceCtx:
    """Give `trace` its arguments and its result."""
    trace.names.update(arg.name for arg in args)
    trace.args, trace._siginfo = tuple(args), SigInfo.from_name_and_args(name, args)
    with tracectx(trace):
        trace.set_current_source_location(None, None)
        trace.bound_symbols[:0] = [prims.unpack_trivial.bind(arg, name=arg.name, output=arg) for arg in args]
        trace.bound_symbols.append(prims.python_return.bind(result, output=None))
    return trace


def require_grad(proxy: TensorProxy) -> None:
    proxy._requires_grad = True


def differentiates(trace: TraceCtx, bsyms: Sequence[BoundSymbol], inputs: Sequence[TensorProxy]) -> bool:
    """Return whether Thunder's own rules, which may raise, take a gradient through `bsyms` to any of `inputs`."""
    trial = TraceCtx()
    trial.names, trial.name_ctr = set(trace.names), trace.name_ctr
    outputs = tuple(leaf for leaf in tree_iter(bsyms[-1].output) if isinstance(leaf, TensorProxy))
    args = list(map(copy, inputs))
    for arg in args:
        require_grad(arg)
    trial.bound_symbols = list(bsyms)
    as_function(trial, "trial", args, {"output": outputs, "flat_args": args})
    _claiming.use_executors(get_always_executors())
    try:
        return any(each is not None for each in grad_transform_on_trace(trial).bound_symbols[-1].args[0]["output"])
    finally:
        _claiming.restore_executors()


def is_implemented(bsym: BoundSymbol, with_gradient: bool) -> bool:
    """Return whether an executor that does not just call torch takes `bsym` by an implementation of its own."""
    executors = (each for each in compile_data.get_compile_data().executors_list if each not in get_always_executors())
    for executor in executors:
        if (found := executor.implmap.get(bsym.sym.id)) and (found.grad_transform or not with_gradient):
            with scratch_trace(bsym):  # A checker may call symbols.
                if executor.can_execute(bsym):
                    return True
    return False


def method_of(name: str) -> Callable[..., Any] | None:
    """Return what traces a method of tensors, if Thunder has it."""
    if hasattr(TensorProxy, name) or langctxs.get_langctx().has_method(name):
        return lambda tensor, *args, **kwargs: getattr(tensor, name)(*args, **kwargs)
    return None


class Entry:
    """Compiles three traces with the transforms and executors of `jitted`, and runs them with no further check.

    Make it while `compiling`. `thunder.last_traces` and `explain` then find it as if `jitted` had been called.
    """

    def __init__(self, jitted: Any, traces: Sequence[TraceCtx], differentiable: list[bool]) -> None:
        data, self._stats = thunder.compile_data(jitted), thunder.compile_stats(jitted)
        data.compile_options[DIFFERENTIABLE], data.is_grad_enabled = differentiable, True
        with _torch.autocast({}):
            entry = data.apply_transforms_and_build_cache_entry(data, self._stats, thunder._get_cache_info(), *traces)
        self._stats.cache_misses += 1
        self._stats.interpreter_cache.append(entry)
        self._entry = entry
        self.prologue = entry.prologue_fn
        self._computation, self._epilogue = inspect.unwrap(entry.computation_fn), inspect.unwrap(entry.epilogue_fn)
        self._backward = entry.backward_fn and partial(as_traced, inspect.unwrap(entry.backward_fn))

    def forget(self) -> None:
        self._stats.interpreter_cache[:] = [each for each in self._stats.interpreter_cache if each is not self._entry]

    def __call__(self, inputs: Sequence[Any], for_epilogue: Sequence[Any]) -> Any:
        """Run on what the prologue has returned."""
        stats, entry = self._stats, self._entry
        stats.calls += 1
        stats.last_trace_host_start, stats.last_traces = time.perf_counter_ns(), entry.computation_traces
        results = as_traced(self._computation, *inputs)
        if self._backward:
            data, (tensors, others) = results
            arguments = False, self._backward, None, tensors, others, None, data["flat_output"]
            with torch.enable_grad():
                _apply(*arguments, *data["flat_args"])
            results = data["output"]
        return self._epilogue(*for_epilogue, *results)


_apply = super(torch.autograd.Function, ThunderFunction).apply
"""Joins results to autograd. It skips the wrapper that looks at each argument for `torch.func`."""


def as_traced(function: Callable[..., Any], *args: Any) -> Any:
    """Run a trace without gradients or autocast. Thunder's decorators for that take several times as long."""
    was_enabled = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)
    try:
        with torch._C._DisableAutocast():
            return function(*args)
    finally:
        torch._C._set_grad_enabled(was_enabled)
