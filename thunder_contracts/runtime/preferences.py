"""Give a kernel the layout or the sizes that it prefers, on the calls where that pays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from thunder_contracts.analysis.demands import Demand
from thunder_contracts.layout.costs import padding_for, repair_for_speed
from thunder_contracts.layout.need import Need
from thunder_contracts.layout.strides import Layout, Shape, dense_strides
from thunder_contracts.record import RESULT, Site
from thunder_contracts.requirements import Requirement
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
    """A matrix product that may run on zero-padded copies. `sites` are the operands', and last the result's."""

    kernel: Callable[..., torch.Tensor]
    transposed: bool
    requirement: Requirement
    sites: Sequence[Site]

    def __call__(self, *operands: torch.Tensor) -> torch.Tensor:
        for site in self.sites:
            site.latest = None
        if not all(map(is_ordinary, operands)):
            return self.kernel(*operands)
        layouts = tuple(map(layout_of, operands))
        padding = padding_for(layouts, self.transposed, *self.requirement.args_of("padded_to"))
        if padding is None:
            return self.kernel(*operands)
        result = self.kernel(*map(self._padded, self.sites, operands, layouts, padding.operands))
        if not padding.cuts_columns:
            return result.resize_(padding.result)  # It loses its last rows, and is still no view.
        site, cut = self.sites[-1], result.new_empty(padding.result)
        fixup = site.fixup(self.requirement, "pad", cut.nbytes, layout_of(result))
        site.tally(replace(fixup, argument=RESULT))
        with site.profiled("pad"):
            fill(cut, layout_of(cut), _corner(result, padding.result))
        return cut

    def _padded(self, site: Site, tensor: torch.Tensor, found: Layout, shape: Shape) -> torch.Tensor:
        if shape == found.shape:
            return tensor
        site.tally(site.fixup(self.requirement, "pad", math.prod(shape) * found.itemsize, found))
        order = found.order if len(shape) == 2 else tuple(range(len(shape)))
        with site.profiled("pad"):
            padded = tensor.new_empty_strided(shape, dense_strides(shape, order))
            fill(corner := _corner(padded, found.shape), layout_of(corner), tensor)
            for axis, (size, wanted) in enumerate(zip(found.shape, shape)):
                if wanted > size:
                    padded.narrow(axis, size, wanted - size).zero_()
        return padded


def _corner(tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    return tensor[tuple(map(slice, shape))]
