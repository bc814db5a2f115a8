"""Tensors that stand in for others: the same strides and aliases, in other memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from thunder_contracts._compat import torch as _torch
from thunder_contracts.fixups.copy import layout_of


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
    """How a tensor looks into memory, from the address `origin`. It keeps no hold on that memory."""

    def __init__(self, view: Tensor, origin: int) -> None:
        self._dtype, self._shape, self._strides = view.dtype, view.shape, view.stride()
        self._distance = view.data_ptr() - origin
        self._offset = self._distance // view.itemsize
        self._is_conj, self._is_neg = view.is_conj(), view.is_neg()
        self._is_plain = not (self._is_conj or self._is_neg)

    def on(self, storage: torch.UntypedStorage, start: int = 0) -> Tensor:
        """Return this view of `storage`, with its origin `start` bytes in."""
        view = torch.empty(0, dtype=self._dtype, device=storage.device)
        view.set_(storage, (start + self._distance) // view.itemsize, self._shape, self._strides)
        return _torch.with_lazy_bits(view, conj=self._is_conj, neg=self._is_neg)

    def of(self, base: Tensor) -> Tensor:
        """Return this view of `base`. They share a version counter, so autograd sees a write to either."""
        if self._is_plain and base.dtype is self._dtype and not (base.is_conj() or base.is_neg()):
            return base.as_strided(self._shape, self._strides, base.storage_offset() + self._offset).detach()
        view = base.detach()
        view.data = self.on(base.untyped_storage(), base.data_ptr() - memory_of(base))
        return view


def moved_to(storage: torch.UntypedStorage, tensor: Tensor) -> Tensor:
    """Return `tensor` as it lies in its own storage, but on `storage`."""
    return View(tensor, memory_of(tensor)).on(storage)


def unowned(tensor: Tensor) -> Tensor:
    """Return a tensor at the same address that does not keep its memory from being freed."""
    return moved_to(_torch.unowned(tensor.untyped_storage()), tensor)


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
    They have its `requires_grad` too: a kernel may choose by that, and an Inductor region would compile again.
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
        # Deterministic mode fills a new tensor, and a capture would record that. It leaves a bare storage alone.
        memory = torch.UntypedStorage(end - start + alignment, device=tensors[0].device)
        for position, tensor in zip(positions, tensors):
            buffer = View(tensor, start).on(memory, (start - memory.data_ptr()) % alignment)
            inputs[position] = buffer.requires_grad_(tensor.requires_grad)
    return inputs


def distinct(tensor: Tensor) -> Tensor:
    """Return a view that covers the tensor's elements and can be written to."""
    layout = layout_of(tensor)
    view = tensor.as_strided(layout.distinct_shape, layout.strides)
    return tensor.as_strided((layout.span,), (1,)) if layout_of(view).overlaps_itself() else view


def like(tensor: Tensor, buffer: Tensor) -> Tensor:
    return tensor if tensor.shape == buffer.shape else tensor.as_strided(buffer.shape, buffer.stride())


def out_of_the_pool(tensor: Any) -> Any:
    """Return a copy of a row-major tensor that a graph has handed out in place, and any other as it is."""
    is_pooled = is_resident(tensor) and hasattr(tensor.untyped_storage(), "keeping")
    return tensor.clone() if is_pooled and tensor.is_contiguous() else tensor


def whole_of(tensors: list[Tensor]) -> Tensor:
    """Return one dense tensor whose copy holds all of `tensors`, which share memory."""
    layout = layout_of(tensors[0])
    is_lazy = tensors[0].is_conj() or tensors[0].is_neg()
    if len(tensors) == 1 and layout.is_dense_in(layout.order) and not tensors[0].storage_offset() and not is_lazy:
        return tensors[0]
    return tensors[0].new_empty(0, dtype=torch.uint8).set_(tensors[0].untyped_storage())
