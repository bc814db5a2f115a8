"""Tensors that stand in for others: the same strides and aliases, in other memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from thunder_contracts._compat import torch as _torch
from thunder_contracts.runtime.copy import layout_of


def is_resident(value: Any) -> bool:
    """Return whether `value` is a tensor with data on a GPU. Operators leave other things behind tensor proxies too."""
    return isinstance(value, Tensor) and value.is_cuda and value.numel() > 0


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Copier:
    """Copies into or out of a fixed list of tensors, with one launch for each dtype."""

    def __init__(self, own: list[Tensor]) -> None:
        masks = ([tensor.dtype is dtype for tensor in own] for dtype in {tensor.dtype for tensor in own})
        self._groups = [(mask, list(compress(own, mask))) for mask in masks]

    def read(self, sources: list[Tensor]) -> None:
        for mask, own in self._groups:
            _torch.copy_all(own, list(compress(sources, mask)))

    def write(self, targets: list[Tensor]) -> None:
        for mask, own in self._groups:
            _torch.copy_all(list(compress(targets, mask)), own)


class View:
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
        return _torch.with_lazy_bits(view, conj=self._is_conj, neg=self._is_neg)


def extent(tensor: Tensor) -> int:
    """Return the bytes from a tensor's first address to its last."""
    return layout_of(tensor).span * tensor.itemsize


def overlaps(ranges: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """For each (address, bytes), return the lowest range that overlaps chain it to, and the distance from that."""
    found = [(0, 0)] * len(ranges)
    first, end = 0, 0
    for (address, size), index in sorted(zip(ranges, range(len(ranges)))):
        first = first if address < end else index
        end = max(end, address + size)
        found[index] = first, address - ranges[first][0]
    return found


def stand_ins(args: Sequence[Any], fixed: Collection[int], alignment: int) -> list[Any]:
    """Return `args` with a buffer for each tensor that is not fixed.

    Buffers have their tensor's strides, alignment and aliases, so what was proven or checked of one holds of the other.
    """
    loose = [position for position, arg in enumerate(args) if is_resident(arg) and position not in fixed]
    groups = defaultdict(list)
    for position, (first, _) in zip(loose, overlaps([(args[p].data_ptr(), extent(args[p])) for p in loose])):
        groups[first].append(position)
    inputs = list(args)
    for positions in groups.values():
        tensors = [args[position] for position in positions]
        start = min(tensor.data_ptr() for tensor in tensors)
        end = max(tensor.data_ptr() + extent(tensor) for tensor in tensors)
        memory = tensors[0].new_empty(end - start + alignment, dtype=torch.uint8)
        shift = (start - memory.data_ptr()) % alignment - start
        for position, tensor in zip(positions, tensors):
            inputs[position] = View(tensor, tensor).of(memory, tensor.data_ptr() + shift)
    return inputs


def distinct(tensor: Tensor) -> Tensor:
    """Return a view that covers the tensor's elements and can be written to."""
    layout = layout_of(tensor)
    view = tensor.as_strided(layout.distinct_shape, layout.strides)
    return tensor.as_strided((layout.span,), (1,)) if layout_of(view).overlaps_itself() else view


def like(tensor: Tensor, buffer: Tensor) -> Tensor:
    return tensor if tensor.shape == buffer.shape else tensor.as_strided(buffer.shape, buffer.stride())


def whole_of(tensors: list[Tensor]) -> Tensor:
    """Return one dense tensor whose copy holds all of `tensors`, which share memory."""
    layout = layout_of(tensors[0])
    if len(tensors) == 1 and layout.is_dense_in(layout.order) and not tensors[0].storage_offset():
        return tensors[0]
    return tensors[0].new_empty(0, dtype=torch.uint8).set_(tensors[0].untyped_storage())
