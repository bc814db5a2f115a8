"""The values that training produces, made from those of an example. This imports torch alone."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor


class Variant(NamedTuple):
    """One way to change a tensor.

    Attributes:
        kind: What an author names in `exclude`.
        said: What then holds of the argument, for the message.
        change: Gets floats in float64, and the limits of their own dtype. Integers and bools come as they are.
    """

    kind: str
    said: str
    change: Callable[..., Tensor]


def _spread(x: Tensor) -> float:
    finite = x[x.isfinite()]
    return (finite.std(correction=0).item() or finite.abs().max().item() or 1.0) if finite.numel() else 1.0


def _drawn(count: int, shape: torch.Size) -> Tensor:
    return torch.randint(count, shape, generator=torch.Generator().manual_seed(0))


def _shifted(sign: int, x: Tensor, limits: torch.finfo) -> Tensor:
    """Move the mean so far that its square leaves no digit for the variance, while the values keep several."""
    return x + sign * _spread(x) * limits.eps**-0.55


def _scaled(factor: float, x: Tensor, limits: torch.finfo) -> Tensor:
    """Scale as far as `factor`, but to no value that overflows, and not all to subnormal ones."""
    largest = max(x.nan_to_num(0, 0, 0).abs().max().item(), limits.tiny)
    return x * max(min(factor, limits.max / 2 / largest), 16 * limits.tiny / _spread(x))


def _few_values(x: Tensor, *_: object) -> Tensor:
    flat = x.flatten()
    levels = torch.stack([flat.max(), flat[0], flat[len(flat) // 2], flat[-1]])
    return levels[_drawn(len(levels), x.shape)]


def _with_zeros(x: Tensor, *_: object) -> Tensor:
    rows = (x * (_drawn(3, x.shape) > 0)).reshape(-1, x.shape[-1] if x.ndim else 1)
    rows[1::4] = 0
    return rows.reshape(x.shape)


def _masked(hides_a_row: bool, x: Tensor, *_: object) -> Tensor:
    """Hide the start of one row, the end of the next and some of the third. Each still shows an element."""
    rows = x.reshape(-1, x.shape[-1] if x.ndim else 1).clone()
    width, hidden = rows.shape[1], _drawn(2, rows.shape).bool()
    hidden[0::3], hidden[1::3] = torch.arange(width) < width * 3 // 4, torch.arange(width) > width // 4
    hidden[2::3, width // 2] = False
    hidden[len(rows) // 2] |= hides_a_row
    return rows.masked_fill(hidden, -torch.inf).reshape(x.shape)


def _with_nan(place: float, x: Tensor, *_: object) -> Tensor:
    flat = x.flatten().clone()
    flat[round(place * (len(flat) - 1))] = torch.nan
    return flat.reshape(x.shape)


_OF_FLOATS = [
    Variant("negative", "is all negative", lambda x, _: -x.abs() - _spread(x) / 8),
    Variant("large_mean", "has a large mean", partial(_shifted, 1)),
    Variant("large_mean", "has a large negative mean", partial(_shifted, -1)),
    Variant("large_mean", "lies so far below zero that `exp` underflows", lambda x, _: x - 200 * _spread(x)),
    Variant("large", "is large", partial(_scaled, 1e2)),
    Variant("large", "is very large", partial(_scaled, 1e6)),
    Variant("small", "is small", partial(_scaled, 1e-3)),
    Variant("small", "is very small", partial(_scaled, 1e-6)),
    Variant("zeros", "has zeros, and rows of them", _with_zeros),
    Variant("zeros", "is all zeros", lambda x, _: torch.zeros_like(x)),
    Variant("ties", "has ties", _few_values),
    Variant("ties", "has one value throughout", lambda x, _: x.max().expand(x.shape)),
    Variant("infinite", "has minus infinity, as a mask gives it", partial(_masked, False)),
    Variant("infinite", "has a row of minus infinity", partial(_masked, True)),
    *(Variant("nan", "has a NaN", partial(_with_nan, place)) for place in (0, 0.6, 1)),
]
_OF_INTEGERS = [
    Variant("repeats", "has repeats", _few_values),
    Variant("repeats", "repeats its largest value", lambda x: x.max().expand(x.shape)),
    Variant("repeats", "repeats its smallest value", lambda x: x.min().expand(x.shape)),
]
KINDS = tuple(dict.fromkeys(variant.kind for variant in (*_OF_FLOATS, *_OF_INTEGERS)))


def variants_of(value: Tensor) -> list[Variant]:
    """Return the variants for a tensor. Integers get only values that it has, so an index stays in range."""
    if not value.numel() or value.is_complex() or value.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return []
    return _OF_FLOATS if value.is_floating_point() else _OF_INTEGERS


def varied(value: Tensor, number: int) -> Tensor:
    """Return the variant of `value` that has this place in `variants_of`."""
    change, on_cpu = variants_of(value)[number].change, value.detach().cpu()
    changed = change(on_cpu.double(), torch.finfo(value.dtype)) if value.is_floating_point() else change(on_cpu)
    return changed.to(value.device, value.dtype, copy=True, memory_format=torch.contiguous_format)


def other_values(value: Tensor) -> Tensor:
    """Return what an argument might hold on the next step: its values in another order, and floats a little smaller."""
    moved = value.detach().flatten().roll(1).reshape(value.shape)
    return (moved.double() * 0.75).to(value.dtype) if value.is_floating_point() else moved
