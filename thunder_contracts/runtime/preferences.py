"""Give a kernel the layout or the sizes that it prefers, on the calls where that pays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from thunder_contracts.analysis.demands import Demand
from thunder_contracts.layout.costs import padding_for, repair_for_speed
from thunder_contracts.layout.need import Need
from thunder_contracts.layout.strides import Shape, dense_strides, round_up
from thunder_contracts.record import RESULT, Site
from thunder_contracts.requirements import Requirement, padded_to
from thunder_contracts.runtime.copy import fill, is_ordinary, layout_of
from thunder_contracts.runtime.guard import carry_out


def prefer(site: Site, preference: Demand, needed: Need, tensor: Any) -> Any:
    """A copy meets what is `needed` too, as `tensor` does by now."""
    site.latest = None
    if not is_ordinary(tensor):
        return tensor
    both = preference.need & needed
    found = layout_of(tensor, both.widest_alignment)
    if not repair_for_speed(preference.need, found):
        return tensor
    return carry_out(site, preference, repair_for_speed(both, found), tensor, found)


@dataclass(frozen=True)
class PaddedProduct:
    """A matrix product that may run on zero-padded copies. After its operands it takes tensors that are padded already.

    `sites` are the operands', and last the result's. Unless it `cuts`, the result may have gaps between its rows.
    """

    kernel: Callable[..., torch.Tensor]
    transposed: bool
    requirement: Requirement
    sites: Sequence[Site]
    cuts: bool

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        operands, ready = tensors[: len(self.sites) - 1], tensors[len(self.sites) - 1 :]
        for site in self.sites:
            site.latest = None
        if not all(map(is_ordinary, tensors)):
            return self.kernel(*operands)
        padding = padding_for(tuple(map(layout_of, operands)), self.transposed, *self.requirement.args_of("padded_to"))
        if padding is None:
            return self.kernel(*operands)
        result = self.kernel(*map(partial(self._padded, ready), self.sites, operands, padding.operands))
        if not padding.cuts_columns:
            return result.resize_(padding.result)  # It loses its last rows, and is still no view.
        if not self.cuts:
            return _corner(result, padding.result)
        site, cut = self.sites[-1], result.new_empty(padding.result)
        fixup = site.fixup(self.requirement, "pad", cut.nbytes, layout_of(result))
        site.tally(replace(fixup, argument=RESULT))
        with site.profiled("pad"):
            fill(cut, layout_of(cut), _corner(result, padding.result))
        return cut

    def _padded(self, ready: Sequence[torch.Tensor], site: Site, tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
        if shape == tensor.shape:
            return tensor
        strides = dense_strides(shape, layout_of(tensor).order if len(shape) == 2 else tuple(range(len(shape))))
        wanted = tensor.data_ptr(), math.prod(shape), True
        if tensor.stride() == strides and any((t.data_ptr(), t.numel(), t.is_contiguous()) == wanted for t in ready):
            return tensor.as_strided(shape, strides)
        return _padded_copy(site, self.requirement, tensor, shape, strides)


def padded_rows(site: Site, tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    """Return a row-major copy of `tensor`, with zeros after each row up to a `multiple` of columns."""
    if not is_ordinary(tensor):
        return padded_by_torch(tensor, multiple)
    shape = *tensor.shape[:-1], round_up(tensor.shape[-1], multiple)
    return _padded_copy(site, padded_to(multiple), tensor, shape, dense_strides(shape, tuple(range(len(shape)))))


def padded_by_torch(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    return torch.nn.functional.pad(tensor.to_dense(), (0, -tensor.shape[-1] % multiple)).contiguous()


def _padded_copy(site: Site, asked: Requirement, tensor: torch.Tensor, shape: Shape, strides: Shape) -> torch.Tensor:
    found = layout_of(tensor)
    site.tally(site.fixup(asked, "pad", math.prod(shape) * found.itemsize, found))
    with site.profiled("pad"):
        padded = tensor.new_empty_strided(shape, strides)
        fill(corner := _corner(padded, found.shape), layout_of(corner), tensor)
        for axis, (size, wanted) in enumerate(zip(found.shape, shape)):
            if wanted > size:
                padded.narrow(axis, size, wanted - size).zero_()
    return padded


def _corner(tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    return tensor[tuple(map(slice, shape))]
