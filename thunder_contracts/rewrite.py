"""Turn a plan into a trace."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

from thunder.core import prims
from thunder.core.proxies import Proxy, TensorProxy, variableify
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceProvenance, from_trace, tracectx

from thunder_contracts import _compat
from thunder_contracts.fixups import results
from thunder_contracts.fixups.guard import make_guard
from thunder_contracts.fixups.joint import JointGuard
from thunder_contracts.inference import Verdict
from thunder_contracts.plan import Plan, Step, Treatment
from thunder_contracts.record import Record, Site
from thunder_contracts.symbols import bind


def rewrite(trace: TraceCtx, plan: Plan) -> TraceCtx:
    """Return `trace` with the plan's fix-ups in place, and their `Record` among its tags."""
    start = time.perf_counter()
    rewritten = from_trace(trace)
    rewriter = _Rewriter(plan)
    treatments = {id(treatment.call.bsym): treatment for treatment in plan.treatments}
    with tracectx(rewritten):
        for bsym in trace.bound_symbols:
            treatment = treatments.get(id(bsym))
            if treatment and (treatment.joint or treatment.steps):
                rewriter.treat(treatment)
            else:
                rewriter.bsyms.append(bsym)
        if rewriter.saved:
            ending = rewriter.bsyms.pop()
            rewriter.bsyms.append(ending.from_bsym(args=(ending.args[0], _renamed(ending.args[1], rewriter.saved))))
        rewritten.bound_symbols = _free_after_last_use(rewriter.bsyms, rewriter.touched)
    rewritten.tags.add(rewriter.record)
    rewritten.set_provenance(
        TraceProvenance(f"Contracts (took {1000 * (time.perf_counter() - start):.0f} milliseconds)")
    )
    return rewritten


class _Rewriter:
    def __init__(self, plan: Plan) -> None:
        self.direction = plan.direction
        self.bsyms: list[BoundSymbol] = []
        self.record = Record()
        self.touched: set[str] = set()
        """The names that fix-ups read or define."""
        self.saved: dict[str, TensorProxy] = {}
        """What backward gets in place of a saved tensor, by that tensor's name."""
        self._results: dict[Step, TensorProxy] = {}
        self._numbers = count()

    def treat(self, treatment: Treatment) -> None:
        call = treatment.call
        if treatment.joint:
            sites = {slot: self._site(treatment, slot) for slot in range(len(call.tensors))}
            repaired = self._guard_jointly(treatment, list(sites.values()))
        else:
            sites = {slot: self._site(treatment, slot) for slot in treatment.steps}
            repaired = list(call.tensors)
            for slot, step in treatment.steps.items():
                repaired[slot] = self._results[step] if step in self._results else self._guard(step, sites[slot])

        after: dict[str, list[tuple[str, Callable[..., Any], list[Proxy], str]]] = defaultdict(list)
        for link in treatment.relinks:
            pairs = [tensor for slot in link.slots for tensor in (call.tensors[slot], repaired[slot])]
            function = partial(results.relink, call, link.slots, link.required)
            after[link.output.name].append(("relink", function, pairs, "A view of a copy becomes one of the original"))
        for output, slot in treatment.reductions:
            reason = f"The gradient takes the shape that `{call.labels[slot]}` had before it was expanded"
            after[output.name].append(("sum_to", results.sum_to, [call.tensors[slot]], reason))
        outputs = [promise.output for promise in call.promises if promise.output.name in after]
        raw = {output.name: TensorProxy(like=output) for output in outputs}

        self.bsyms.append(_with_tensors(call.bsym, call.tensors, repaired, raw))
        for slot in treatment.write_backs:
            function = partial(results.write_back, self._site(treatment, slot), sites[slot])
            reason = f"{call.bsym.sym.name} writes to `{call.labels[slot]}`"
            self._emit("write_back", function, [call.tensors[slot], repaired[slot]], None, reason, call.bsym)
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

    def _site(self, treatment: Treatment, slot: int) -> Site:
        self.record.sites.append(Site(treatment.call, slot, treatment.producers[slot], self.direction))
        return self.record.sites[-1]

    def _guard(self, step: Step, site: Site) -> TensorProxy:
        call, demand = step.edge.call, step.edge.demand
        position = step.siblings.index(step)
        later = tuple(other.edge.demand.need for other in step.siblings[position + 1 :])
        spares = [self._results[other] for other in step.siblings[:position]]
        tensor = call.tensors[demand.slot]
        self._results[step] = result = TensorProxy(like=tensor, shape=min(demand.need.shapes, default=None))
        kind = "repair" if step.edge.verdict is Verdict.BROKEN else "guard"
        reason = f"{call.bsym.sym.name} {call.asks(demand.slot, demand.requirement)}"
        self._emit(kind, make_guard(site, demand, later), [tensor, *spares], result, reason, call.bsym)
        return result

    def _guard_jointly(self, treatment: Treatment, sites: list[Site]) -> list[TensorProxy]:
        call = treatment.call
        asked = [call.asks(edge.demand.slot, edge.demand.requirement) for edge in treatment.edges]
        reason = f"{call.bsym.sym.name} {', and '.join(asked) or 'has needs that depend on run-time values'}"
        shapes = {edge.demand.slot: min(edge.demand.need.shapes, default=None) for edge in treatment.edges}
        repaired = [TensorProxy(like=tensor, shape=shapes.get(slot)) for slot, tensor in enumerate(call.tensors)]
        self._emit("guard", JointGuard(call, sites), call.variables, repaired, reason, call.bsym)
        return repaired

    def _emit(
        self, kind: str, function: Callable[..., Any], args: Sequence[Proxy], output: Any, why: str, at: BoundSymbol
    ) -> None:
        bsym = bind(f"contract_{kind}{next(self._numbers)}", function, args, output, why, at)
        self.touched.update(proxy.name for proxy in (*bsym.flat_proxy_args, *bsym.flat_proxy_outs))
        self.bsyms.append(bsym)


def _renamed(tree: Any, tensors: dict[str, TensorProxy]) -> Any:
    return tree_map(lambda leaf: tensors.get(leaf.name, leaf) if isinstance(leaf, TensorProxy) else leaf, tree)


def _with_tensors(
    bsym: BoundSymbol, old: Sequence[TensorProxy], new: Sequence[TensorProxy], outputs: dict[str, TensorProxy]
) -> BoundSymbol:
    """Return `bsym` with a tensor for each slot, and some outputs renamed."""
    by_slot = iter(new)
    args, kwargs = tree_map(lambda a: next(by_slot) if isinstance(a, TensorProxy) else a, (bsym.args, bsym.kwargs))
    output = _renamed(bsym.output, outputs)
    swaps = {variableify(before): after for before, after in zip(old, new) if after is not before}
    swaps.update((variableify(o), outputs[o.name]) for o in bsym.flat_proxy_outs if o.name in outputs)
    subsymbols = [subsymbol.from_bsym_swap_proxies(swaps) for subsymbol in bsym.subsymbols]
    return _compat.rebound(bsym, args=args, kwargs=kwargs, output=output, subsymbols=subsymbols)


def _free_after_last_use(bsyms: list[BoundSymbol], names: set[str]) -> list[BoundSymbol]:
    """Delete each of `names` right after its last use, and leave every other `del` where it is.

    Thunder's own pass would move the unpacking of a backward trace, which `CUDAGraphTransform` finds by position.
    """
    live: set[str] = set()
    result = []
    for bsym in reversed(bsyms):
        proxies = {proxy.name: proxy for proxy in (*bsym.flat_proxy_outs, *bsym.flat_proxy_args)}
        if bsym.sym.id is prims.PrimIDs.DEL:
            if kept := [proxy for name, proxy in proxies.items() if name not in names]:
                result.append(bsym if len(kept) == len(proxies) else prims.python_del.bind(*kept, output=None))
            continue
        dead = [proxy for name, proxy in proxies.items() if name in names and name not in live]
        live.update(proxies)
        if dead and bsym.sym.id is not prims.PrimIDs.RETURN:
            result.append(prims.python_del.bind(*dead, output=None))
        result.append(bsym)
    return result[::-1]
