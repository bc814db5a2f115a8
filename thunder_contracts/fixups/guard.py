"""Check one tensor against one need at run time, and repair it only if it fails."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import torch

from thunder_contracts.contracts.need import Need, Repair, UnmeetableError, cheapest_repair
from thunder_contracts.fixups.copy import apply, is_copy, layout_of
from thunder_contracts.ir.sizes import varies
from thunder_contracts.ir.strides import Layout
from thunder_contracts.plan import messages
from thunder_contracts.plan.call import REMEMBERED_LAYOUTS
from thunder_contracts.plan.demands import Demand
from thunder_contracts.report.record import Fixup, Site

T = TypeVar("T")


def make_guard(site: Site, demand: Demand, later: tuple[Need, ...] = ()) -> Callable[..., Any]:
    """Return the function that stands in the trace before a consumer.

    It takes the tensor, then what earlier guards made of it, and prefers one of those to a new copy.
    """
    alignment = demand.need.widest_alignment
    widest = max(need.widest_alignment for need in (demand.need, *later))
    proxy = site.call.tensors[site.slot]
    passing = _shared_layouts(demand.need, demand.written, proxy.dtype) if varies(proxy) else {}
    failing: dict[object, tuple[Repair, Fixup]] = {}

    def guard(tensor: Any, *spares: Any) -> Any:
        site.latest = None
        try:
            site.seen = key = tensor.shape, tensor.stride()
        except AttributeError:
            return tensor  # Some operators leave None, or an object of their own, behind a tensor proxy.
        if key in passing and not tensor.data_ptr() % alignment:
            return tensor

        case = key, tensor.data_ptr() % widest
        if (known := failing.get(case)) is None:
            found = layout_of(tensor, widest)
            try:
                repair = cheapest_repair(demand.need, found, demand.written, later)
            except UnmeetableError as reason:
                refuse(site, demand, found, reason)
                return tensor
            if repair is None:
                remember(passing, key, None)
                return tensor
            known = remember(failing, case, (repair, _due(site, demand, repair, found)))
        repair, due = known
        for spare in spares:
            if repair.kind == "copy" and _is_other_copy(spare, tensor, repair):
                instead = cheapest_repair(demand.need, layout_of(spare, widest))
                if instead is None or instead.kind == "view":
                    return carry_out(site, demand, instead, spare, layout_of(tensor, widest))
        return _applied(site, due, repair, tensor)

    return guard


@lru_cache(maxsize=256)
def _shared_layouts(need: Need, written: bool, dtype: object) -> dict[object, None]:
    """Return the layouts that have passed any such guard. At a new size, only the first layer then has to judge one."""
    return {}


def _is_other_copy(spare: torch.Tensor, tensor: torch.Tensor, repair: Repair) -> bool:
    return spare.device == tensor.device and spare.shape == repair.layout.shape and is_copy(spare, tensor)


def only_once(site: Site, guard: Callable[..., Any]) -> Callable[..., Any]:
    """Return a guard for a constant, which keeps its first result."""
    kept: list[Any] = []

    def constant(*tensors: Any) -> Any:
        site.latest = None
        if not kept:
            with torch.inference_mode(False), torch.no_grad():  # A later call may save it for backward.
                kept.append(guard(*tensors))
        return kept[0]

    return constant


def remember(known: dict[object, T], key: object, value: T, limit: int = REMEMBERED_LAYOUTS) -> T:
    if len(known) >= limit:
        known.clear()
    known[key] = value
    return value


def refuse(site: Site, demand: Demand, found: Layout, reason: UnmeetableError) -> None:
    site.refuse(messages.unmeetable(site.call.arguments, site.slot, demand.requirement, found, reason), found)


def carry_out(site: Site, demand: Demand, repair: Repair | None, tensor: torch.Tensor, found: Layout) -> torch.Tensor:
    if repair is None:
        return tensor
    return _applied(site, _due(site, demand, repair, found), repair, tensor)


def _applied(site: Site, due: Fixup, repair: Repair, tensor: torch.Tensor) -> torch.Tensor:
    if not site.note(due):
        return tensor
    with site.profiled(repair.kind):
        return apply(repair, tensor)


def _due(site: Site, demand: Demand, repair: Repair, found: Layout) -> Fixup:
    return site.fixup(demand.requirement, repair.kind, repair.bytes, found, demand.need)
