"""Carry out a repair on a real tensor."""

from __future__ import annotations

import math
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from thunder_contracts.contracts.need import Repair
from thunder_contracts.fixups.tiling import row_lengths, tile
from thunder_contracts.ir.strides import Layout, round_up, share_an_element

ALLOCATOR_ALIGNMENT = 16
"""The bytes to which all of torch's allocators align new memory."""
TUNED_COPY_BYTES = 32 << 20
"""Below this size, torch's copy is over before Triton's has been launched."""


def layout_of(tensor: torch.Tensor, alignment: int = 1) -> Layout:
    """Return a tensor's layout. Alignment beyond `alignment` is left out, so that equal cases compare equal."""
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.itemsize, math.gcd(tensor.data_ptr(), alignment))


def is_ordinary(value: Any) -> bool:
    """Return whether `value` is a tensor with strides, and no subclass, which may have kernels of its own."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided


def allocate(
    layout: Layout,
    like: torch.Tensor,
    device: str | None = None,
    dtype: torch.dtype | None = None,
    pinned: bool = False,
) -> torch.Tensor:
    """Return an uninitialised tensor with `layout`. The last row is padded too, for kernels that read whole vectors."""
    vector = max(layout.alignment // layout.itemsize, 1)
    slack = vector if layout.alignment > ALLOCATOR_ALIGNMENT else 0
    # Host memory that was pinned stays so, since a kernel may read it from the GPU.
    options: dict[str, Any] = {
        "device": device,
        "dtype": dtype,
        "pin_memory": pinned or (not device and like.is_cpu and like.is_pinned()),
    }
    if not slack and not layout.span % vector:
        return like.new_empty_strided(layout.shape, layout.strides, **options)
    memory = like.new_empty(round_up(layout.span, vector) + slack, **options)
    offset = -memory.data_ptr() % layout.alignment // layout.itemsize
    return memory.as_strided_(layout.shape, layout.strides, offset)


def apply(repair: Repair, tensor: torch.Tensor) -> torch.Tensor:
    target = repair.layout
    if repair.kind == "view":
        return tensor.as_strided(target.shape, target.strides)
    copy = allocate(
        target, tensor, repair.device, getattr(torch, repair.dtype) if repair.dtype else None, repair.pinned
    )
    fill(copy, target, tensor)
    return copy


def fill(target: torch.Tensor, layout: Layout, source: torch.Tensor) -> None:
    """Write the values of `source` to `target`, which has `layout`. An axis that it broadcasts is written once."""
    shape = layout.distinct_shape
    if not source.shape == shape == layout.shape:
        source = source.expand(layout.shape)
        source, target = source.as_strided(shape, source.stride()), target.as_strided(shape, layout.strides)
    is_tuned = _suits_triton(source) and (source.device, source.dtype) == (target.device, target.dtype)
    if is_tuned and (tiling := tile(shape, source.stride(), layout.strides, layout.itemsize)):
        _kernels().copy(source, target, tiling)
    else:
        target.copy_(source)


def resized(source: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Return a copy with `layout`, which is dense. Each axis is sliced, or padded with zeros."""
    target = source.new_empty_strided(layout.shape, layout.strides)
    if _suits_triton(source) and (lengths := row_lengths(layout_of(source), layout)):
        _kernels().resize_rows(source, target, *lengths)
        return target
    shared = tuple(map(min, source.shape, layout.shape))
    corner = target.as_strided(shared, layout.strides)
    fill(corner, layout_of(corner), source.as_strided(shared, source.stride()))
    for axis, (size, wanted) in enumerate(zip(shared, layout.shape)):
        if wanted > size:
            target.narrow(axis, size, wanted - size).zero_()
    return target


def _suits_triton(tensor: torch.Tensor) -> bool:
    is_large = tensor.is_cuda and is_ordinary(tensor) and tensor.nbytes >= TUNED_COPY_BYTES
    return is_large and tensor.itemsize <= 8 and not (tensor.is_conj() or tensor.is_neg())


@cache
def _kernels() -> ModuleType:
    return import_module("thunder_contracts.fixups.triton_copy")  # Only CUDA builds of torch bring Triton.


def is_copy(repaired: Any, original: Any) -> bool:
    """Return whether a guard that was given `original` and returned `repaired` moved the data."""
    return repaired is not original and (repaired.device, repaired.data_ptr()) != (original.device, original.data_ptr())


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.device != second.device or first.is_meta:
        return False
    return share_an_element(layout_of(first), layout_of(second), second.data_ptr() - first.data_ptr())
