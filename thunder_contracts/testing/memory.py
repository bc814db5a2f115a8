"""Tensors in poisoned memory. Like all that a trial runs, this imports torch alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from thunder_contracts.fixups.observation import bits_of

BASE_ALIGNMENT = 4096
_WIDEST_MARGIN = 1 << 22

_UNFILLED = frozenset("empty empty_like empty_strided new_empty new_empty_strided".split())  # noqa: SIM905
_FILLED = frozenset("clone full full_like new_full new_ones new_zeros ones ones_like zeros zeros_like".split())  # noqa: SIM905


class Placement(NamedTuple):
    """A tensor's shape and strides, and its distance in elements from a well-aligned address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


Case = tuple[Placement, ...]


def span_of(shape: Any, strides: Any) -> int:
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))


def poison_for(tensor: Tensor) -> float:
    return math.nan if tensor.is_floating_point() or tensor.is_complex() else 1 if tensor.dtype is torch.bool else 85


def place(value: Tensor, placement: Placement, pinned: bool) -> tuple[Tensor, Tensor]:
    """Return `value` in that layout, and its memory, which is poisoned far enough around it to hold a misread."""
    margin = max(span_of(*placement[:2]), math.prod(placement.shape)) + BASE_ALIGNMENT
    memory = value.new_full((placement.offset + 3 * margin + BASE_ALIGNMENT,), poison_for(value), pin_memory=pinned)
    start = margin + -(memory.data_ptr() + margin * value.itemsize) % BASE_ALIGNMENT // value.itemsize
    tensor = memory.as_strided(placement.shape, placement.strides, start + placement.offset)
    write(tensor, value.expand(placement.shape))
    return tensor, memory


def place_far_apart(value: Tensor, placement: Placement) -> Tensor:
    """Return `value` in a layout that spans gigabytes. The gaps are never touched, so on the host they cost nothing."""
    memory = torch.UntypedStorage(span_of(*placement[:2]) * value.itemsize, device=value.device)
    return value.new_empty(0).set_(memory, 0, placement.shape, placement.strides).copy_(value)


def write(tensor: Tensor, value: Tensor) -> None:
    """Store `value` in a tensor that may overlap itself. Where it does, one of the values stays."""
    index = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    tensor[index].copy_(value[index])


class Allocations(TorchFunctionMode):
    """Gives each tensor that a kernel allocates a margin behind it, and known contents if it has none."""

    def __init__(self, fill: Callable[[Tensor], float]) -> None:
        super().__init__()
        self._fill = fill
        self._margins: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if name not in _UNFILLED | _FILLED or type(result) is not Tensor or result.requires_grad or result.is_meta:
            return result
        span = span_of(result.shape, result.stride()) if result.numel() else 0
        size = span + min(span + BASE_ALIGNMENT, _WIDEST_MARGIN)
        memory = result.new_full((size,), self._fill(result), pin_memory=result.is_cpu and result.is_pinned())
        memory[span:].view(torch.uint8).fill_(0x5B)
        self._margins.append((memory[span:], bits_of(memory[span:])))
        tensor = memory.as_strided(result.shape, result.stride()).detach()
        return tensor if name in _UNFILLED else tensor.copy_(result)

    def were_overrun(self) -> bool:
        return not all(torch.equal(bits_of(margin), before) for margin, before in self._margins)
