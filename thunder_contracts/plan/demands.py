"""What a contract's needs ask of each tensor of one call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from thunder.core.dtypes import to_torch_dtype

from thunder_contracts.contracts.need import Need, UnmeetableError
from thunder_contracts.contracts.parsing import Needs
from thunder_contracts.contracts.requirements import (
    DEVICE_WORDS,
    NOTHING,
    Requirement,
    ShapeOf,
    disjoint_from,
    expendable,
    fixed_strides,
    same_strides,
)
from thunder_contracts.ir.proxies import static_value
from thunder_contracts.ir.sizes import is_size
from thunder_contracts.plan import messages
from thunder_contracts.plan.arguments import Arguments
from thunder_contracts.plan.devices import device_for


@dataclass(frozen=True)
class Demand:
    """What a call asks of one tensor."""

    slot: int
    requirement: Requirement
    need: Need
    written: bool
    like: tuple[int, ...] = ()
    """The slots whose axis order it must follow."""
    matches: tuple[int, ...] = ()
    """The slots whose strides it must have."""
    apart: tuple[int, ...] = ()
    """The slots with which it must share no element."""
    destroyed: bool = False

    @property
    def is_left_to_the_kernel(self) -> bool:
        return self.requirement == fixed_strides

    @property
    def may_copy(self) -> bool:
        linked = self.matches or self.apart
        return not self.need.never_copy and bool(linked or replace(self.need, shapes=frozenset()) != Need())


def demands_of(
    arguments: Arguments, needs: Needs, written: Collection[int], destroyed: Collection[int], uncopied: Collection[int]
) -> list[Demand]:
    """Return what is asked of each tensor, each after those whose order it follows."""
    asked = dict.fromkeys(sorted(written), NOTHING)
    for key, requirement in needs:
        if requirement.terms:
            for slot in arguments.slots(key):
                asked[slot] = asked.get(slot, NOTHING) & _in_reach(arguments, slot, requirement)
    asked.update({slot: asked.get(slot, NOTHING) & expendable for slot in destroyed})
    matches, apart = defaultdict(set), defaultdict(set)
    for slot, requirement in asked.items():
        for other in (other for key in requirement.args_of("same_strides") for other in arguments.partner(slot, key)):
            matches[slot].add(other)
            matches[other].add(slot)
        for other in {other for key in requirement.args_of("disjoint_from") for other in arguments.slots(key)} - {slot}:
            apart[slot].add(other)
            apart[other].add(slot)
    for word, links in ((same_strides, matches), (disjoint_from, apart)):  # Either of a pair may be the one to copy.
        for slot in (slot for slot in links if not asked.get(slot, NOTHING).has(word.__name__)):
            asked[slot] = asked.get(slot, NOTHING) & word(arguments.labels[min(links[slot])])
    waiting = []
    for slot in sorted(asked):
        demand = _demand(arguments, slot, asked, slot in written)
        linked: Any = {"matches": tuple(sorted(matches[slot])), "apart": tuple(sorted(apart[slot]))}
        need = replace(demand.need, never_copy=slot in uncopied)
        waiting.append(replace(demand, need=need, destroyed=slot in destroyed, **linked))
    ordered = []
    while waiting:
        unsettled = {demand.slot for demand in waiting}
        ordered.append(next((d for d in waiting if unsettled.isdisjoint(d.like)), waiting[0]))
        waiting.remove(ordered[-1])
    return ordered


def _in_reach(arguments: Arguments, slot: int, requirement: Requirement) -> Requirement:
    """Settle each choice that turns on a device, which the trace knows: stay if allowed, else take the first."""
    options = requirement.options()
    if not any(option.has(word) for option in options for word in (*DEVICE_WORDS, "pinned")):
        return requirement
    devices = [tensor.device.device_str() for tensor in arguments.tensors]
    reachable = []
    for option in options:
        with suppress(UnmeetableError):  # If that option is taken, `_demand` names the operator.
            if device_for(slot, {slot: option}, devices, arguments.slots) == devices[slot]:
                reachable.append(option)
    if len(reachable) < 2:
        return (reachable or options)[0]
    return reduce(or_, (Requirement(tuple(t for t in o.terms if t.word not in DEVICE_WORDS)) for o in reachable))


def _demand(arguments: Arguments, slot: int, asked: dict[int, Requirement], written: bool) -> Demand:
    requirement = asked[slot]
    like = tuple(s for key in requirement.args_of("dense_like") for s in arguments.partner(slot, key))
    try:
        need = requirement.resolve(arguments.tensors[slot].ndim, partial(_shape, arguments))
        if any(map(requirement.has, (*DEVICE_WORDS, "pinned"))):
            devices = [tensor.device.device_str() for tensor in arguments.tensors]
            target = device_for(slot, asked, devices, arguments.slots)
            need = replace(need, devices=frozenset({target} - {devices[slot]}))
        wanted = _dtypes_for(slot, arguments, asked) - {_dtype(arguments, slot)}
        need = replace(need, dtypes=frozenset((str(d).removeprefix("torch."), d.itemsize) for d in wanted))
    except UnmeetableError as reason:
        raise messages.unmeetable(arguments, slot, requirement, None, reason) from None
    return Demand(slot, requirement, need, written, like)


def _dtypes_for(slot: int, arguments: Arguments, asked: dict[int, Requirement]) -> set[torch.dtype]:
    """Follow `same_dtype` to the arguments that follow no other. Those that only follow each other are promoted."""
    linked, wanted = [slot], set()
    for current in linked:
        keys = asked.get(current, NOTHING).args_of("same_dtype")
        others = [other for key in keys for other in arguments.slots(key)[:1] if other != current]
        linked += [other for other in others if other not in linked]
        if not others:
            wanted.add(_dtype(arguments, current))
    if len(wanted) > 1:
        raise UnmeetableError(
            f"It cannot be each of {sorted(map(str, wanted))}. Cast the other arguments to one dtype."
        )
    return wanted or {reduce(torch.promote_types, (_dtype(arguments, other) for other in linked))}


def _dtype(arguments: Arguments, slot: int) -> torch.dtype:
    return to_torch_dtype(arguments.tensors[slot].dtype)


def _shape(arguments: Arguments, shape_of: ShapeOf) -> Sequence[int]:
    shape = arguments.evaluate(shape_of)
    if isinstance(shape, Sequence):
        sizes = tuple(size if is_size(size) else static_value(size) for size in shape)
        if all(isinstance(size, int) and size >= 0 for size in sizes):
            return sizes
    raise UnmeetableError(f"The function for its shape returned {shape!r}, not sizes. Correct the contract.")
