"""Trace a call with Thunder's own symbols, where they give what eager does and can be differentiated."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core.devices import to_device
from thunder.core.prims import OpTags
from thunder.core.proxies import NumberProxy, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import autocast as _autocast
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import entries as _entries
from thunder_contracts._compat import fakes as _fakes
from thunder_contracts._compat import shapes as _shapes
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.contracts.registry import library_operators
from thunder_contracts.frontend.rehearsal import Rehearsal
from thunder_contracts.frontend.values import Values, is_read_from_a_tensor, leaves_of, mapped, tensors_of
from thunder_contracts.ir import history, library
from thunder_contracts.ir.primitives import free_proxies
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.sizes import if_undecided
from thunder_contracts.semantics import trust
from thunder_contracts.semantics.aten import SPELLINGS
from thunder_contracts.semantics.traced_functions import REPLACEMENTS

logger = logging.getLogger("thunder_contracts")

_AUTOCAST = (torch.float16, torch.bfloat16, torch.float32)


def _addmm(bias: TensorProxy, first: TensorProxy, second: TensorProxy) -> TensorProxy:
    if bias.shape == second.shape[1:]:
        return ltorch.linear(first, second.t(), bias)
    return first @ second + bias


_OWN: dict[Any, Callable[..., Any]] = {**REPLACEMENTS, torch.addmm: _addmm}


class _UnlikeEagerError(Exception):
    """A result has another shape, dtype or device than eager's."""


class ByThunder:
    """Adds bound symbols to `trace`, and binds their results in `values`."""

    def __init__(self, trace: TraceCtx, values: Values) -> None:
        self._trace, self._values = trace, values
        self._differentiable: dict[str, bool] = {}
        """Whether Thunder passes a gradient through a call. Equal layers are tried once."""

    def by_executor(self, call: Rehearsal) -> bool:
        """Trace `call` if an executor `replaces` its function. That executor's errors are the user's to see."""
        if (replacement := _compilation.executor_lookasides().get(call.function)) is None:
            return False
        *others, last = _casts_to_try(call)
        for dtype in (*others, last):
            with suppress(_UnlikeEagerError), _thunder.tentatively(self._trace), if_undecided("guard"):
                result = self._called(replacement, call, dtype)
                if dtype is not last and self._differ(result, call.result):
                    raise _UnlikeEagerError
                self._bind(call.result, result)
                break
        return True

    def _called(self, symbol: Callable[..., Any], call: Rehearsal, dtype: torch.dtype | None) -> Any:
        args, kwargs = mapped(lambda leaf: _cast(leaf, dtype), self._values.proxies((call.args, call.kwargs)))
        return symbol(*args, **kwargs)

    def whole(self, call: Rehearsal) -> bool:
        """Trace `call` by Thunder's symbol for its function, if that fits."""
        if (symbol := _symbol_for(call.function)) is None:
            return False
        if any(map(_has_no_value, leaves_of((call.args, call.kwargs, call.made)))):
            return False
        if call.name == "wait_tensor" and not self._is_thunders_collective(call.args[0]):
            return False
        for dtype in _casts_to_try(call):
            with self._attempt(call) as bsyms:
                self._check(call, bsyms, call.result, result := self._called(symbol, call, dtype))
                self._bind(call.result, result)
                return True
        return False

    def _is_thunders_collective(self, tensor: torch.Tensor) -> bool:
        """Return whether Thunder's `all_reduce` made `tensor`. That blocks, so Thunder's `wait_tensor` does nothing."""
        name = self._values.proxies(tensor).name
        bsyms = (bsym for bsym in self._trace.peek_scope() if bsym.sym is ltorch.all_reduce)
        return any(bsym.output.name == name for bsym in bsyms)

    def decomposed(self, call: Rehearsal) -> bool:
        """Trace the operators that `call` dispatched, if they are all views, casts and products."""
        needed, ops = set(map(id, call.made)), list[_fakes.Dispatched]()
        for op in reversed(call.dispatched):
            if not needed.isdisjoint(map(id, op.outputs)):
                needed.update(map(id, op.inputs))
                ops.insert(0, op)
        made = {id(output) for op in ops for output in op.outputs}
        # Without autograd between them, the operators may belong to an `autograd.Function`.
        is_plain = _torch.is_torchs(call.function) and not call.written and made >= set(map(id, call.made))
        if not ops or not is_plain or not all(op.is_aten and op.name in SPELLINGS for op in ops):
            return False
        with self._attempt(call):
            for op in ops:
                function, args, kwargs = SPELLINGS[op.name](*op.args, **op.kwargs)  # type: ignore[misc]
                with _thunder.tentatively(self._trace) as bsyms:
                    args, kwargs = self._values.proxies((args, kwargs))
                    self._check(call, bsyms, op.result, result := _symbol_for(function)(*args, **kwargs))  # type: ignore[misc]
                    self._values.bind(op.result, result)
            return True
        return False

    @contextmanager
    def _attempt(self, call: Rehearsal) -> Iterator[list[BoundSymbol]]:
        """Trace tentatively, and undo that on any error. Thunder has no one kind for a call that it cannot take."""
        try:
            with _thunder.tentatively(self._trace) as bsyms:
                yield bsyms
        except Exception as error:
            logger.debug("Thunder does not take this call of %s: %r", call.name, error)

    def _bind(self, expected: Any, result: Any) -> None:
        """Bind each new tensor to its proxy. A returned argument keeps its name, as in Thunder's interpreter."""
        for value, proxy in zip(leaves_of(expected), leaves_of(result)):
            if isinstance(value, torch.Tensor) and not self._values.knows(value):
                self._values.bind(value, proxy)

    def _check(self, call: Rehearsal, bsyms: Sequence[BoundSymbol], expected: Any, result: Any) -> None:
        """Raise unless `bsyms` give tensors like eager's, and have the gradient that is wanted."""
        if expected is not None and self._differ(result, expected):
            raise _UnlikeEagerError
        if not all(trust.is_trusted(bsym, call.has_gradient) for bsym in bsyms):
            raise NotImplementedError("No test shows that Thunder's formula is right.")
        asked = [bsym for bsym in bsyms if bsym.sym is not ltorch.scaled_dot_product_attention]  # The passes decide.
        others = [bsym for bsym in asked if not trust.is_implemented(bsym, call.has_gradient)]
        # For these Thunder only calls torch, and runs forward again for a gradient. But it knows their views.
        if any(OpTags.AUTO_REGISTERED in (bsym.sym.tags or ()) for bsym in others) and not call.returns_views:
            raise NotImplementedError("Thunder has no rule of its own.")
        is_thunders = len(others) == len(bsyms) and all(bsym.sym.executor is not history.executor for bsym in bsyms)
        # Thunder applies its rules to every call that reads a float, whether a gradient reaches that or not.
        inputs = [arg for arg in tensors_in(free_proxies(bsyms)) if _thunder.is_inexact(arg)]
        if is_thunders and inputs and torch.is_grad_enabled():
            key = repr([(bsym.sym.id, mapped(self._described, (bsym.args, bsym.kwargs))) for bsym in bsyms])
            if key not in self._differentiable:
                self._differentiable[key] = _entries.differentiates(self._trace, bsyms, inputs)
            if call.has_gradient and not self._differentiable[key]:
                raise NotImplementedError("Thunder passes no gradient where eager does.")

    def _differ(self, found: Any, expected: Any) -> bool:
        return list(map(self._described, leaves_of(found))) != list(map(self._described, leaves_of(expected)))

    def _described(self, leaf: Any) -> Any:
        if isinstance(leaf, TensorProxy):
            return _thunder.shape_of(leaf), _thunder.to_torch(leaf.dtype), leaf.device
        if isinstance(leaf, torch.Tensor):
            return tuple(map(self._values.symbols.size, leaf.shape)), leaf.dtype, to_device(leaf.device)
        return leaf.value if isinstance(leaf, NumberProxy) else self._values.symbols.size(leaf)


def _has_no_value(leaf: Any) -> bool:
    """Return whether `leaf` is a number that varies, and that no `Size` can stand for."""
    return is_read_from_a_tensor(leaf) or (isinstance(leaf, torch.SymFloat) and _shapes.is_symbolic(leaf))


def _symbol_for(function: Callable[..., Any]) -> Callable[..., Any] | None:
    name = getattr(function, "__name__", "")
    if (overload := _torch.overload_of(function)) in library_operators():
        return library.symbol_of(overload)
    if getattr(function, "__module__", None) == "_operator":
        return function
    if function in _OWN:
        return _OWN[function]
    method = _entries.method_of(name) if getattr(torch.Tensor, name, None) is function else None
    return method or _thunder.symbol_for(function)


def _casts_to_try(call: Rehearsal) -> Iterator[torch.dtype | None]:
    """Yield None for the arguments as they are, and the result's dtype if autocast may have cast them to that."""
    result = next(iter(tensors_of(call.made)), None)
    if (
        result is None
        or call.written
        or result.device.type not in _autocast.callers_autocast()
        or result.dtype not in _AUTOCAST
        or all(t.dtype is result.dtype for t in call.tensors if t.dtype in _AUTOCAST)
    ):
        yield None
    elif _torch.has_autocast_kernel(call.name, result.device.type):
        yield result.dtype
    else:
        yield from (None, result.dtype)


def _cast(leaf: Any, dtype: torch.dtype | None) -> Any:
    is_eligible = dtype and isinstance(leaf, TensorProxy) and _thunder.to_torch(leaf.dtype) in set(_AUTOCAST) - {dtype}
    return ltorch.to(leaf, dtype) if is_eligible else leaf
