"""See what a kernel did to its arguments and how its results lie. This imports torch alone, to start fast elsewhere."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Seen(NamedTuple):
    """One result of a kernel."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    address: int
    shares_with: tuple[int, ...]
    """The slots of the arguments whose memory it lies in."""
    strides_of: tuple[int, ...] = ()
    """The slots of the arguments whose strides it has."""
    dtype: str = ""
    device: str = ""
    is_pinned: bool = False


def observe(result: Any, tensors: Sequence[Any]) -> Seen | None:
    if not isinstance(result, torch.Tensor):
        return None
    storage = result.untyped_storage()
    shared = (slot for slot, t in enumerate(tensors) if isinstance(t, torch.Tensor) and t.untyped_storage() is storage)
    steps = [axis for axis, size in enumerate(result.shape) if size > 1]
    alike = (
        slot
        for slot, t in enumerate(tensors)
        if isinstance(t, torch.Tensor) and t.ndim == result.ndim and all(t.stride(a) == result.stride(a) for a in steps)
    )
    kind = str(result.dtype), str(result.device), result.is_cpu and result.is_pinned()
    return Seen(
        tuple(result.shape), result.stride(), result.itemsize, result.data_ptr(), tuple(shared), tuple(alike), *kind
    )


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of a tensor's values as bytes, so that NaN equals itself."""
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def are_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Return whether two results differ by no more than another order of summation can explain."""
    if actual.shape != expected.shape or not (expected.is_floating_point() or expected.is_complex()):
        return actual.shape == expected.shape and torch.equal(actual.cpu(), expected.cpu())
    tolerance = max(
        torch.finfo(expected.dtype).eps * 4, torch.finfo(expected.dtype).eps ** 0.6 if expected.itemsize > 2 else 0
    )
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    return bool(torch.isclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True).all())
