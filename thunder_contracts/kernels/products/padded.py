"""What runs for a padded product, and for the padding of its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch

from thunder_contracts.contracts.requirements import Requirement, padded_to
from thunder_contracts.fixups.copy import is_ordinary, layout_of, resized
from thunder_contracts.ir.strides import Layout, Shape, dense_strides, round_up
from thunder_contracts.kernels.products.costs import padding_for
from thunder_contracts.report.record import RESULT, Site

_LAYOUTS = 8
"""For how many layouts a call remembers what to do."""


class PaddedProduct:
    """A matrix product that may run on zero-padded copies. After its operands it takes tensors that are padded already.

    `sites` are the operands', and last the result's. Unless it `copies_result`, that may have gaps between rows.
    """

    def __init__(
        self,
        kernel: Callable[..., torch.Tensor],
        transposed: bool,
        requirement: Requirement,
        sites: Sequence[Site],
        copies_result: bool,
    ) -> None:
        self._kernel, self._sites, self._copies_result = kernel, sites, copies_result
        self._plan = lru_cache(_LAYOUTS)(partial(_plan_product, transposed, requirement, sites))

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        operands, ready = tensors[: len(self._sites) - 1], tensors[len(self._sites) - 1 :]
        for site in self._sites:
            site.latest = None
        if not all(map(is_ordinary, tensors)) or (plan := self._plan(*map(layout_of, operands))) is None:
            return self._kernel(*operands)
        padding, *pads, unpad = plan
        result = self._kernel(*[_padded(t, pad, ready) if pad else t for t, pad in zip(operands, pads)])
        if not padding.slices_columns:
            return result.resize_(padding.result)  # It loses its last rows, and is still no view.
        return unpad(result) if self._copies_result else result.as_strided(padding.result, result.stride())


def _plan_product(transposed: bool, asked: Requirement, sites: Sequence[Site], *operands: Layout) -> Any:
    """Return the padding, a copy or None for each operand, and the copy that slices the result."""
    if (padding := padding_for(operands, transposed, *asked.args_of("padded_to"))) is None:
        return None
    pads = [
        None if shape == found.shape else Resize(site, asked, found, shape, found.order if len(shape) == 2 else None)
        for site, found, shape in zip(sites, operands, padding.operands)
    ]
    shape = padding.padded_result
    result = Layout(shape, dense_strides(shape), operands[0].itemsize)
    return padding, *pads, Resize(sites[-1], asked, result, padding.result, argument=RESULT)


def _padded(tensor: torch.Tensor, pad: Resize, ready: Sequence[torch.Tensor]) -> torch.Tensor:
    shape, strides = pad.target.shape, pad.target.strides
    wanted = tensor.data_ptr(), math.prod(shape), True
    if tensor.stride() == strides and any((t.data_ptr(), t.numel(), t.is_contiguous()) == wanted for t in ready):
        return tensor.as_strided(shape, strides)
    return pad(tensor)


def row_padder(site: Site) -> Callable[[torch.Tensor, int], torch.Tensor]:
    """Return what makes a row-major copy of a tensor, with zeros after each row up to a multiple of columns."""

    @lru_cache(_LAYOUTS)
    def plan(found: Layout, multiple: int) -> Resize:
        return Resize(site, padded_to(multiple), found, (*found.shape[:-1], round_up(found.shape[-1], multiple)))

    def padded_rows(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
        return plan(layout_of(tensor), multiple)(tensor) if is_ordinary(tensor) else padded_by_torch(tensor, multiple)

    return padded_rows


def padded_by_torch(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    return torch.nn.functional.pad(tensor.to_dense(), (0, -tensor.shape[-1] % multiple)).contiguous()


class Resize:
    """Copies a tensor with the layout `found` to a dense one of another shape, by default row-major, and reports it."""

    def __init__(
        self, site: Site, asked: Requirement, found: Layout, shape: Shape, order: Shape | None = None, **changes: Any
    ) -> None:
        self.target = Layout(shape, dense_strides(shape, order), found.itemsize)
        self._site = site
        self._fixup = replace(site.fixup(asked, "pad", math.prod(shape) * found.itemsize, found), **changes)

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        self._site.tally(self._fixup)
        with self._site.profiled("pad"):
            return resized(tensor, self.target)
