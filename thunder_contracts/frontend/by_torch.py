"""Trace a call as one bound symbol that torch runs. Its rehearsal says what it writes, views and needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from thunder.core import prims
from thunder.core.proxies import ProxyTag, TensorProxy

from thunder_contracts._compat import fakes as _fakes
from thunder_contracts._compat import shapes as _shapes
from thunder_contracts._compat import torch as _torch
from thunder_contracts.contracts.registry import library_operators
from thunder_contracts.contracts.schemas import needs_by_tags
from thunder_contracts.frontend import settings
from thunder_contracts.frontend.rehearsal import Rehearsal
from thunder_contracts.frontend.values import Values, leaves_of, mapped, memory_of
from thunder_contracts.ir import in_torch, library
from thunder_contracts.ir.in_torch import Kind, Output, Shapes, TorchCall
from thunder_contracts.ir.sizes import NUMBER_TYPES
from thunder_contracts.ir.strides import Layout
from thunder_contracts.semantics import aten


class _Function:
    """The call as a function of the bound symbol's arguments.

    Args:
        function: What the program called.
        template: Its arguments, with a `_Reference` for each that the bound symbol supplies.
        state: The settings that it must run under.
        copied: The positions of arguments of which it gets a copy to write to. The copies are returned last.
        picked: The positions of the bound symbol's results among the leaves of the call's.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        template: Any,
        state: settings.Settings,
        copied: list[int],
        picked: list[int],
    ) -> None:
        self._function, self._template, self._state = function, template, state
        self._copied, self._picked = copied, picked

    def __call__(self, *given: Any) -> Any:
        values = [value.clone() if position in self._copied else value for position, value in enumerate(given)]

        def filled(leaf: Any) -> Any:
            if not isinstance(leaf, _Reference):
                return leaf
            if leaf.geometry is None:
                return values[leaf.position]
            base, (shape, strides, offset) = values[leaf.position], mapped(filled, leaf.geometry)
            return base.as_strided(shape, strides, base.storage_offset() + offset)

        args, kwargs = mapped(filled, self._template)
        with settings.applied(self._state) if self._state else nullcontext():
            leaves = leaves_of(self._function(*args, **kwargs))
        results = [*(leaves[position] for position in self._picked), *(values[position] for position in self._copied)]
        return in_torch.packed(results or [torch.empty(0, dtype=torch.bool, device="cpu")])

    def __repr__(self) -> str:
        return repr((id(self._function), self._template, self._state, self._copied, self._picked))


class _Reference:
    """An argument of the bound symbol, or a view of it with the shape, strides and offset in `geometry`."""

    def __init__(self, position: int, geometry: Any = None) -> None:
        self.position, self.geometry = position, geometry

    def __repr__(self) -> str:
        return f"<{self.position} {self.geometry}>"


class _Arguments:
    """Collects the tensors and symbolic numbers of a call.

    Attributes:
        values: The bound symbol's arguments.
        wanted: The positions of those that need a gradient.
        positions: By its id, the position of each of the call's tensors, or of its base.
    """

    def __init__(self, call: Rehearsal, known: Values, exact: bool) -> None:
        self.values: list[Any] = []
        self.wanted: set[int] = set()
        self.positions: dict[int, int] = {}
        self._call, self._known, self._exact = call, known, exact
        self.template = mapped(self._reference, (call.args, call.kwargs))

    def _reference(self, leaf: Any) -> Any:
        if isinstance(leaf, _shapes.SYMBOLIC):
            return _Reference(self._position(leaf))
        if not isinstance(leaf, torch.Tensor):
            return leaf
        base = self._dense_base_of(leaf) if self._exact else leaf
        self.positions[id(leaf)] = position = self._position(base)
        if id(leaf) in self._call.wanted and not _is_only_a_pattern(leaf, self._call):
            self.wanted.add(position)
        geometry = tuple(leaf.shape), leaf.stride(), leaf.storage_offset() - base.storage_offset()
        return _Reference(position, None if base is leaf else mapped(self._reference, geometry))

    def _dense_base_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return `tensor` if it is dense, else a known dense base of it, if any.

        A view with gaps gets eager's strides by being taken again, once a contract has had its base laid out so.
        """
        bases = [_torch.base_of(tensor), *([] if tensor.requires_grad else self._known.sharing(tensor)[:1])]
        known = (base for base in bases if base is not None and self._known.knows(base) and base.dtype is tensor.dtype)
        return next((each for each in (tensor, *known) if _order_of(each) is not None), tensor)

    def _position(self, value: Any) -> int:
        if not any(value is other for other in self.values):
            self.values.append(value)
        return next(position for position, other in enumerate(self.values) if other is value)


def _is_only_a_pattern(tensor: torch.Tensor, call: Rehearsal) -> bool:
    """Return whether a torch function never reads `tensor`. A user's may give a gradient to an unread argument."""
    return _torch.is_torchs(call.function) and bool(call.dispatched) and not aten.is_read(tensor, call.dispatched)


def _order_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Return the order of the axes of a dense tensor."""
    shape, strides = mapped(_shapes.value_of, (tensor.shape, tensor.stride()))
    layout = Layout(shape, strides, tensor.itemsize)
    return layout.order if layout.is_dense_in(layout.order) else None


def by_torch(
    call: Rehearsal, values: Values, state: settings.Settings, before_backward: set[Any] | None, instead: Any
) -> list[TensorProxy]:
    """Add the bound symbols for `call`. Return what the trace must compute even if nothing reads it.

    Args:
        call: Its rehearsal.
        values: Where its arguments are looked up, and its results bound.
        state: The settings that it must run under.
        before_backward: If a gradient rule will make the call, the memory that backward did not make. There, no other
            call may write.
        instead: A function to run in place of the rehearsed one, of which nothing else is known.
    """
    in_backward = before_backward is not None
    kind = Kind.OPAQUE if instead else _kind_of(call)
    exact = bool(instead) or any(map(aten.reads_strides, call.dispatched))
    arguments = _Arguments(call, values, exact)
    written = list(dict.fromkeys(arguments.positions[id(tensor)] for tensor in call.written))
    is_in_place = bool(written) and _writes_in_place(call, values, kind, before_backward)
    copied = [] if is_in_place else written
    results = [*call.made, *(arguments.values[position] for position in copied)]
    places = {id(leaf): position for position, leaf in enumerate(leaves_of(call.result))}
    picked = [places[id(leaf)] for leaf in call.made]
    function = _Function(instead or call.function, arguments.template, state, copied, picked)

    custom = [inner.op for inner in call.dispatched if _torch.is_custom_operator(inner.op)]
    name = library.name_of(call.function) if _torch.is_custom_operator(call.function) else call.name.strip("_")
    torch_call = TorchCall(function, name, repr(function), kind)
    torch_call.outputs = [_output(call, arguments, result) for result in results] or [
        Output(torch.bool, torch.device("cpu"))
    ]
    torch_call.draws = any(aten.draws(inner) or not inner.is_aten for inner in call.dispatched)
    torch_call.wanted = [
        call.has_gradient and position in arguments.wanted for position in range(len(arguments.values))
    ]
    read = call.leading_to(call.saved)
    torch_call.unread = [p for p, v in enumerate(arguments.values) if _torch.is_inexact(v) and memory_of(v) not in read]
    torch_call.orders = _orders(arguments.values) if exact else {}
    torch_call.custom, torch_call.is_checked = (
        custom,
        all(op in library_operators() or needs_by_tags(op) for op in custom),
    )
    if is_in_place:
        is_kept = [not in_backward or memory_of(arguments.values[position]) in values.inputs for position in written]
        torch_call.writes = [position for position, kept in zip(written, is_kept) if kept]
        torch_call.destroys = [position for position, kept in zip(written, is_kept) if not kept]

    shapes = values.proxies([tuple(getattr(result, "shape", ())) for result in results]) or [(0,)]
    outputs = leaves_of(in_torch.symbol_for(name)(torch_call, *values.proxies(arguments.values), shapes=Shapes(shapes)))
    for output in outputs if call.wanted and not call.has_gradient else ():
        output.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
    values.bind(call.made, outputs[: len(call.made)])
    for position, new in zip(copied, outputs[len(call.made) :]):
        if in_backward:
            values.bind(arguments.values[position], new)
        else:
            prims.copy_(new, values.proxies(arguments.values[position]), grad_enabled=call.tracks_its_writes)
    return outputs if not results and not written else []


def _kind_of(call: Rehearsal) -> Kind:
    if call.is_guessed or not (call.dispatched or call.made):
        return Kind.OPAQUE
    # A user's Python may look at the gradient mode, or keep tensors where autograd does not see them. So it runs once.
    least = Kind.POINTWISE if _torch.is_torchs(call.function) else Kind.CAPTURABLE
    return max([least, *map(aten.kind_of, call.dispatched), *[Kind.CHEAP] * call.returns_views])


def _writes_in_place(call: Rehearsal, values: Values, kind: Kind, before_backward: set[Any] | None) -> bool:
    """Return whether the call gets the very tensors to write to. Else it writes to copies, and returns those."""
    targets = set(map(memory_of, call.written))
    others = [tensor for tensor in (*call.tensors, *call.made) if isinstance(tensor, torch.Tensor)]
    is_shared = sum(memory_of(tensor) in targets for tensor in others) > len(targets)
    if any(inner.op is _fakes.TRITON_LAUNCH for inner in call.dispatched) or (is_shared and len(call.dispatched) > 1):
        return True
    if before_backward is not None:
        return not targets.isdisjoint(before_backward)
    # A copy of a cache would cost more than the write, unless a fusion does both.
    return kind > Kind.FUSIBLE and not any(t.requires_grad for t in call.tensors) and targets <= values.inputs


def _output(call: Rehearsal, arguments: _Arguments, result: Any) -> Output:
    if not isinstance(result, torch.Tensor):
        return Output(NUMBER_TYPES[type(result)])
    if any(result is made for made in call.made) and (base := call.base_of(result)) is not None:
        return Output(result.dtype, result.device, view_of=arguments.positions[id(base)])
    may_alias = any(result is made for made in call.made) and aten.may_alias(result, call.dispatched)
    is_constant = call.has_gradient and not result.requires_grad
    return Output(result.dtype, result.device, may_alias=may_alias, is_constant=is_constant)


def _orders(arguments: Sequence[Any]) -> dict[int, tuple[int, ...]]:
    tensors = ((position, arg) for position, arg in enumerate(arguments) if isinstance(arg, torch.Tensor))
    return {position: order for position, tensor in tensors if (order := _order_of(tensor))}
