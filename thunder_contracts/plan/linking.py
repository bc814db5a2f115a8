"""What a need comes to once the layouts of the other arguments are known."""

from __future__ import annotations

from collections.abc import Mapping

from thunder_contracts.contracts.need import Need, UnmeetableError
from thunder_contracts.ir.strides import Layout
from thunder_contracts.plan.demands import Demand
from thunder_contracts.plan.matching import common_strides


def linked_need(slot: int, demands: Mapping[int, Demand], layouts: Mapping[int, Layout], settled: set[int]) -> Need:
    """Return the need of one slot, with `dense_like` and `same_strides` turned into an order and strides.

    Args:
        slot: The tensor to repair next.
        demands: Those of the call, by slot.
        layouts: What each tensor has by now.
        settled: The slots that have been repaired already.

    Raises:
        UnmeetableError: If the tensors cannot be made to agree.
    """
    need = _ordered(demands[slot], layouts)
    group = [slot]
    for member in group:
        group += [other for other in demands[member].matches if other in layouts and other not in group]
    if len(group) == 1:
        return need
    group.sort(key=lambda member: (not demands[member].written, member))  # A copy of a target is also copied back.
    if done := settled.intersection(group):
        strides = layouts[min(done)].strides
    else:
        strides = common_strides([_ordered(demands[m], layouts) for m in group], [layouts[m] for m in group])
    return need & Need(strides=frozenset({strides}))


def _ordered(demand: Demand, layouts: Mapping[int, Layout]) -> Need:
    need = demand.need & Need(non_overlapping=demand.written and bool(demand.matches))
    ndim = max(map(len, need.shapes), default=len(layouts[demand.slot].shape))
    for name, other in zip(demand.requirement.args_of("dense_like") * len(demand.like), map(layouts.get, demand.like)):
        if other is None:
            continue
        if len(other.shape) != ndim:
            raise UnmeetableError(f"`{name}` has {len(other.shape)} axes, so their orders cannot be compared.")
        need &= Need(orders=frozenset({other.order}))
    return need
