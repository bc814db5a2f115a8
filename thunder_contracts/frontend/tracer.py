"""Run Dynamo's graph on fake tensors, and trace each call on the proxies that stand for them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dis import Positions
from typing import Any

import torch
from thunder.core.proxies import TensorProxy
from thunder.core.trace import TraceCtx
from torch import fx
from torch.overrides import TorchFunctionMode

from thunder_contracts._compat import entries as _entries
from thunder_contracts._compat import fakes as _fakes
from thunder_contracts._compat import torch as _torch
from thunder_contracts.frontend import settings
from thunder_contracts.frontend.by_thunder import ByThunder
from thunder_contracts.frontend.by_torch import by_torch
from thunder_contracts.frontend.rehearsal import Rehearsal
from thunder_contracts.frontend.values import (
    UntraceableError,
    Values,
    is_read_from_a_tensor,
    leaves_of,
    memory_of,
    tensors_of,
)
from thunder_contracts.ir.dynamo import source_of_node
from thunder_contracts.ir.fx import inputs_of
from thunder_contracts.ir.sizes import Symbols

_RELAID = ("detach_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_")
"""These turn a tensor into a view of what it was."""
_CHECKS = ("_assert", "_check", "_log_api_usage_once", "sym_constrain_range")
"""What begins so has no effect at run time, unless it reads a tensor."""

Rule = Callable[["Tracer", fx.Node, Sequence[Any], dict[str, Any]], Any]


class OutOfOrderError(Exception):
    """A call in a gradient rule would write to shared memory, or have another effect, which nothing keeps in order."""


class Tracer:
    """Adds the bound symbols of a graph to `trace`.

    Args:
        trace: The current trace.
        symbols: The integers on which its sizes depend.
        rules: By name, what traces each higher-order operator that is not left to torch.
        compile_inner: Returns a function for a graph that gets a trace of its own.

    Attributes:
        values: The proxies so far.
        effects: Results that the trace must compute though nothing reads them.
        writes_inputs: Whether any call has changed an input.
        gives_inputs_a_history: Whether autograd would have recorded such a change.
        observers: Each is shown every call that has been traced.
        before_backward: While the backward of an `autograd.Function` is traced, the memory that it did not make.
        forwards_autocast: Meanwhile, the autocast that its forward had.
    """

    def __init__(
        self, trace: TraceCtx, symbols: Symbols, rules: dict[str, Rule], compile_inner: Callable[..., Any]
    ) -> None:
        self.trace, self.compile_inner = trace, compile_inner
        self.values = Values(symbols)
        self.effects: list[TensorProxy] = []
        self.writes_inputs = self.gives_inputs_a_history = False
        self.observers: list[Callable[[Rehearsal], None]] = []
        self.before_backward: set[torch.UntypedStorage] | None = None
        self.forwards_autocast: settings.Settings = {}
        self._rules, self._by_thunder = rules, ByThunder(trace, self.values)
        self._at_start = settings.current()

    def run(self, module: fx.GraphModule, args: Sequence[Any]) -> Any:
        """Trace `module` on fake `args`, and return its fake results."""
        results: dict[fx.Node, Any] = dict(zip(inputs_of(module), args))
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                results.setdefault(node, operator.attrgetter(node.target)(module))
            elif node.op != "placeholder":
                results[node] = self._run_node(node, args, kwargs)
        return None

    def _run_node(self, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        file, _, line = (source_of_node(node) or "").rpartition(":")
        self.trace.set_current_source_location(file or None, Positions(int(line)) if line else None)
        if node.op == "call_module":
            raise UntraceableError("Dynamo did not inline a module; leave `inline_inbuilt_nn_modules` on")
        if isinstance(node.target, str):
            owner = torch.Tensor if isinstance(args[0], torch.Tensor) else type(args[0])
            return self.call(getattr(owner, node.target), args, kwargs)
        if _fakes.is_higher_order(node.target) and node.target.__name__ in self._rules:
            return self._rules[node.target.__name__](self, node, args, kwargs)
        return self.call(node.target, args, kwargs)

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Trace one call, and return its fake result."""
        name = getattr(function, "__name__", "")
        if _torch.is_torchs(function) and name in settings.SETTERS:
            return function(*args, **kwargs)
        if inner := _torch.without_overrides(function):
            with _Entered(self):
                return inner(*args, **kwargs)
        if _torch.is_torchs(function) and name in _RELAID:
            view = self.call(getattr(torch.Tensor, name.removesuffix("_")), args, kwargs)
            self._refuse_for_input(args[0], name)
            self.values.bind(args[0], self.values.proxies(view))
            return function(*args, **kwargs)
        # Backward has autocast only if its caller does. A call on mixed dtypes counts on that.
        is_mixed = len({tensor.dtype for tensor in tensors_of((args, kwargs)) if tensor.is_floating_point()}) > 1
        with settings.applied(self.forwards_autocast) if self.forwards_autocast and is_mixed else nullcontext():
            return self._rehearse_and_add(function, args, kwargs)

    def _rehearse_and_add(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = Rehearsal(function, args, kwargs)
        if not call.made and not call.written and _asks_for_a_layout(call):
            # Eager's tensor has that layout, but the trace's may not.
            with torch.enable_grad():
                call.result = call.result.view(call.result.shape)
                call.made = [call.result]
                self.add(call)
        elif call.made or call.written or _has_effect(call):
            self.add(call)
        return call.result

    def add(self, call: Rehearsal, instead: Callable[..., Any] | None = None, is_whole: bool = False) -> None:
        """Add the bound symbols for a call that has been rehearsed.

        Args:
            call: Its rehearsal.
            instead: A function for torch to run in place of the rehearsed one.
            is_whole: Whether it is a whole backward, which may write as it likes.
        """
        for inner in call.dispatched:
            if "inplace_view" in inner.tags and any(inner.args[0] is tensor for tensor in call.tensors):
                raise UntraceableError(f"`{inner.name}` changes the size or memory of a tensor; make a new one")
        if any(memory_of(tensor) in self.values.inputs for tensor in call.written):
            self.writes_inputs = True
            self.gives_inputs_a_history |= bool(call.wanted)
        in_backward = self.before_backward is not None
        if in_backward and not is_whole:
            self._refuse_effects(call)
        state, thunder = settings.for_a_call(self._at_start), self._by_thunder
        is_for_torch = instead or "deterministic" in state or (in_backward and call.written) or call.is_guessed
        with _fakes.not_faking():
            if not in_backward:
                _entries.follow_grad_mode()
            if is_for_torch or not (thunder.by_executor(call) or thunder.whole(call) or thunder.decomposed(call)):
                self.effects += by_torch(call, self.values, state, self.before_backward, instead)
        for observe in self.observers:
            observe(call)

    def _refuse_for_input(self, tensor: torch.Tensor, name: str) -> None:
        if memory_of(tensor) in self.values.inputs and self.values.sharing(tensor)[0] is tensor:
            raise UntraceableError(f"`{name}` changes an input in place; call `{name.removesuffix('_')}`")

    def _refuse_effects(self, call: Rehearsal) -> None:
        assert self.before_backward is not None
        if not call.made and not call.written:
            raise OutOfOrderError
        launches = any(inner.op is _fakes.TRITON_LAUNCH for inner in call.dispatched)
        for tensor in call.written:
            if launches or memory_of(tensor) in self.before_backward or len(self.values.sharing(tensor)) > 1:
                raise OutOfOrderError


def _asks_for_a_layout(call: Rehearsal) -> bool:
    has_format = any(isinstance(leaf, torch.memory_format) for leaf in leaves_of((call.args, call.kwargs)))
    return isinstance(call.result, torch.Tensor) and (call.name == "contiguous" or has_format)


def _has_effect(call: Rehearsal) -> bool:
    """Return whether a call that makes and changes no tensor must run each time, as an assertion on a tensor must."""
    if call.result is not None or call.function in (operator.getitem, getattr):
        return False
    reads = call.tensors or any(map(is_read_from_a_tensor, leaves_of((call.args, call.kwargs))))
    return bool(reads) or not call.name.startswith(_CHECKS)


class _Entered(TorchFunctionMode):
    """Traces each of torch's functions that a Python function calls."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._tracer.call(function, args, kwargs or {})
