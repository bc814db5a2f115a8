"""Whether what an operator `destroys` is still needed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from thunder.core.prims import PrimIDs
from thunder.core.proxies import TensorProxy
from thunder.core.trace import TraceCtx

from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.plan.aliasing import Use
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.conditions import may_hold


@dataclass(frozen=True)
class Scratch:
    """When one destroyed argument must be copied first.

    Attributes:
        always: The caller or a later call may read it.
        if_retained: Forward saved it, so it is needed again under `retain_graph`.
        if_overlapping: The other slots of the call that it may share elements with.
    """

    always: bool = True
    if_retained: bool = False
    if_overlapping: tuple[int, ...] = ()

    @property
    def is_dead(self) -> bool:
        return not (self.always or self.if_retained or self.if_overlapping)


def scratch_of(call: Call, uses: Sequence[Use]) -> dict[int, Scratch]:
    return {slot: _scratch(slot, uses) for slot in call.destroyed}


def are_scratch(slots: Collection[int], uses: Sequence[Use]) -> bool:
    """Return whether only a call reads these arguments from now on, unless backward runs again."""
    return not any((scratch := _scratch(slot, uses)).always or scratch.if_overlapping for slot in slots)


def _scratch(slot: int, uses: Sequence[Use]) -> Scratch:
    sharing = tuple(other for other, use in enumerate(uses) if other != slot and use.memory is uses[slot].memory)
    return Scratch(uses[slot].seen_later, uses[slot].is_saved_input, sharing)


@dataclass(frozen=True)
class Private:
    """The tag of a saved tensor that only backward holds. Those with equal tags may share memory.

    The two traces have nothing else in common than the proxies of what is saved.
    """

    memory: int


def private_inputs(backward: TraceCtx) -> dict[str, Private]:
    unpacked = (bsym.output for bsym in backward.bound_symbols if bsym.sym.id is PrimIDs.UNPACK_SEQUENCE)
    return {t.name: tag for t in tensors_in(list(unpacked)) for tag in t.tags if isinstance(tag, Private)}


def held_tensors(calls: Sequence[Call]) -> list[TensorProxy]:
    holding = (c for c in calls if c.contract and c.contract.holds_tensors and may_hold(c, c.contract.holds_tensors))
    return [tensor for call in holding for tensor in tensors_in((call.tensors, call.bsym.output))]
