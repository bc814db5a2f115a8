"""What is certain about each tensor's layout, and what that means for a consumer."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum

import torch
from thunder.core.dtypes import to_torch_dtype
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.pytree import tree_iter, tree_map

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.need import Need, UnmeetableError
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.proxies import probing, static_shape
from thunder_contracts.ir.sizes import Symbols, UndecidedError, symbolic, symbols_of, varies
from thunder_contracts.ir.strides import Layout, Shape, dense_strides
from thunder_contracts.ir.variables import stands_for_a_size, with_constants
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.promises import Promise


class Verdict(Enum):
    PROVEN = "proven"
    BROKEN = "broken"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Facts:
    """What holds of a tensor on every call. In `layout`, strides that address nothing are placeholders."""

    producer: str
    holds: Need = Need()  # noqa: RUF009
    layout: Layout | None = None

    def verdict(self, need: Need, shape: tuple[int, ...] | None) -> Verdict:
        """Judge a need of this tensor. `shape` is None if it is not known. With sizes that vary, none is broken."""
        if need.converts:
            return Verdict.BROKEN
        if need.shapes - {shape}:
            return Verdict.UNKNOWN if shape is None or varies([shape, *need.shapes]) else Verdict.BROKEN
        need = replace(need, shapes=frozenset())
        if self.layout and not need.is_met_by(replace(self.layout, alignment=need.widest_alignment)):
            return Verdict.UNKNOWN if varies((shape, self.layout.strides)) else Verdict.BROKEN
        if need.reads_unstepped_strides and (shape is None or any(size < 2 for size in shape)):
            return Verdict.UNKNOWN
        if any(option.pinned for option in need.options()) and not self.holds.pinned:
            return Verdict.UNKNOWN
        met = self.holds.implies(need) or (self.layout and need.is_met_by(self.layout))
        return Verdict.PROVEN if met else Verdict.UNKNOWN


class Inference:
    """Facts about the tensors that a walk over a trace has passed. Nothing is known of the trace's inputs."""

    def __init__(self, input_names: dict[str, str]) -> None:
        self._facts = {name: Facts(producer) for name, producer in input_names.items()}

    def facts(self, tensor: TensorProxy) -> Facts:
        return self._facts.get(tensor.name) or Facts("input")

    def has_seen(self, tensor: TensorProxy) -> bool:
        return tensor.name in self._facts

    def visit(self, call: Call, replaced: Collection[int] = (), altered: Collection[str] = ()) -> None:
        """Learn about the outputs of `call`.

        Args:
            call: The next call of the trace.
            replaced: The slots in which the operator may get another tensor than the trace gave it.
            altered: The names of outputs that a fix-up may replace afterwards.
        """
        views = self._views(call) if not replaced and any(p.as_on_meta for p in call.promises) else []
        for position, promise in enumerate(call.promises):
            if promise.output.name in altered:
                facts = Facts(call.bsym.sym.name)
            elif promise.same_tensor and promise.aliases[0] not in replaced:
                facts = self.facts(call.tensors[promise.aliases[0]])
            else:
                view = views[position] if views else self._with_strides_of(call, promise, replaced)
                facts = Facts(call.bsym.sym.name, promise.need, view or _promised_layout(call, promise))
            self._facts[promise.output.name] = facts

    def _with_strides_of(self, call: Call, promise: Promise, replaced: Collection[int]) -> Layout | None:
        for slot in set(promise.strides_of).difference(replaced):
            source = self.facts(call.tensors[slot]).layout
            if source and source.shape == known_shape(call, promise.output):
                return replace(source, itemsize=promise.output.dtype.bytes, alignment=promise.need.pointer_alignment)
        return None

    def _views(self, call: Call) -> list[Layout | None]:
        """Run a view operator on a meta tensor, so that the stride rules are torch's own."""
        source = self.facts(call.tensors[0]).layout
        others = (arg for arg in call.bsym.flat_proxy_args if arg is not call.tensors[0])
        if source is None or len(call.tensors) > 1 or not all(map(stands_for_a_size, others)):
            return []
        bsym = with_constants(call.bsym)
        given = source.shape, source.strides, bsym.args, bsym.kwargs
        symbols = symbols_of(given)
        with suppress(UndecidedError), probing(given):
            shape, strides, args, kwargs = tree_map(symbolic, given)
            probe = torch.empty_strided(shape, strides, dtype=to_torch_dtype(call.tensors[0].dtype), device="meta")
            args, kwargs = tree_map(lambda a: probe if a is call.tensors[0] else a, (args, kwargs))
            results = zip(tree_iter(bsym.output), tree_iter(_thunder.implementation_of(bsym)(*args, **kwargs)))
            return [
                _layout_of(view, source, symbols) if view.untyped_storage() is probe.untyped_storage() else None
                for proxy, view in results
                if isinstance(proxy, TensorProxy)
            ]
        return []


def _layout_of(view: torch.Tensor, base: Layout, symbols: Symbols) -> Layout:
    shape, strides, offset = tree_map(symbols.size, (tuple(view.shape), view.stride(), view.storage_offset()))
    alignment = base.alignment
    while offset * view.itemsize % alignment != 0:
        alignment //= 2
    return Layout(shape, strides, view.itemsize, alignment)


def known_shape(call: Call, tensor: TensorProxy) -> Shape | None:
    """Return the shape that `tensor` has in every call, or None if Thunder's own symbolic sizes hide it."""
    shape = _thunder.shape_of(tensor)
    if any(isinstance(size, Proxy) for size in shape):
        return None if call.arguments.is_varying(tensor) else static_shape(tensor)
    return shape


def row_major(tensor: TensorProxy) -> Layout:
    shape = static_shape(tensor)
    return Layout(shape, dense_strides(shape), to_torch_dtype(tensor.dtype).itemsize)


def _promised_layout(call: Call, promise: Promise) -> Layout | None:
    if not promise.need.orders or promise.need.choices or (shape := known_shape(call, promise.output)) is None:
        return None
    try:
        return promise.need.copy_of(Layout(shape, dense_strides(shape), promise.output.dtype.bytes))
    except UndecidedError:
        return None
    except UnmeetableError as reason:
        raise ContractError(f"{call} cannot keep what its contract `gives`. {reason}") from None
