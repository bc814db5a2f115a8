"""Guard all arguments of a call at once, where the repair of one depends on another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from thunder.core.proxies import TensorProxy

from thunder_contracts._compat import torch as _torch
from thunder_contracts.contracts.need import Need, UnmeetableError, cheapest_repair
from thunder_contracts.contracts.requirements import NOTHING
from thunder_contracts.fixups.copy import is_copy, layout_of, overlap
from thunder_contracts.fixups.guard import carry_out, refuse, remember
from thunder_contracts.plan import messages
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.demands import Demand
from thunder_contracts.plan.linking import linked_need
from thunder_contracts.plan.scratch import Scratch
from thunder_contracts.report.record import Site


class JointGuard:
    """Takes a value for each of `call.arguments.variables`, and returns a tensor for each of `call.tensors`."""

    def __init__(self, call: Call, sites: Sequence[Site], scratch: Mapping[int, Scratch]) -> None:
        self._call, self._sites, self._scratch = call, sites, scratch
        self._is_tensor = [isinstance(variable, TensorProxy) for variable in call.arguments.variables]
        self._passing: dict[object, list[Demand]] = {}
        """For each set of layouts that passes, the demands that ask for more than a layout shows."""

    def __call__(self, *values: Any) -> list[Any]:
        tensors = [value for value, is_tensor in zip(values, self._is_tensor) if is_tensor]
        present = {slot: tensor for slot, tensor in enumerate(tensors) if isinstance(tensor, torch.Tensor)}
        call = self._call.at_run_time(values)
        alignment = call.widest_alignment
        key = call, tuple((t.shape, t.stride(), t.data_ptr() % alignment) for t in present.values())
        for slot, tensor in present.items():
            self._sites[slot].latest, self._sites[slot].seen = None, (tensor.shape, tensor.stride())
        further = self._passing.get(key)
        if further == [] or (further and all(self._in_memory(d, call, tensors) is d for d in further)):
            return tensors

        repaired, passes, settled = list(tensors), True, set[int]()
        demands = {demand.slot: demand for demand in call.demands if demand.slot in present}
        for slot in list(demands):
            demands.update(
                (s, self._in_memory(demands[s], call, repaired))
                for s in (slot, *demands[slot].matches)
                if s in present and s not in settled
            )
            twins = _twins(slot, demands, present)
            demands[slot] = reduce(_merged, [demands[other] for other in twins if other in demands], demands[slot])
            layouts = {s: layout_of(repaired[s], alignment) for s in present}
            try:
                demand = replace(demands[slot], need=linked_need(slot, demands, layouts, settled))
                repair = cheapest_repair(demand.need, layouts[slot], demand.written)
            except UnmeetableError as reason:
                refuse(self._sites[slot], demands[slot], layouts[slot], reason)
                passes = False
                continue
            result = carry_out(self._sites[slot], demand, repair, repaired[slot], layouts[slot])
            passes &= repair is None
            settled.update(twins)
            for twin in twins:
                repaired[twin] = result
        self._refuse_split_aliases(demands, present, repaired)
        if passes:
            remember(self._passing, key, [d for d in call.demands if d.slot in present and _asks_about_memory(d)])
        return repaired

    def _in_memory(self, demand: Demand, call: Call, tensors: Sequence[Any]) -> Demand:
        """Return `demand`, or a stricter one if its tensor lies in memory that the call must not get."""
        if not _asks_about_memory(demand):
            return demand
        tensor, need = tensors[demand.slot], demand.need
        scratch = self._scratch.get(demand.slot, Scratch()) if demand.destroyed else Scratch(always=False)
        # Of two that must be apart, one that the call only reads is copied, if it may be.
        costs = {slot: (slot in call.never_copied, slot in call.written) for slot in (demand.slot, *demand.apart)}
        others = [
            tensors[s] for s in (*scratch.if_overlapping, *(s for s in demand.apart if costs[s] >= costs[demand.slot]))
        ]
        shared = any(isinstance(other, torch.Tensor) and overlap(tensor, other) for other in others)
        if shared or scratch.always or (scratch.if_retained and _torch.keeps_saved_tensors()):
            need = replace(need, new_memory=True)
        if any(option.pinned for option in need.options()) and tensor.numel() and not tensor.is_pinned():
            unpinned = tuple(option for option in need.options() if not option.pinned)
            need = (
                Need(choices=frozenset({unpinned}), new_memory=need.new_memory, never_copy=need.never_copy)
                if unpinned
                else replace(need, new_memory=True, pinned=True)
            )
        return demand if need is demand.need else replace(demand, need=need)

    def _refuse_split_aliases(
        self, demands: dict[int, Demand], present: dict[int, torch.Tensor], repaired: list[Any]
    ) -> None:
        for demand in (demand for demand in demands.values() if demand.written):
            target = present[demand.slot]
            for slot, other in present.items():
                if _is_kept_apart(demand, demands.get(slot)):
                    continue
                is_split = is_copy(repaired[demand.slot], target) or is_copy(repaired[slot], other)
                if is_split and repaired[slot] is not repaired[demand.slot] and overlap(target, other):
                    reason = (
                        f"No fix-up is safe: it overlaps `{self._call.labels[slot]}`, with {layout_of(other)}, and a "
                        "copy of either would hide the write from the other. Pass a clone of one of them."
                    )
                    raise messages.unmeetable(self._call.arguments, demand.slot, NOTHING, layout_of(target), reason)


def _asks_about_memory(demand: Demand) -> bool:
    return bool(demand.apart or demand.destroyed or any(option.pinned for option in demand.need.options()))


def _is_kept_apart(target: Demand, other: Demand | None) -> bool:
    """Return whether the contract wants `other` not to see a write to `target`."""
    return other is not None and not other.written and (other.destroyed or other.slot in target.apart)


def _twins(slot: int, demands: dict[int, Demand], present: dict[int, torch.Tensor]) -> list[int]:
    """Return the slots that must get the same tensor as `slot`: if it is written, all that hold that very view."""

    def view(tensor: torch.Tensor) -> object:
        return tensor.device, tensor.dtype, tensor.data_ptr(), tensor.shape, tensor.stride()

    same = [other for other, tensor in present.items() if view(tensor) == view(present[slot])]
    targets = [demands[other] for other in same if other in demands and demands[other].written]
    same = [other for other in same if not any(_is_kept_apart(target, demands.get(other)) for target in targets)]
    return same if targets and slot in same and not set(same) & set(targets[0].apart) else [slot]


def _merged(first: Demand, second: Demand) -> Demand:
    both = {"requirement": first.requirement & second.requirement, "need": first.need & second.need}
    return replace(first, **both, written=first.written or second.written, like=first.like + second.like)  # type: ignore[arg-type]
