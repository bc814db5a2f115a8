"""For which of a call's preferences a copy could be made without anyone noticing."""

from __future__ import annotations

from collections.abc import Iterator

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.need import Need
from thunder_contracts.ir.proxies import static_bytes
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.costs import SMALLEST_COPY
from thunder_contracts.plan.demands import Demand


def layout_preferences(call: Call) -> Iterator[tuple[Demand, Need]]:
    """Yield each preference for a layout that may get a copy, with what the call needs of the same tensor."""
    if not call.preferences or call.changed or _ties_layouts(call):
        return
    needs = {demand.slot: demand.need for demand in call.demands}
    for preference in call.preferences:
        tensor, needed = call.tensors[preference.slot], needs.get(preference.slot, Need())
        is_small = static_bytes(tensor) < SMALLEST_COPY and not call.arguments.is_varying(tensor)
        is_fixed = preference.slot in call.never_copied or needed.pinned or _thunder.is_distributed(tensor)
        if preference.need != Need() and not (is_small or is_fixed or needed.converts or needed.shapes):
            yield preference, needed


def _ties_layouts(call: Call) -> bool:
    """Return whether an argument's memory or strides decide those of another, or of a result, or must be eager's."""
    return any(d.like or d.matches or d.requirement.has("as_in_eager") for d in call.demands) or any(
        p.aliases or p.strides_of or p.given.has("dense_like") for p in call.promises
    )
