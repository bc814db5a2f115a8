"""Check one tensor against one need at run time, and repair it only if it fails."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunder_contracts.call import Demand
from thunder_contracts.fixups.copy import apply, is_copy, layout_of
from thunder_contracts.layout import Layout
from thunder_contracts.need import Need, Repair, UnmeetableError, cheapest_repair
from thunder_contracts.record import Site

REMEMBERED_LAYOUTS = 32
"""How many passing layouts one guard knows by heart."""


def make_guard(site: Site, demand: Demand, later: tuple[Need, ...] = ()) -> Callable[..., Any]:
    """Return the function that stands in the trace before a consumer.

    It takes the tensor, then what earlier guards made of it, and prefers one of those to a new copy.
    """
    alignment = demand.need.pointer_alignment
    widest = max(need.pointer_alignment for need in (demand.need, *later))
    passing: set[object] = set()

    def guard(tensor: Any, *spares: Any) -> Any:
        site.latest = None
        try:
            site.seen = key = tensor.shape, tensor.stride()
        except AttributeError:
            return tensor  # Some operators leave None, or an object of their own, behind a tensor proxy.
        if key in passing and not tensor.data_ptr() % alignment:
            return tensor

        found = layout_of(tensor, widest)
        repair = choose(site, demand, found, later)
        if repair is None and site.latest is None:
            remember(passing, key)
        if repair is None:
            return tensor
        for spare in spares if repair.kind == "copy" else ():
            if spare.device == tensor.device and spare.shape == repair.layout.shape and is_copy(spare, tensor):
                instead = choose(site, demand, layout_of(spare, widest))
                if instead is None or instead.kind == "view":
                    return carry_out(site, demand, instead, spare, found)
        return carry_out(site, demand, repair, tensor, found)

    return guard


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


def remember(passing: set[object], key: object) -> None:
    if len(passing) >= REMEMBERED_LAYOUTS:
        passing.clear()
    passing.add(key)


def choose(site: Site, demand: Demand, found: Layout, later: tuple[Need, ...] = ()) -> Repair | None:
    try:
        return cheapest_repair(demand.need, found, demand.written, later)
    except UnmeetableError as reason:
        site.refuse(site.call.refusal(site.slot, demand.requirement, str(found), reason), found)
        return None


def carry_out(site: Site, demand: Demand, repair: Repair | None, tensor: torch.Tensor, found: Layout) -> torch.Tensor:
    if repair is None:
        return tensor
    due = site.fixup(demand.requirement, repair.kind, repair.bytes, found, demand.need)
    return apply(repair, tensor) if site.note(due) else tensor
