"""Decide which fix-ups a trace gets. This is a pure function of the trace and the contracts, and names no executor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from thunder.core.prims import PrimIDs
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol
from thunder.core.trace import TraceCtx, TraceTag

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.contract import Contract
from thunder_contracts.contracts.need import Need, UnmeetableError, cheapest_repair
from thunder_contracts.ir.proxies import static_shape, tensors_in
from thunder_contracts.ir.sizes import UndecidedError, varies
from thunder_contracts.ir.strides import Layout
from thunder_contracts.plan import messages
from thunder_contracts.plan.aliasing import Aliasing, Use
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.conditions import raise_if_refused, refusals_of
from thunder_contracts.plan.conversions import cast_outputs, moved_outputs
from thunder_contracts.plan.demands import Demand
from thunder_contracts.plan.hints import INCOMING_GRADIENT, SAVED
from thunder_contracts.plan.inference import Inference, Verdict, known_shape, row_major
from thunder_contracts.plan.scratch import Private, Scratch, are_scratch, held_tensors, private_inputs, scratch_of

Direction = Literal["forward", "backward"]


@dataclass(frozen=True)
class Edge:
    """One tensor on its way to one consumer that asks something of it."""

    call: Call
    demand: Demand
    verdict: Verdict
    layout: Layout | None


@dataclass(frozen=True, eq=False)
class Step:
    """A check and repair of one tensor. Later consumers with the same need use its result."""

    edge: Edge
    siblings: list[Step] = field(repr=False)
    """All steps, in order, that repair the same value. They take each other's copies."""


@dataclass(frozen=True)
class Relink:
    """An output that may be a view of a copy, and must become the same view of the original."""

    output: TensorProxy
    slots: tuple[int, ...]
    required: bool
    """Whether to refuse the call if no such view exists."""


@dataclass
class CallPlan:
    """Everything that happens around one call."""

    call: Call
    producers: list[str]
    edges: list[Edge] = field(default_factory=list)
    steps: dict[int, Step] = field(default_factory=dict)
    joint: bool = False
    """Whether the arguments depend on each other, and so are checked together instead of by `steps`."""
    checks_values: bool = False
    """Whether the call may have to be refused at run time."""
    saved_before_write: list[TensorProxy] = field(default_factory=list)
    """Tensors saved for backward, whose values the call's write may reach."""
    scratch: dict[int, Scratch] = field(default_factory=dict)
    owns: bool = False
    """Whether nothing else reads what the call may use as scratch."""
    awaited: list[int] = field(default_factory=list)
    """Slots whose copy on the host a GPU may go on using after the call has returned."""
    write_backs: list[int] = field(default_factory=list)
    relinks: list[Relink] = field(default_factory=list)
    reductions: list[tuple[TensorProxy, int]] = field(default_factory=list)
    """Gradients that may come out at the expanded shape of a slot, and must be summed to its own."""
    moved_outputs: list[tuple[TensorProxy, Demand]] = field(default_factory=list)
    """Outputs that may come out on the device that some argument needs, rather than where the trace has them."""
    cast_outputs: list[tuple[TensorProxy, Demand]] = field(default_factory=list)
    """Outputs that may come out in the dtype to which some argument is cast, rather than the one in the trace."""
    saved: dict[str, tuple[TensorProxy, int | None]] = field(default_factory=dict)
    """Saved tensors, each with its slot if it has a repair that backward may get instead."""


@dataclass(frozen=True)
class Plan:
    direction: Direction
    calls: list[CallPlan]
    aliasing: Aliasing
    symbolic: bool
    private_saved: list[tuple[TensorProxy, Private]]
    """The saved tensors that only backward will hold."""


def plan_trace(
    trace: TraceCtx,
    contract_of: Callable[[Symbol], Contract | None],
    *,
    symbolic: bool = False,
    layouts_may_change: bool = False,
    raises: bool = True,
) -> Plan:
    """Return the fix-ups for an executable trace.

    Args:
        trace: The trace.
        contract_of: The contract that covers a symbol.
        symbolic: Whether the trace serves many sizes and numbers.
        layouts_may_change: Whether a later transform may change layouts. Then each edge gets a guard of its own.
        raises: False leaves it to the guards to find what cannot be met, on real tensors.

    Raises:
        ContractError: If the trace alone shows that some contract cannot be met.
    """
    direction = direction_of(trace)
    calls = [
        Call(bsym, contract_of(bsym.sym), symbolic=symbolic)
        for bsym in trace.bound_symbols
        if bsym.sym.executor is not None
    ]
    returned = trace.bound_symbols[-1].args
    results, saved = list(tensors_in(returned[:1])), list(tensors_in(returned[1:]))
    aliasing = Aliasing(calls, results, saved, to_user=direction == "forward")
    planner = _Planner(direction, aliasing, Inference(dict(input_names(trace))), layouts_may_change, raises)
    owned = aliasing
    if any(call.destroyed or call.reusable or held_tensors([call]) for call in calls):
        private = private_inputs(trace) if direction == "backward" else {}
        owned = Aliasing(calls, [*results, *held_tensors(calls)], saved, to_user=False, private=private)
    planned = [planner.plan_call(index, call, scratch_of(call, owned.uses[index])) for index, call in enumerate(calls)]
    for each, uses in zip(planned, owned.uses):
        # Graphs that a later transform captures would bake in that a backward is the last.
        each.owns = bool(each.call.reusable) and not layouts_may_change and are_scratch(each.call.reusable, uses)
    kept = [(tensor, Private(id(owned.memory(tensor)))) for tensor in saved if owned.is_private(tensor)]
    return Plan(direction, planned, aliasing, symbolic, kept)


def direction_of(trace: TraceCtx) -> Direction:
    return "backward" if TraceTag.BACKWARD in trace.tags else "forward"


def input_names(trace: TraceCtx) -> Iterator[tuple[str, str]]:
    """Yield the name of each input, and how it enters the trace."""
    if TraceTag.BACKWARD not in trace.tags:
        yield from ((tensor.name, "input") for tensor in tensors_in((trace.args, trace.kwargs)))
    else:
        for bsym in trace.bound_symbols:
            if bsym.sym.id is PrimIDs.UNPACK_SEQUENCE:
                producer = INCOMING_GRADIENT if bsym.args[0].name == "cotangents" else SAVED
                yield from ((tensor.name, producer) for tensor in tensors_in(bsym.output))


class _Planner:
    def __init__(
        self, direction: Direction, aliasing: Aliasing, inference: Inference, layouts_may_change: bool, raises: bool
    ) -> None:
        self.raises = raises
        self.layouts_may_change = layouts_may_change
        self.direction = direction
        self.aliasing = aliasing
        self.inference = inference
        self.steps: dict[tuple[str, int], list[Step]] = defaultdict(list)

    def plan_call(self, index: int, call: Call, scratch: dict[int, Scratch]) -> CallPlan:
        uses = self.aliasing.uses[index]
        planned = CallPlan(call, [self.inference.facts(tensor).producer for tensor in call.tensors])
        planned.scratch = dict.fromkeys(scratch, Scratch()) if self.layouts_may_change else scratch
        if call.decided_late or (call.names_sizes and not self._proves_all(planned, uses)):
            planned.joint = True
            copied = expanded = list(range(len(call.tensors)))
        else:
            planned.edges = [
                Edge(
                    call,
                    demand,
                    self._judge(planned, demand, uses),
                    self.inference.facts(call.tensors[demand.slot]).layout,
                )
                for demand in call.demands
            ]
            open_edges = [edge for edge in planned.edges if edge.verdict is not Verdict.PROVEN]
            open_edges = [edge for edge in open_edges if not edge.demand.is_left_to_the_kernel]
            planned.joint = _are_coupled(planned.edges, open_edges, uses)
            if planned.joint:
                open_edges = planned.edges
            else:
                planned.steps = {edge.demand.slot: self._step(edge, uses[edge.demand.slot]) for edge in open_edges}
            copied = [edge.demand.slot for edge in open_edges if edge.demand.may_copy]
            expanded = [edge.demand.slot for edge in open_edges if edge.demand.need.shapes]
            if planned.joint and call.written:
                copied = list(range(len(call.tensors)))  # A tensor that is passed twice is repaired for both.
        if call.contract and (call.contract.refuses or call.contract.declines):
            if self.raises and not call.decided_late:
                raise_if_refused(call)
            planned.checks_values = call.decided_late or bool(refusals_of(call))
        if call.declares_own_writes:
            memories = {self.aliasing.memory(call.tensors[slot]) for slot in call.written}
            saved = {tensor.name: tensor for memory in memories for tensor in memory.saved}
            planned.saved_before_write = [saved[name] for name in sorted(saved) if self.inference.has_seen(saved[name])]
        planned.write_backs = [slot for slot in copied if slot in call.written and uses[slot].seen_later]
        planned.awaited = [slot for slot in copied if _may_be_read_from_the_gpu(call, slot)]
        kept = [slot for slot in copied if slot not in call.destroyed]
        planned.relinks = list(self._relinks(index, call, kept))
        changed = {*expanded, *(edge.demand.slot for edge in planned.edges if edge.demand.need.converts)}
        planned.saved = self._saved(index, call, [slot for slot in kept if slot not in changed])
        planned.moved_outputs = list(moved_outputs(call))
        planned.cast_outputs = list(cast_outputs(call))
        if self.direction == "backward":
            planned.reductions = [
                (promise.output, slot)
                for slot in expanded
                for promise in call.promises
                if static_shape(promise.output) == static_shape(call.tensors[slot])
            ]
        altered = [relink.output for relink in planned.relinks]
        altered += [output for output, _ in (*planned.reductions, *planned.moved_outputs, *planned.cast_outputs)]
        self.inference.visit(call, {*copied, *expanded}, {output.name for output in altered})
        return planned

    def _proves_all(self, planned: CallPlan, uses: list[Use]) -> bool:
        return all(self._judge(planned, demand, uses) is Verdict.PROVEN for demand in planned.call.demands)

    def _judge(self, planned: CallPlan, demand: Demand, uses: list[Use]) -> Verdict:
        try:
            return self._verdict(planned, demand, uses)
        except UndecidedError:
            return Verdict.UNKNOWN

    def _verdict(self, planned: CallPlan, demand: Demand, uses: list[Use]) -> Verdict:
        call, slot = planned.call, demand.slot
        if demand.is_left_to_the_kernel:
            is_known = self.inference.facts(call.tensors[slot]).layout and not self.layouts_may_change
            return Verdict.PROVEN if is_known else Verdict.UNKNOWN
        verdict, scratch = self._judge_layout(call, demand), planned.scratch.get(slot, Scratch(always=False))
        if scratch.always:
            return Verdict.BROKEN
        layouts = [self.inference.facts(call.tensors[other]).layout for other in (slot, *demand.matches)]
        strides = {layout and all(size >= 2 for size in layout.shape) and layout.strides for layout in layouts}
        unmatched = demand.matches and (len(strides) > 1 or not all(strides) or self.layouts_may_change)
        is_open = unmatched or not scratch.is_dead or any(uses[s].memory is uses[slot].memory for s in demand.apart)
        return Verdict.UNKNOWN if is_open and verdict is Verdict.PROVEN else verdict

    def _judge_layout(self, call: Call, demand: Demand) -> Verdict:
        tensor = call.tensors[demand.slot]
        if _thunder.is_distributed(tensor):
            return _judge_distributed(call, demand, self.raises)
        facts = self.inference.facts(tensor)
        shape = known_shape(call, tensor)
        if self.raises and not call.arguments.is_varying(tensor) and not demand.need.names_a_size:
            # What rules out only some layouts is no reason to refuse one that is guessed.
            layout = None if facts.layout and varies(facts.layout.strides) else facts.layout
            sure = demand.need if layout else replace(demand.need, never_copy=False, offset_limits=frozenset())
            try:
                cheapest_repair(sure, layout or row_major(tensor), demand.written)
            except UnmeetableError as reason:
                raise messages.unmeetable(call.arguments, demand.slot, demand.requirement, layout, reason) from None
        need = demand.need & Need(non_overlapping=True) if demand.written else demand.need
        for slot in demand.like:
            other = self.inference.facts(call.tensors[slot]).layout
            if other is None or other.shape != shape:
                return Verdict.UNKNOWN
            need &= Need(orders=frozenset({other.order}))
        verdict = facts.verdict(need, shape)
        return Verdict.UNKNOWN if self.layouts_may_change and verdict is Verdict.PROVEN and need != Need() else verdict

    def _step(self, edge: Edge, use: Use) -> Step:
        # What a writer is given changes, so nobody else may have it.
        siblings = [] if edge.demand.written or self.layouts_may_change else self.steps[use.value]
        for step in siblings:
            if step.edge.demand.need == edge.demand.need:
                return step
        siblings.append(Step(edge, siblings))
        return siblings[-1]

    def _saved(self, index: int, call: Call, copied: list[int]) -> dict[str, tuple[TensorProxy, int | None]]:
        slots = {call.tensors[slot].name: slot for slot in copied}
        saved = [tensor for slot in copied for tensor in self.aliasing.only_saved_after(index, call.tensors[slot])]
        if not any(tensor.name in slots for tensor in saved) or not all(map(self.inference.has_seen, saved)):
            return {}
        return {tensor.name: (tensor, slots.get(tensor.name)) for tensor in saved}

    def _relinks(self, index: int, call: Call, copied: list[int]) -> Iterator[Relink]:
        aliasing = self.aliasing
        for promise in call.promises:
            slots = tuple(slot for slot in promise.aliases if slot in copied and aliasing.uses[index][slot].seen_later)
            written = aliasing.may_be_written_after(index, promise.output)
            if slots and (written or aliasing.may_escape(promise.output)):
                # The user holds both ends, and may write to either after the call.
                held = aliasing.escapes(promise.output) and any(
                    aliasing.is_view_of_input(call.tensors[slot]) for slot in slots
                )
                yield Relink(promise.output, slots, required=written or held)


def _may_be_read_from_the_gpu(call: Call, slot: int) -> bool:
    need = Need() if call.decided_late else next((d.need for d in call.demands if d.slot == slot), Need())
    on_host = min(need.devices, default=call.tensors[slot].device.type) == "cpu"
    return on_host and (
        need.pinned or any(p.device.type == "cuda" for p in tensors_in((call.tensors, call.bsym.output)))
    )


def _judge_distributed(call: Call, demand: Demand, raises: bool) -> Verdict:
    if raises and demand.need != Need():
        reason = "It is a DTensor, whose strides and address are not those of its data. Pass its `to_local()`."
        raise messages.unmeetable(
            call.arguments, demand.slot, demand.requirement, f"shape {static_shape(call.tensors[demand.slot])}", reason
        )
    return Verdict.PROVEN


def _are_coupled(edges: list[Edge], open_edges: list[Edge], uses: list[Use]) -> bool:
    """Return whether repairing one argument of a call can break the contract, or split an alias, of another."""
    demands = [edge.demand for edge in edges]
    if open_edges and any(demand.like or demand.matches or demand.apart for demand in demands):
        return True
    if any(e.demand.destroyed or any(need.pinned for need in e.demand.need.options()) for e in open_edges):
        return True  # A layout does not show whether these are met.
    copied = {edge.demand.slot for edge in open_edges if edge.demand.may_copy}
    written = [edge.demand.slot for edge in edges if edge.demand.written]
    return any(
        other != slot and use.memory is uses[slot].memory and not copied.isdisjoint((slot, other))
        for slot in written
        for other, use in enumerate(uses)
    )
