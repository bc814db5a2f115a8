"""Give a kernel the layout that it prefers, on the calls where that pays."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from thunder_contracts.contracts.need import Need, Repair
from thunder_contracts.fixups.copy import is_ordinary, layout_of
from thunder_contracts.fixups.guard import carry_out
from thunder_contracts.ir.strides import Layout
from thunder_contracts.plan.costs import repair_for_speed
from thunder_contracts.plan.demands import Demand
from thunder_contracts.report.record import Site

_LAYOUTS = 8
"""For how many layouts a call remembers what to do."""


def make_preference(site: Site, preference: Demand, needed: Need) -> Callable[[Any], Any]:
    """Return what copies a tensor where that pays. A copy meets what is `needed` too, as the tensor does by then."""
    both = preference.need & needed
    alignment = both.widest_alignment

    @lru_cache(_LAYOUTS)
    def repair_of(found: Layout) -> Repair | None:
        return repair_for_speed(preference.need, found) and repair_for_speed(both, found)

    def prefer(tensor: Any) -> Any:
        site.latest = None
        if not is_ordinary(tensor) or not (repair := repair_of(found := layout_of(tensor, alignment))):
            return tensor
        return carry_out(site, preference, repair, tensor, found)

    return prefer
