"""What Dynamo calls in place of one graph. It compiles that at the first call, or at once if its sizes vary."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import thunder
import torch
from thunder.core.proxies import Proxy, ProxyTag, TensorProxy
from thunder.core.trace import TraceCtx, tracectx
from torch import fx

from thunder_contracts._compat import entries as _entries
from thunder_contracts._compat import fakes as _fakes
from thunder_contracts._compat import shapes as _shapes
from thunder_contracts._compat import torch as _torch
from thunder_contracts._compat.compilation import FROM_BACKEND
from thunder_contracts.errors import ContractError, not_compiled
from thunder_contracts.fixups.prologue import check_frozen
from thunder_contracts.frontend import settings
from thunder_contracts.frontend.higher_order import RULES
from thunder_contracts.frontend.inductor import compile_whole
from thunder_contracts.frontend.tracer import Tracer
from thunder_contracts.frontend.values import UntraceableError, leaves_of
from thunder_contracts.ir.fx import example, held_tensors, inputs_of
from thunder_contracts.ir.sizes import Symbols, UndecidedError
from thunder_contracts.ir.symbols import bind
from thunder_contracts.progress import Stage
from thunder_contracts.report.outside import left_to_inductor
from thunder_contracts.semantics.for_each_layout import described

logger = logging.getLogger("thunder_contracts")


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


class _Compiled(NamedTuple):
    prologue: Callable[..., Any]
    """Raises `ContractError` for arguments that `entry` does not serve."""
    entry: Callable[..., Any]
    left: settings.Settings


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
        self._varying = [at for at, each in enumerate(examples) if is_inner or _shapes.is_symbolic(each)]
        self._unguarded = [at for at, each in enumerate(examples) if is_inner and isinstance(each, torch.Tensor)]
        """The tensors of which no guard says whether they need a gradient."""
        self._env = _shapes.env_of(examples) if any(map(_shapes.is_symbolic, examples)) else None
        """Has Dynamo's guards on the sizes, for as long as one trace may serve them all."""
        self._watched: Callable[[Sequence[Any]], Sequence[torch.Tensor]] | None = None
        """Picks the tensors of a call that must share memory as they did, if the graph writes to an input."""
        self._entries: dict[object, list[_Compiled]] = {}
        self._lock = threading.RLock()

    def compile_for_any_size(self, inputs: Sequence[Any]) -> None:
        """If Dynamo has made a size or an integer symbolic, compile now, while Dynamo still takes guards.

        If no trace can serve them all, the guards fix them. So it is still Dynamo that compiles again.
        """
        if self._env and not self._compile_symbolic((*inputs, *self._held), may_guard=True):
            for number in leaves_of([getattr(each, "shape", each) for each in map(example, self._placeholders)]):
                if isinstance(number, torch.SymInt):
                    int(number)

    def __call__(self, *args: Any) -> Any:
        args += self._held
        for key in self._keys(args):
            for prologue, entry, left in self._entries.get(key, ()):
                try:
                    checked = prologue(*args)
                except ContractError:
                    continue
                results = entry(*checked)
                if left:
                    settings.apply(left)
                return results
        with self._lock:
            prologue, entry, left = (self._env and self._compile_symbolic(args, False)) or self._compile_fixed(args)
        results = entry(*prologue(*args))
        settings.apply(left)
        return results

    def _keys(self, args: Sequence[Any]) -> Iterator[object]:
        """Yield the key of the entries that serve every size, and then that of those for the sizes of `args`."""
        key: object = self._watched and _torch.shared_memory(self._watched(args))
        if self._unguarded:
            key = key, *(args[position].requires_grad for position in self._unguarded)
        yield key
        if self._varying:
            yield key, tuple(described(args[position]) for position in self._varying)

    def _compile_symbolic(self, args: Sequence[Any], may_guard: bool) -> _Compiled | None:
        """Return an entry for every size that Dynamo's guards let through, or None if there can be none."""
        assert self._env is not None
        examples = [*map(example, self._placeholders[: len(args) - len(self._held)]), *self._held]
        try:
            with nullcontext() if may_guard else _shapes.raising_for_a_guard(self._env, UndecidedError):
                return self._kept(self._compile(examples, args, Symbols(self._env)), next(self._keys(args)))
        except Exception as error:  # An error that is the user's to see comes again for fixed sizes.
            if may_guard and isinstance(error, UntraceableError):
                raise
            logger.info("This is why a graph is compiled for each size.", exc_info=True)
            if not isinstance(error, (ContractError, UntraceableError)):
                warnings.warn(
                    f"A graph is compiled for each size, because for any size {not_compiled(error)}.", stacklevel=1
                )
            self._env = None
            return None

    def _compile_fixed(self, args: Sequence[Any]) -> _Compiled:
        try:
            compiled = self._compile(args, args, Symbols(None))
        except UntraceableError as reason:
            count = len(args) - len(self._held)
            record = left_to_inductor(self._info, str(reason), None)
            whole = compile_whole(self._module, args[:count], self._options, record)
            compiled = _Compiled(lambda *args: args[:count], whole, {})
        *_, key = self._keys(args)
        return self._kept(compiled, key)

    def _kept(self, compiled: _Compiled, key: object) -> _Compiled:
        if self._cache is thunder.CACHE_OPTIONS.NO_CACHING and isinstance(compiled.entry, _entries.Entry):
            compiled.entry.forget()
        else:
            self._entries.setdefault(key, []).append(compiled)
        return compiled

    def _compile(self, examples: Sequence[Any], args: Sequence[Any], symbols: Symbols) -> _Compiled:
        with Stage("tracing"), _entries.compiling(self._jitted, ()):
            traced = self._trace(examples, args, symbols)
        if traced.writes_inputs and len(traced.tensors) > 1:
            self._watched = itemgetter(*traced.tensors)
        with _entries.compiling(self._jitted, self._watched(args) if self._watched else ()):
            entry = _entries.Entry(self._jitted, traced.traces, traced.differentiable)
        return _Compiled(entry.prologue, entry, traced.left)

    def _trace(self, examples: Sequence[Any], args: Sequence[Any], symbols: Symbols) -> _Traced:
        """Trace the graph for inputs that lie as `examples` do, and need gradients as `args` do."""
        computation, at_start = TraceCtx(), settings.current()
        tracer = Tracer(
            computation, symbols, RULES, partial(CompiledGraph, options=self._options, info=self._info, is_inner=True)
        )
        with _fakes.faking(examples), tracectx(computation), settings.applied(at_start):
            fakes = [
                _fakes.new_input(like, arg.requires_grad) if isinstance(like, torch.Tensor) else like
                for like, arg in zip(examples, args)
            ]
            inputs: dict[int, Proxy] = {}
            for position in sorted(range(len(args)), key=lambda at: isinstance(fakes[at], torch.Tensor)):
                node = self._placeholders[position]
                is_used = node.users or isinstance(fakes[position], _shapes.SYMBOLIC)
                if is_used and (proxy := tracer.values.new_input(node.name, fakes[position])) is not None:
                    inputs[position] = proxy
            results = tracer.run(self._module, fakes)
            left = settings.changed_since(at_start)
            returned = tracer.values.results(results)
            has_history = {
                proxy.name: bool(getattr(value, "requires_grad", False))
                for value, proxy in zip(leaves_of(results), leaves_of(returned))
                if isinstance(proxy, Proxy)
            }
            outputs = {proxy.name: proxy for proxy in leaves_of((returned, tracer.effects)) if isinstance(proxy, Proxy)}
            parameters = [inputs[at] if at in inputs else Proxy(f"unused{at}") for at in range(len(args))]
        computation.tags.update([symbols] if symbols.inputs else [])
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
