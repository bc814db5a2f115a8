"""Guard all arguments of a call at once, where the repair of one depends on another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from thunder.core.proxies import TensorProxy

from thunder_contracts.analysis import messages
from thunder_contracts.analysis.call import Call
from thunder_contracts.analysis.demands import Demand
from thunder_contracts.layout.need import Need, UnmeetableError, cheapest_repair
from thunder_contracts.record import Site
from thunder_contracts.requirements import NOTHING
from thunder_contracts.runtime.copy import is_copy, layout_of, overlap
from thunder_contracts.runtime.guard import carry_out, refuse, remember


class JointGuard:
    """Takes a value for each of `call.arguments.variables`, and returns a tensor for each of `call.tensors`."""

    def __init__(self, call: Call, sites: Sequence[Site]) -> None:
        self._call = call
        self._sites = sites
        self._is_tensor = [isinstance(variable, TensorProxy) for variable in call.arguments.variables]
        self._passing: dict[object, None] = {}

    def __call__(self, *values: Any) -> list[Any]:
        tensors = [value for value, is_tensor in zip(values, self._is_tensor) if is_tensor]
        present = {slot: tensor for slot, tensor in enumerate(tensors) if isinstance(tensor, torch.Tensor)}
        call = self._call.at_run_time(values)
        alignment = _widest_alignment(call)
        key = call, tuple((t.shape, t.stride(), t.data_ptr() % alignment) for t in present.values())
        for slot, tensor in present.items():
            self._sites[slot].latest, self._sites[slot].seen = None, (tensor.shape, tensor.stride())
        if key in self._passing:
            return tensors

        repaired, passes = list(tensors), True
        demands = [demand for demand in call.demands if demand.slot in present]
        for demand in demands:
            twins = _twins(demand.slot, demands, present)
            both = reduce(_merged, [other for other in demands if other.slot in twins], demand)
            result, met = self._repair(self._following(both, repaired), repaired[demand.slot], alignment)
            passes &= met
            for slot in twins:
                repaired[slot] = result
        self._refuse_cut_aliases(demands, present, repaired)
        if passes:
            remember(self._passing, key, None)
        return repaired

    def _repair(self, demand: Demand, tensor: torch.Tensor, alignment: int) -> tuple[torch.Tensor, bool]:
        """Return what the operator gets, and whether `tensor` met the demand as it was."""
        site, found = self._sites[demand.slot], layout_of(tensor, alignment)
        try:
            repair = cheapest_repair(demand.need, found, demand.written)
        except UnmeetableError as reason:
            refuse(site, demand, found, reason)
            return tensor, False
        return carry_out(site, demand, repair, tensor, found), repair is None

    def _following(self, demand: Demand, tensors: Sequence[Any]) -> Demand:
        """Return `demand` with each `dense_like` turned into the order that the other tensor has by now."""
        tensor = tensors[demand.slot]
        for slot in demand.like:
            if isinstance(other := tensors[slot], torch.Tensor):
                if other.ndim != max(map(len, demand.need.shapes), default=tensor.ndim):
                    reason = f"`{self._call.labels[slot]}` has {other.ndim} axes, so their orders cannot be compared."
                    raise messages.unmeetable(
                        self._call.arguments, demand.slot, demand.requirement, layout_of(tensor), reason
                    )
                demand = replace(demand, need=demand.need & Need(orders=frozenset({layout_of(other).order})))
        return demand

    def _refuse_cut_aliases(self, demands: list[Demand], present: dict[int, torch.Tensor], repaired: list[Any]) -> None:
        for demand in (demand for demand in demands if demand.written):
            target = present[demand.slot]
            for slot, other in present.items():
                parted = is_copy(repaired[demand.slot], target) or is_copy(repaired[slot], other)
                if parted and repaired[slot] is not repaired[demand.slot] and overlap(target, other):
                    reason = (
                        f"No fix-up is safe: it overlaps `{self._call.labels[slot]}`, with {layout_of(other)}, and a "
                        "copy of either would hide the write from the other. Pass a clone of one of them."
                    )
                    raise messages.unmeetable(self._call.arguments, demand.slot, NOTHING, layout_of(target), reason)


def _widest_alignment(call: Call) -> int:
    return max([demand.need.pointer_alignment for demand in call.demands], default=1)


def _twins(slot: int, demands: list[Demand], present: dict[int, torch.Tensor]) -> list[int]:
    """Return the slots that must get the same tensor as `slot`: if it is written, all that hold that very view."""

    def view(tensor: torch.Tensor) -> object:
        return tensor.device, tensor.dtype, tensor.data_ptr(), tensor.shape, tensor.stride()

    same = [other for other, tensor in present.items() if view(tensor) == view(present[slot])]
    return same if any(demand.written and demand.slot in same for demand in demands) else [slot]


def _merged(first: Demand, second: Demand) -> Demand:
    requirement, need = first.requirement & second.requirement, first.need & second.need
    return Demand(first.slot, requirement, need, first.written or second.written, first.like + second.like)
