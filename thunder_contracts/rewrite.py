"""Turn a plan into a trace."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import count
from typing import Any

from thunder.core.devices import to_device
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceProvenance, from_trace, tracectx

from thunder_contracts import _compat
from thunder_contracts.call import tensors_in
from thunder_contracts.fixups import results
from thunder_contracts.fixups.guard import make_guard, only_once
from thunder_contracts.fixups.joint import JointGuard
from thunder_contracts.fixups.refusals import make_check
from thunder_contracts.inference import Verdict
from thunder_contracts.liveness import free_after_last_use
from thunder_contracts.need import Need
from thunder_contracts.plan import Plan, Step, Treatment
from thunder_contracts.record import EdgeTag, Record, Site
from thunder_contracts.requirements import NOTHING
from thunder_contracts.symbols import bind, renamed, with_tensors
from thunder_contracts.watch import watched


def rewrite(
    trace: TraceCtx, plan: Plan, record: Record, constants: Collection[str] = (), verify: bool = False
) -> TraceCtx:
    """Return `trace` with the plan's fix-ups in place, and `record`, which gains their sites, among its tags.

    The tensors named in `constants` have the same values on every call, and are transferred only once. With
    `verify`, each kernel's promises are checked as it runs.
    """
    start = time.perf_counter()
    rewritten = from_trace(trace)
    rewriter = _Rewriter(plan, record, constants)
    treatments = {id(treatment.call.bsym): treatment for treatment in plan.treatments}
    with tracectx(rewritten):
        for bsym in trace.bound_symbols:
            if treatment := treatments.get(id(bsym)):
                rewriter.treat(treatment)
            else:
                rewriter.bsyms.append(bsym)
        if rewriter.saved:
            ending = rewriter.bsyms.pop()
            rewriter.bsyms.append(ending.from_bsym(args=(ending.args[0], renamed(ending.args[1], rewriter.saved))))
        rewritten.bound_symbols = free_after_last_use(
            watched(rewriter.bsyms, rewriter.consumers, verify), rewriter.touched
        )
    rewritten.tags.add(rewriter.record)
    rewritten.set_provenance(
        TraceProvenance(f"Contracts (took {1000 * (time.perf_counter() - start):.0f} milliseconds)")
    )
    return rewritten


class _Rewriter:
    def __init__(self, plan: Plan, record: Record, constants: Collection[str]) -> None:
        self.direction = plan.direction
        self._is_constant = lambda tensor: plan.aliasing.canonical(tensor).name in constants
        self.bsyms: list[BoundSymbol] = []
        self.record = record
        self.touched: set[str] = set()
        """The names that fix-ups read or define."""
        self.saved: dict[str, TensorProxy] = {}
        """What backward gets in place of a saved tensor, by that tensor's name."""
        self._results: dict[Step, TensorProxy] = {}
        self._sites: dict[Step, Site] = {}
        self.consumers: list[tuple[Treatment, BoundSymbol]] = []
        self._numbers = count()

    def treat(self, treatment: Treatment) -> None:
        call = treatment.call
        if treatment.checks_values:
            site = self._site(treatment, 0)
            reason = f"{call.bsym.sym.name} refuses some values"
            self._emit("check", make_check(site), call.variables, None, reason, call.bsym, [site])
        sites, repaired = self._guard_arguments(treatment)
        self._record_edges(treatment, sites)
        if self.record.mode == "audit":
            consumer = call.bsym
            self.bsyms.append(consumer)
            for slot in treatment.write_backs:
                note = partial(results.note_write_back, self._site(treatment, slot), sites[slot])
                self._emit("write_back", note, [call.tensors[slot]], None, "Only recorded", call.bsym)
        elif sites or treatment.strays or treatment.endangered:
            consumer = self._call_repaired(treatment, sites, repaired)
        else:
            consumer = call.bsym
            self.bsyms.append(consumer)
        self.consumers.append((treatment, consumer))

    def _guard_arguments(self, treatment: Treatment) -> tuple[dict[int, Site], list[TensorProxy]]:
        """Return the site of each guarded slot, and what the operator gets in every slot."""
        if treatment.joint:
            sites = {slot: self._site(treatment, slot) for slot in range(len(treatment.call.tensors))}
            return sites, self._guard_jointly(treatment, list(sites.values()))
        sites, repaired = {}, list(treatment.call.tensors)
        # Transfers come first, so that no CUDA graph's edge lies between a guard and its consumer.
        for slot, step in sorted(treatment.steps.items(), key=lambda item: not item[1].edge.demand.need.devices):
            if step not in self._results:
                self._sites[step] = self._site(treatment, slot)
                self._guard(step, self._sites[step])
            sites[slot], repaired[slot] = self._sites[step], self._results[step]
        return sites, repaired

    def _record_edges(self, treatment: Treatment, sites: dict[int, Site]) -> None:
        call = treatment.call
        edges = {edge.demand.slot: edge for edge in treatment.edges}
        for slot in sorted({*edges, *sites} if call.decided_late else edges):
            edge, site = edges.get(slot), Site(call, slot, treatment.producers[slot], self.direction)
            verdict = "guarded" if edge is None or edge.verdict is Verdict.UNKNOWN else edge.verdict.value
            tag = EdgeTag(
                site,
                edge.demand.requirement if edge else NOTHING,
                verdict,
                edge.layout if edge else None,
                sites.get(slot),
            )
            self.record.edges.append(tag)
            call.bsym.tags.add(tag)

    def _call_repaired(self, treatment: Treatment, sites: dict[int, Site], repaired: list[TensorProxy]) -> BoundSymbol:
        """Add the call on its repaired arguments, and what must come around it."""
        call = treatment.call
        if treatment.endangered:
            self._snapshot(treatment)

        after: dict[str, list[tuple[str, Callable[..., Any], list[Proxy], str]]] = defaultdict(list)
        for link in treatment.relinks:
            pairs = [tensor for slot in link.slots for tensor in (call.tensors[slot], repaired[slot])]
            function = partial(results.relink, call, link.slots, link.required)
            after[link.output.name].append(("relink", function, pairs, "A view of a copy becomes one of the original"))
        for output, slot in treatment.reductions:
            reason = f"The gradient takes the shape that `{call.labels[slot]}` had before it was expanded"
            after[output.name].append(("sum_to", results.sum_to, [call.tensors[slot]], reason))
        for output, demand in treatment.strays:
            site, home = self._site(treatment, demand.slot), output.device.device_str()
            function = partial(results.send_home, site, demand.requirement, home)
            after[output.name].append(("send_home", function, [], f"The result belongs on {home}"))
        outputs = [promise.output for promise in call.promises if promise.output.name in after]
        raw = {output.name: TensorProxy(like=output) for output in outputs}

        consumer = with_tensors(call.bsym, call.tensors, repaired, raw)
        self.bsyms.append(consumer)
        for slot in treatment.write_backs:
            site = self._site(treatment, slot)
            function = partial(results.write_back, site, sites[slot])
            reason = f"{call.bsym.sym.name} writes to `{call.labels[slot]}`"
            self._emit("write_back", function, [call.tensors[slot], repaired[slot]], None, reason, call.bsym, [site])
        for output in outputs:
            current = raw[output.name]
            for position, (kind, fix, extra, reason) in enumerate(after[output.name], 1):
                result = output if position == len(after[output.name]) else TensorProxy(like=output)
                self._emit(kind, fix, [current, *extra], result, reason, call.bsym)
                current = result
        if treatment.saved:
            pairs = [
                t for old, slot in treatment.saved.values() for t in (old, old if slot is None else repaired[slot])
            ]
            kept = {name: TensorProxy(like=old) for name, (old, _) in treatment.saved.items()}
            reason = "Backward gets the copies, where they take no more memory than what they replace"
            self._emit("save", results.choose_saved, pairs, list(kept.values()), reason, call.bsym)
            self.saved.update(kept)
        return consumer

    def _snapshot(self, treatment: Treatment) -> None:
        call = treatment.call
        targets = [call.tensors[slot] for slot in sorted(call.written)]
        current = [self.saved.get(tensor.name, tensor) for tensor in treatment.endangered]
        kept = {tensor.name: TensorProxy(like=tensor) for tensor in treatment.endangered}
        site = self._site(treatment, min(call.written))
        reason = f"Backward needs the values from before the write of {call.bsym.sym.name}"
        function = partial(results.snapshot, site, len(targets))
        self._emit("snapshot", function, [*targets, *current], list(kept.values()), reason, call.bsym, [site])
        self.saved.update(kept)

    def _site(self, treatment: Treatment, slot: int) -> Site:
        self.record.sites.append(
            Site(treatment.call, slot, treatment.producers[slot], self.direction, self.record.mode)
        )
        return self.record.sites[-1]

    def _guard(self, step: Step, site: Site) -> None:
        call, demand = step.edge.call, step.edge.demand
        position = step.siblings.index(step)
        later = tuple(other.edge.demand.need for other in step.siblings[position + 1 :])
        earlier = [] if demand.need.devices else step.siblings[:position]
        spares = [self._results[other] for other in earlier if not other.edge.demand.need.devices]
        tensor = call.tensors[demand.slot]
        self._results[step] = result = _repaired(tensor, demand.need)
        guard = make_guard(site, demand, later)
        kind = "repair" if step.edge.verdict is Verdict.BROKEN else "guard"
        if demand.need.devices:
            kind, guard = ("constant", only_once(site, guard)) if self._is_constant(tensor) else ("transfer", guard)
        reason = f"{call.bsym.sym.name} {call.asks(demand.slot, demand.requirement)}"
        self._emit(kind, guard, [tensor, *spares], result, reason, call.bsym, [site])

    def _guard_jointly(self, treatment: Treatment, sites: list[Site]) -> list[TensorProxy]:
        call = treatment.call
        asked = [call.asks(edge.demand.slot, edge.demand.requirement) for edge in treatment.edges]
        reason = f"{call.bsym.sym.name} {', and '.join(asked) or 'has needs that depend on run-time values'}"
        needs = {edge.demand.slot: edge.demand.need for edge in treatment.edges}
        repaired = [_repaired(tensor, needs.get(slot, Need())) for slot, tensor in enumerate(call.tensors)]
        kind = "transfer" if any(need.devices for need in needs.values()) else "guard"
        self._emit(kind, JointGuard(call, sites), call.variables, repaired, reason, call.bsym, sites)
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
        if len({tensor.device for tensor in tensors_in((args, output))}) > 1 or kind == "send_home":
            bsym = _compat.kept_out_of_thunders_graphs(bsym)
        self.record.sites_by_symbol[bsym.sym.name] = list(sites)
        self.touched.update(proxy.name for proxy in (*bsym.flat_proxy_args, *bsym.flat_proxy_outs))
        self.bsyms.append(bsym)


def _repaired(tensor: TensorProxy, need: Need) -> TensorProxy:
    device = to_device(min(need.devices)) if need.devices else None
    return TensorProxy(like=tensor, shape=min(need.shapes, default=None), device=device)
