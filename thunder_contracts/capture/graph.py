"""One captured graph, and how tensors get into and out of it with eager's meaning."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thunder_contracts import _compat
from thunder_contracts.capture.pool import Pool
from thunder_contracts.fixups.copy import layout_of


@dataclass(frozen=True)
class Boundary:
    """What the trace says about a region's arguments and results, by position."""

    device: str
    written: frozenset[int]
    escaping: frozenset[int]
    """Results that the user may keep. They are copied out, because a long loan would stop replays."""
    alignment: int
    """The widest pointer alignment that any contract asks for."""


def is_resident(value: Any) -> bool:
    """Return whether `value` is a tensor with data on a GPU. Operators leave other things behind tensor proxies too."""
    return isinstance(value, Tensor) and value.is_cuda and value.numel() > 0


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Graph:
    """Arguments in `fixed` are used where they lie, and must come at the same address again. Others are copied in."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], fixed: Collection[int], boundary: Boundary, pool: Pool
    ) -> None:
        self.pool = pool
        self.addresses = {position: args[position].data_ptr() for position in fixed}
        self.borrowed = {position for position in fixed if memory_of(args[position]) in pool.lent_addresses}
        self._written = [position for position in boundary.written if is_resident(args[position])]
        inputs = _stand_ins(args, fixed, boundary.alignment)
        self._buffers = {p: _distinct(inputs[p]) for p, arg in enumerate(args) if inputs[p] is not arg}
        versions = [_compat.version_of(inputs[position]) for position in self._written]
        graph, results = pool.capture(lambda: function(*inputs))
        # A replay tells autograd of exactly those writes that a plain run would.
        self._announced = [p for p, old in zip(self._written, versions) if _compat.version_of(inputs[p]) != old]

        self._constants: list[Any] = [None] * len(results)
        self._views: list[tuple[int, int, _View]] = []
        sources = {memory_of(tensor): p for p, tensor in enumerate(inputs) if is_resident(tensor)}
        identical = {id(tensor): p for p, tensor in enumerate(inputs)}
        own: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for position, result in enumerate(results):
            if is_resident(result) and memory_of(result) in sources:
                source = identical.get(id(result), sources[memory_of(result)])
                self._views.append((position, source, _View(result, inputs[source])))
            elif is_resident(result):
                own[memory_of(result)][position] = result
            else:
                self._constants[position] = result
        self._copied = [tensors for tensors in own.values() if not boundary.escaping.isdisjoint(tensors)]
        self._lent = {
            p: t for tensors in own.values() if boundary.escaping.isdisjoint(tensors) for p, t in tensors.items()
        }
        self._whole = [_whole(list(tensors.values())) for tensors in self._copied]
        self.loan = pool.add(graph, {memory_of(t): t.untyped_storage() for t in self._lent.values()}.values())

    def fits(self, addresses: Sequence[int]) -> bool:
        return all(addresses[position] == address for position, address in self.addresses.items())

    def replay(self, args: Sequence[Any]) -> list[Any]:
        sources = {p: _like(args[p], buffer) for p, buffer in self._buffers.items()}
        _copy_each(list(self._buffers.values()), list(sources.values()))
        self.pool.replay(self.loan)
        for position in self._written:
            if position in sources:
                sources[position].data.copy_(self._buffers[position])
        torch.autograd.graph.increment_version([args[position] for position in self._announced])

        results = [value.clone() if isinstance(value, Tensor) else value for value in self._constants]
        for position, source, view in self._views:
            results[position] = view.of(args[source])
        for position, tensor in self._lent.items():
            results[position] = tensor.detach()
        copies = [torch.empty_like(whole) for whole in self._whole]
        _copy_each(copies, self._whole)
        for tensors, whole, copy in zip(self._copied, self._whole, copies):
            for position, tensor in tensors.items():
                results[position] = copy if tensor is whole else _View(tensor, whole).of(copy)
        return results


class _View:
    """How one tensor looks into another's memory."""

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self._is_base = view is base
        self._dtype, self._shape, self._strides = view.dtype, view.shape, view.stride()
        self._distance = view.data_ptr() - base.data_ptr()
        self._is_conj, self._is_neg = view.is_conj(), view.is_neg()

    def of(self, base: Tensor, distance: int | None = None) -> Tensor:
        if self._is_base and distance is None:
            return base
        offset = base.storage_offset() * base.itemsize + (self._distance if distance is None else distance)
        view = base.new_empty(0, dtype=self._dtype)
        view.set_(base.untyped_storage(), offset // view.itemsize, self._shape, self._strides)
        return _compat.with_lazy_bits(view, conj=self._is_conj, neg=self._is_neg)


def _stand_ins(args: Sequence[Any], fixed: Collection[int], alignment: int) -> list[Any]:
    """Return `args` with a buffer for each tensor that is not fixed.

    Buffers have their tensor's strides, alignment and aliases, so what was proven or checked of one holds of the other.
    """
    groups = defaultdict(list)
    for position, arg in enumerate(args):
        if is_resident(arg) and position not in fixed:
            groups[memory_of(arg)].append(position)
    inputs = list(args)
    for positions in groups.values():
        tensors = [args[position] for position in positions]
        start = min(tensor.data_ptr() for tensor in tensors)
        end = max(tensor.data_ptr() + layout_of(tensor).span * tensor.itemsize for tensor in tensors)
        memory = tensors[0].new_empty(end - start + alignment, dtype=torch.uint8)
        shift = (start - memory.data_ptr()) % alignment - start
        for position, tensor in zip(positions, tensors):
            inputs[position] = _View(tensor, tensor).of(memory, tensor.data_ptr() + shift)
    return inputs


def _distinct(tensor: Tensor) -> Tensor:
    """Return a view that covers the tensor's elements and can be written to."""
    layout = layout_of(tensor)
    view = tensor.as_strided(layout.distinct_shape, layout.strides)
    return tensor.as_strided((layout.span,), (1,)) if layout_of(view).overlaps_itself() else view


def _like(tensor: Tensor, buffer: Tensor) -> Tensor:
    return tensor if tensor.shape == buffer.shape else tensor.as_strided(buffer.shape, buffer.stride())


def _whole(tensors: list[Tensor]) -> Tensor:
    """Return one dense tensor whose copy holds all of `tensors`, which share memory."""
    layout = layout_of(tensors[0])
    if len(tensors) == 1 and layout.is_dense_in(layout.order) and not tensors[0].storage_offset():
        return tensors[0]
    return tensors[0].new_empty(0, dtype=torch.uint8).set_(tensors[0].untyped_storage())


def _copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy with one launch for each dtype."""
    for dtype in {target.dtype for target in targets}:
        _compat.copy_all([t for t in targets if t.dtype is dtype], [s for s in sources if s.dtype is dtype])
