"""What Dynamo calls in place of one graph. It traces and compiles that at the first call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import thunder
import torch
from thunder.core.proxies import Proxy, ProxyTag, TensorProxy
from thunder.core.trace import TraceCtx, tracectx
from torch import fx

from thunder_contracts._compat import entries as _entries
from thunder_contracts._compat import fakes as _fakes
from thunder_contracts._compat import torch as _torch
from thunder_contracts._compat.compilation import FROM_BACKEND
from thunder_contracts.errors import ContractError
from thunder_contracts.fixups.prologue import check_frozen
from thunder_contracts.frontend import settings
from thunder_contracts.frontend.higher_order import RULES
from thunder_contracts.frontend.inductor import compile_whole
from thunder_contracts.frontend.tracer import Tracer
from thunder_contracts.frontend.values import UntraceableError, leaves_of
from thunder_contracts.ir.fx import example, held_tensors, inputs_of
from thunder_contracts.ir.symbols import bind
from thunder_contracts.report.outside import left_to_inductor
from thunder_contracts.semantics.for_each_layout import described


class _Traced(NamedTuple):
    """A graph's prologue, computation and epilogue, before any transform."""

    traces: tuple[TraceCtx, TraceCtx, TraceCtx]
    differentiable: list[bool]
    """Which results of the computation have a history in eager."""
    tensors: list[int]
    """The positions of the graph's inputs that are tensors of the computation."""
    writes_inputs: bool
    left: settings.Settings
    """The settings that the graph changes for good, as a `no_grad` that a graph break interrupts does."""


class CompiledGraph:
    """Runs one of Dynamo's graphs. Of a call's arguments, it checks only what Dynamo's guards leave open.

    Args:
        module: The graph.
        options: The keywords for `thunder.jit`.
        info: What the backend knows of the graph, for the report.
        is_inner: Whether it is a branch of another graph, and so has no guards.
    """

    def __init__(self, module: fx.GraphModule, options: dict[str, Any], info: Any, is_inner: bool = False) -> None:
        self._module, self._options, self._info = module, options, info
        self._jitted = thunder.jit(module, **{**options, "transforms": list(options["transforms"]), FROM_BACKEND: True})
        self._cache = thunder.compile_data(self._jitted).cache_option
        info.thunder_compiled_fns.append(self._jitted)
        self._placeholders = inputs_of(module)
        self._held = tuple(held_tensors(module).values())
        examples = list(map(example, self._placeholders))
        self._varying = [at for at, each in enumerate(examples) if is_inner or _fakes.is_symbolic(each)]
        self._watched: Callable[[Sequence[Any]], Sequence[torch.Tensor]] | None = None
        """Picks the tensors of a call that must share memory as they did, if the graph writes to an input."""
        self._entries: dict[object, list[tuple[Callable[..., Any], Callable[..., Any], settings.Settings]]] = {}
        self._for_any_size: _Traced | None = None
        self._lock = threading.RLock()

    def trace_for_any_size(self, inputs: Sequence[Any]) -> None:
        """With `cache="symbolic values"`, trace now, while Dynamo can still add guards on the sizes."""
        if self._varying and self._cache is thunder.CACHE_OPTIONS.SYMBOLIC_VALUES:
            examples = map(example, self._placeholders[: len(inputs)])
            with _entries.compiling(self._jitted, (), symbolic=True):
                self._for_any_size = self._trace([*examples, *self._held], [*inputs, *self._held])

    def __call__(self, *args: Any) -> Any:
        args += self._held
        sharing = self._watched and _torch.shared_memory(self._watched(args))
        sizes = self._varying and tuple([described(args[position]) for position in self._varying])
        for key in (sharing, (sharing, sizes)) if sizes else (sharing,):
            for prologue, entry, left in self._entries.get(key, ()):
                try:
                    checked = prologue(*args)
                except ContractError:
                    continue
                results = entry(*checked)
                if left:
                    settings.apply(left)
                return results
        return self._compile_and_run(args, sizes)

    def _compile_and_run(self, args: Sequence[Any], sizes: object) -> Any:
        with self._lock:
            traced, self._for_any_size = self._for_any_size, None
            is_symbolic = traced is not None
            try:
                with _entries.compiling(self._jitted, (), symbolic=False):
                    traced = traced or self._trace(args, args)
            except UntraceableError as reason:
                count = len(args) - len(self._held)
                whole = compile_whole(self._module, args[:count], left_to_inductor(self._info, str(reason), None))
                self._entries[(None, sizes) if sizes else None] = [(lambda *args: args[:count], whole, {})]
                return whole(*args[:count])
            if traced.writes_inputs and len(traced.tensors) > 1:
                self._watched = itemgetter(*traced.tensors)
            tensors = self._watched(args) if self._watched else ()
            with _entries.compiling(self._jitted, tensors, is_symbolic):
                entry = _entries.Entry(self._jitted, traced.traces, traced.differentiable)
            sharing = self._watched and _torch.shared_memory(tensors)
            key = (sharing, sizes) if sizes and not is_symbolic else sharing
            if self._cache is thunder.CACHE_OPTIONS.NO_CACHING:
                entry.forget()
            else:
                self._entries.setdefault(key, []).append((entry.prologue, entry, traced.left))
        results = entry(*entry.prologue(*args))
        settings.apply(traced.left)
        return results

    def _trace(self, examples: Sequence[Any], args: Sequence[Any]) -> _Traced:
        """Trace the graph for inputs that lie as `examples` do, and need gradients as `args` do."""
        computation, at_start = TraceCtx(), settings.current()
        tracer = Tracer(computation, RULES, lambda inner: CompiledGraph(inner, self._options, self._info, True))
        with _fakes.faking(examples), tracectx(computation), settings.applied(at_start):
            fakes = [
                _fakes.new_input(like, arg.requires_grad) if isinstance(like, torch.Tensor) else like
                for like, arg in zip(examples, args)
            ]
            inputs: dict[int, Proxy] = {}
            for position in sorted(range(len(args)), key=lambda at: not isinstance(fakes[at], torch.Tensor)):
                node = self._placeholders[position]
                is_used = node.users or _fakes.is_symbolic(fakes[position])
                if is_used and (proxy := tracer.values.new_input(node.name, fakes[position])) is not None:
                    inputs[position] = proxy
            results = tracer.run(self._module, fakes)
            left = settings.changed_since(at_start)
            returned = tracer.values.proxies(results)
            has_history = {
                proxy.name: bool(getattr(value, "requires_grad", False))
                for value, proxy in zip(leaves_of(results), leaves_of(returned))
                if isinstance(proxy, Proxy)
            }
            outputs = {proxy.name: proxy for proxy in leaves_of((returned, tracer.effects)) if isinstance(proxy, Proxy)}
            parameters = [inputs[at] if at in inputs else Proxy(f"unused{at}") for at in range(len(args))]
        trains = any(has_history.values()) or tracer.gives_inputs_a_history
        tensors = [position for position, proxy in inputs.items() if isinstance(proxy, TensorProxy)]
        for position in tensors:
            if trains and args[position].requires_grad:
                _entries.require_grad(inputs[position])
            if isinstance(args[position], torch.nn.Parameter):
                inputs[position].tags.add(ProxyTag.STATIC_MEMORY_LOCATION)
        prologue, epilogue = TraceCtx(), TraceCtx()
        prologue.names, epilogue.names = set(computation.names), set(computation.names)
        traces = (
            _entries.as_function(prologue, "prologue", parameters, (tuple(inputs.values()), ())),
            _entries.as_function(computation, "computation", list(inputs.values()), tuple(outputs.values())),
            _entries.as_function(epilogue, "epilogue", list(outputs.values()), returned),
        )
        frozen = [
            inputs[at] for at in tensors if isinstance(args[at], torch.nn.Parameter) and not args[at].requires_grad
        ]
        if frozen and (torch.is_grad_enabled() or trains):  # Dynamo does not guard this for a module's parameters.
            check = bind("frozen", 0, check_frozen, frozen, None, "As it was traced", prologue.bound_symbols[-1])
            prologue.bound_symbols.insert(-1, check)
        differentiable = [has_history.get(name, False) for name in outputs]
        return _Traced(traces, differentiable, tensors, tracer.writes_inputs, left)
