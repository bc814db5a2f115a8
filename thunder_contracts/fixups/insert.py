"""Turn a plan into a trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from thunder.core.devices import to_device
from thunder.core.dtypes import to_dtype, to_torch_dtype
from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace, tracectx
from thunder.extend import get_always_executors

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.need import Need
from thunder_contracts.contracts.requirements import NOTHING
from thunder_contracts.fixups import results
from thunder_contracts.fixups.guard import make_guard, only_once
from thunder_contracts.fixups.joint import JointGuard
from thunder_contracts.fixups.preferences import make_preference
from thunder_contracts.fixups.refusals import make_check
from thunder_contracts.fixups.watch_kernels import Consumer, watched
from thunder_contracts.ir.liveness import free_after_last_use
from thunder_contracts.ir.sources import new_origin
from thunder_contracts.ir.symbols import bind, renamed, with_tensors
from thunder_contracts.plan import messages
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.conditions import may_hold
from thunder_contracts.plan.demands import Demand
from thunder_contracts.plan.inference import Verdict
from thunder_contracts.plan.order import check_order
from thunder_contracts.plan.plan import CallPlan, Plan, Step
from thunder_contracts.plan.preferences import layout_preferences
from thunder_contracts.report.record import Operator, RecordedEdge, Site
from thunder_contracts.state import TraceState


def insert_fixups(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Return `trace` with the plan's fix-ups in place. The record gains their sites, and what stays unchecked."""
    plan, rewritten = state.plan(trace), from_trace(trace)
    rewriter = _Rewriter(plan, state)
    if state.options.mode != "audit":
        check_order(plan)
    if plan.direction == "forward":
        state.record.reroutes += state.reroutes.values()
        state.record.workarounds = state.workarounds  # Some are noted as the function runs.
    for tensor, tag in plan.private_saved:
        tensor.tags.add(tag)
    calls = {id(planned.call.bsym): planned for planned in plan.calls}
    with tracectx(rewritten):
        for bsym in trace.bound_symbols:
            if planned := calls.get(id(bsym)):
                rewriter.add_call(planned)
            else:
                rewriter.bsyms.append(bsym)
        rewriter.announce_writes()
        if rewriter.saved:
            ending = rewriter.bsyms.pop()
            rewriter.bsyms.append(ending.from_bsym(args=(ending.args[0], renamed(ending.args[1], rewriter.saved))))
        rewritten.bound_symbols = free_after_last_use(
            watched(rewriter.bsyms, rewriter.consumers, plan, state), rewriter.touched
        )
    return rewritten


class _Rewriter:
    def __init__(self, plan: Plan, state: TraceState) -> None:
        self._state = state
        self.direction = plan.direction
        self._is_constant = lambda tensor: plan.aliasing.canonical(tensor).name in state.constants
        self.bsyms: list[BoundSymbol] = []
        self.record = state.record
        self.touched: set[str] = set()
        """The names that fix-ups read or define."""
        self.saved: dict[str, TensorProxy] = {}
        """What backward gets in place of a saved tensor, by that tensor's name."""
        self._results: dict[Step, TensorProxy] = {}
        self._sites: dict[Step, Site] = {}
        self.consumers: list[Consumer] = []
        self._numbers = count()

    def add_call(self, planned: CallPlan) -> None:
        call = planned.call
        self._list_operator(call)
        if planned.checks_values:
            site = self._site(planned, 0)
            reason = f"{call.bsym.sym.name} refuses some values"
            self._emit("check", make_check(site, call), call.arguments.variables, None, reason, call.bsym, [site])
        sites, repaired = self._guard_arguments(planned)
        in_kernel = {
            d.slot: self._site(planned, d.slot) for d in (e.demand for e in planned.edges) if d.is_left_to_the_kernel
        }
        self._record_edges(planned, sites | in_kernel)
        preferences = list(layout_preferences(call)) if self._state.options.copies_for_speed else []
        if self.record.mode == "audit":
            consumer = call.bsym
            self.bsyms.append(consumer)
            for slot in planned.write_backs:
                note = partial(results.note_write_back, self._site(planned, slot), sites[slot])
                self._emit("write_back", note, [call.tensors[slot]], None, "Only recorded", call.bsym)
        elif sites or preferences or planned.moved_outputs or planned.saved_before_write:
            consumer = self._call_repaired(planned, sites, repaired, self._preferred(planned, preferences, repaired))
        elif call.contract and call.contract.converts_to is not None:
            site = self._site(planned, 0)
            function = partial(results.convert, site, call.contract.converts_to, _thunder.implementation_of(call.bsym))
            reason = f"{call.bsym.sym.name} copies `{call.labels[0]}`"
            self._emit("conversion", function, call.bsym.args, call.bsym.output, reason, call.bsym, [site])
            return
        else:
            consumer = self._told_of_scratch(planned, call.bsym)
            self.bsyms.append(consumer)
        self.consumers.append(Consumer(planned, consumer, in_kernel))

    def announce_writes(self) -> None:
        """Tell autograd of the writes that a fusion makes to raw memory. Done first, that stays outside CUDA graphs."""
        calls = (each.planned.call for each in self.consumers if each.bsym.sym.executor not in get_always_executors())
        writes = [(call.bsym, call.tensors[slot]) for call in calls for slot in call.written]
        if writes := [(bsym, tensor) for bsym, tensor in writes if tensor.name in self._state.updated_inputs]:
            writers, targets = zip(*writes)
            start = next(at for at, bsym in enumerate(self.bsyms) if bsym.sym.id is not PrimIDs.UNPACK_TRIVIAL)
            why = "A fusion is about to write to these"
            self.bsyms.insert(start, bind("announce", 0, results.announce, targets, None, why, writers[0]))

    def _list_operator(self, call: Call) -> None:
        symbol = call.bsym.sym
        entry = Operator(symbol.name, str(getattr(symbol.executor, "name", "")), self.direction, call.source)
        if call.contract is None or not may_hold(call, call.contract.considers):
            self.record.uncontracted.append(entry)
        elif call.contract.rebind:
            self.record.rebinds.append(entry)

    def _told_of_scratch(self, planned: CallPlan, bsym: BoundSymbol) -> BoundSymbol:
        """Return `bsym`, with `owns=True` if it may reuse its scratch. `verify` rereads a CUDA graph's arguments."""
        may_reuse = planned.owns and self._state.options.rebinds and not self._state.options.verify
        return _thunder.rebound(bsym, kwargs={**bsym.kwargs, "owns": True}) if may_reuse else bsym

    def _guard_arguments(self, planned: CallPlan) -> tuple[dict[int, Site], list[TensorProxy]]:
        """Return the site of each guarded slot, and what the operator gets in every slot."""
        if planned.joint:
            sites = {slot: self._site(planned, slot) for slot in range(len(planned.call.tensors))}
            return sites, self._guard_jointly(planned, list(sites.values()))
        sites, repaired = {}, list(planned.call.tensors)
        # Transfers come first, so that no CUDA graph's edge lies between a guard and its consumer.
        for slot, step in sorted(planned.steps.items(), key=lambda item: not item[1].edge.demand.need.devices):
            if step not in self._results:
                self._sites[step] = self._site(planned, slot)
                self._guard(step, self._sites[step])
            sites[slot], repaired[slot] = self._sites[step], self._results[step]
        return sites, repaired

    def _record_edges(self, planned: CallPlan, sites: dict[int, Site]) -> None:
        call = planned.call
        edges = {edge.demand.slot: edge for edge in planned.edges}
        for slot in sorted({*edges, *sites} if call.decided_late or call.names_sizes else edges):
            edge, site = edges.get(slot), Site(call, slot, planned.producers[slot], self.direction)
            verdict = "guarded" if edge is None or edge.verdict is Verdict.UNKNOWN else edge.verdict.value
            requirement, layout = (edge.demand.requirement, edge.layout) if edge else (NOTHING, None)
            recorded = RecordedEdge(site, new_origin(call.bsym), requirement, verdict, layout, sites.get(slot))
            self.record.edges.append(recorded)

    def _preferred(
        self, planned: CallPlan, preferences: list[tuple[Demand, Need]], repaired: list[TensorProxy]
    ) -> list[TensorProxy]:
        call, tensors = planned.call, list(repaired)
        for preference, needed in preferences:
            slot = preference.slot
            site = self._site(planned, slot, for_speed=True)
            tensors[slot] = TensorProxy(like=repaired[slot])
            function = make_preference(site, preference, needed)
            reason = f"{call.bsym.sym.name} prefers `{call.labels[slot]}` to be {preference.requirement}"
            self._emit("prefer", function, [repaired[slot]], tensors[slot], reason, call.bsym, [site])
        return tensors

    def _call_repaired(
        self, planned: CallPlan, sites: dict[int, Site], repaired: list[TensorProxy], preferred: list[TensorProxy]
    ) -> BoundSymbol:
        """Add the call on its repaired arguments, or the copies of those that it prefers, and what comes around it."""
        call = planned.call
        if planned.saved_before_write:
            self._snapshot(planned)

        after: dict[str, list[tuple[str, Callable[..., Any], list[Proxy], str]]] = defaultdict(list)
        for link in planned.relinks:
            pairs = [tensor for slot in link.slots for tensor in (call.tensors[slot], repaired[slot])]
            function = partial(results.relink, call, link.slots, link.required)
            after[link.output.name].append(("relink", function, pairs, "A view of a copy becomes one of the original"))
        for output, slot in planned.reductions:
            reason = f"The gradient takes the shape that `{call.labels[slot]}` had before it was expanded"
            after[output.name].append(("sum_to", results.sum_to, [call.tensors[slot], repaired[slot]], reason))
        for output, demand in planned.moved_outputs:
            site, device = self._site(planned, demand.slot), output.device.device_str()
            function = partial(results.restore_device, site, demand.requirement, device)
            after[output.name].append(("restore_device", function, [], f"The result belongs on {device}"))
        for output, demand in planned.cast_outputs:
            site, dtype = self._site(planned, demand.slot), to_torch_dtype(output.dtype)
            function = partial(results.restore_dtype, site, demand.requirement, dtype)
            after[output.name].append(("restore_dtype", function, [], f"The result must be {dtype}"))
        outputs = [promise.output for promise in call.promises if promise.output.name in after]
        raw = {output.name: TensorProxy(like=output) for output in outputs}

        consumer = self._told_of_scratch(planned, with_tensors(call.bsym, call.tensors, preferred, raw))
        self.bsyms.append(consumer)
        for slot in planned.awaited:
            reason = f"{call.bsym.sym.name} may read a pinned copy from the GPU"
            self._emit("await", results.await_kernel, [call.tensors[slot], repaired[slot]], None, reason, call.bsym)
        for slot in planned.write_backs:
            site = self._site(planned, slot)
            function = partial(results.write_back, site, sites[slot])
            reason = f"{call.bsym.sym.name} writes to `{call.labels[slot]}`"
            self._emit("write_back", function, [call.tensors[slot], repaired[slot]], None, reason, call.bsym, [site])
        for output in outputs:
            current = raw[output.name]
            for position, (kind, fix, extra, reason) in enumerate(after[output.name], 1):
                result = output if position == len(after[output.name]) else TensorProxy(like=output)
                self._emit(kind, fix, [current, *extra], result, reason, call.bsym)
                current = result
        if planned.saved:
            pairs = [t for old, slot in planned.saved.values() for t in (old, old if slot is None else repaired[slot])]
            kept = {name: TensorProxy(like=old) for name, (old, _) in planned.saved.items()}
            reason = "Backward gets the copies, where they take no more memory than what they replace"
            self._emit("save", results.choose_saved, pairs, list(kept.values()), reason, call.bsym)
            self.saved.update(kept)
        return consumer

    def _snapshot(self, planned: CallPlan) -> None:
        call = planned.call
        targets = [call.tensors[slot] for slot in sorted(call.written)]
        current = [self.saved.get(tensor.name, tensor) for tensor in planned.saved_before_write]
        kept = {tensor.name: TensorProxy(like=tensor) for tensor in planned.saved_before_write}
        site = self._site(planned, min(call.written))
        reason = f"Backward needs the values from before the write of {call.bsym.sym.name}"
        function = partial(results.snapshot, site, len(targets))
        self._emit("snapshot", function, [*targets, *current], list(kept.values()), reason, call.bsym, [site])
        self.saved.update(kept)

    def _site(self, planned: CallPlan, slot: int, for_speed: bool = False) -> Site:
        site = Site(planned.call, slot, planned.producers[slot], self.direction, self.record.mode, for_speed)
        self.record.sites.append(site)
        return site

    def _guard(self, step: Step, site: Site) -> None:
        call, demand = step.edge.call, step.edge.demand
        position = step.siblings.index(step)
        later = tuple(other.edge.demand.need for other in step.siblings[position + 1 :])
        earlier = [] if demand.need.converts else step.siblings[:position]
        spares = [self._results[other] for other in earlier if not other.edge.demand.need.converts]
        tensor = call.tensors[demand.slot]
        self._results[step] = result = _repaired(tensor, demand.need)
        guard = make_guard(site, demand, later)
        kind = "repair" if step.edge.verdict is Verdict.BROKEN else "guard"
        if demand.need.devices:
            kind, guard = ("constant", only_once(site, guard)) if self._is_constant(tensor) else ("transfer", guard)
        reason = f"{call.bsym.sym.name} {messages.asks(call.labels[demand.slot], demand.requirement)}"
        self._emit(kind, guard, [tensor, *spares], result, reason, call.bsym, [site])

    def _guard_jointly(self, planned: CallPlan, sites: list[Site]) -> list[TensorProxy]:
        call = planned.call
        asked = [messages.asks(call.labels[edge.demand.slot], edge.demand.requirement) for edge in planned.edges]
        reason = f"{call.bsym.sym.name} {', and '.join(asked) or 'has needs that depend on run-time values'}"
        needs = {edge.demand.slot: edge.demand.need for edge in planned.edges}
        repaired = [_repaired(tensor, needs.get(slot, Need())) for slot, tensor in enumerate(call.tensors)]
        kind = "transfer" if any(need.devices for need in needs.values()) else "guard"
        self._emit(
            kind, JointGuard(call, sites, planned.scratch), call.arguments.variables, repaired, reason, call.bsym, sites
        )
        return repaired

    def _emit(
        self,
        kind: str,
        function: Callable[..., Any],
        args: Sequence[Proxy],
        output: Any,
        why: str,
        at: BoundSymbol,
        sites: Sequence[Site] = (),
    ) -> None:
        bsym = bind(kind, next(self._numbers), function, args, output, why, at)
        self.record.sites_by_symbol[bsym.sym.name] = list(sites)
        self.touched.update(proxy.name for proxy in (*bsym.flat_proxy_args, *bsym.flat_proxy_outs))
        self.bsyms.append(bsym)


def _repaired(tensor: TensorProxy, need: Need) -> TensorProxy:
    device = to_device(min(need.devices)) if need.devices else None
    dtype = to_dtype(getattr(torch, min(need.dtypes)[0])) if need.dtypes else None
    return TensorProxy(like=tensor, shape=min(need.shapes, default=None), device=device, dtype=dtype)
