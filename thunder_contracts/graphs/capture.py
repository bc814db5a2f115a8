"""Replace each captured group of a trace by one symbol."""

from __future__ import annotations

from collections.abc import Callable

from thunder.core.prims import PrimIDs
from thunder.core.proxies import AnyProxy, CollectionProxy, Proxy, ProxyTag
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace, tracectx
from torch.distributed import ProcessGroup

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.graphs.buffers import out_of_the_pool
from thunder_contracts.graphs.graph import Boundary
from thunder_contracts.graphs.large import activations, mark_saved_outside
from thunder_contracts.graphs.layers import Layers
from thunder_contracts.graphs.partition import Group, partition
from thunder_contracts.graphs.pool import Pools
from thunder_contracts.graphs.region import Region
from thunder_contracts.ir.liveness import free_after_last_use
from thunder_contracts.ir.primitives import free_proxies
from thunder_contracts.ir.proxies import static_bytes, tensors_in
from thunder_contracts.ir.symbols import bind
from thunder_contracts.plan.aliasing import Aliasing
from thunder_contracts.plan.costs import SMALLEST_COPY
from thunder_contracts.report.record import Cut
from thunder_contracts.state import TraceState


def with_graphs(trace: TraceCtx, state: TraceState, allows: Callable[[int], bool]) -> tuple[TraceCtx, list[Region]]:
    """Return `trace` with graphs, and its regions. Before a capture they ask `allows`, with the bytes to copy in."""
    plan, record = state.plan(trace), state.record
    *original, ending = trace.bound_symbols
    calls = [state.call(bsym) for bsym in original if not _unpacks(bsym) and bsym.sym.id is not PrimIDs.DEL]
    aliasing = Aliasing(calls, list(tensors_in(ending.args[:1])), list(tensors_in(ending.args[1:])), to_user=True)
    # Memory now orders the calls, so the symbols that only rename tensors can go, and tie nothing together.
    groups, reasons = partition([call for call in calls if not call.only_renames], aliasing, activations(trace))
    record.cuts += [
        Cut(call.bsym.sym.name, reason, plan.direction, call.source)
        for call, reason in reasons.items()
        if call.tensors or call.promises
    ]
    mark_saved_outside([call for group in groups if not group.device for call in group.calls], aliasing)
    if not any(group.device for group in groups):
        return trace, []

    def canonical(bsym: BoundSymbol) -> BoundSymbol:
        args, kwargs = tree_map(
            lambda a: aliasing.canonical(a) if isinstance(a, Proxy) else a, (bsym.args, bsym.kwargs)
        )
        return _thunder.rebound(bsym, args=args, kwargs=kwargs)

    bodies = [[canonical(call.bsym) for call in group.calls] for group in groups]
    ending = canonical(ending)
    last_reader = {
        p.name: index for index, body in enumerate([*bodies, [ending]]) for b in body for p in b.flat_proxy_args
    }
    saved = list(tensors_in(trace.args[0])) if plan.direction == "backward" else []
    alignment = max((edge.demand.need.widest_alignment for t in plan.calls for edge in t.edges), default=1)
    bsyms, regions = [bsym for bsym in original if _unpacks(bsym)], list[Region]()
    reuses_saved = plan.direction == "backward" and any(c.destroyed or c.bsym.kwargs.get("owns") for c in calls)
    for index, (group, body) in enumerate(zip(groups, bodies)):
        if group.device is None:
            bsyms += body
            continue
        inputs, made = free_proxies(body), {p.name: p for bsym in body for p in bsym.flat_proxy_outs}.values()
        outputs = [proxy for proxy in made if last_reader.get(proxy.name, index) > index]
        number = len(regions)
        small = [t for t in saved if last_reader.get(t.name, -1) > index and static_bytes(t) < SMALLEST_COPY]
        boundary = _boundary(group, inputs, outputs, aliasing, alignment, state.options.verify, reuses_saved)
        region = Region(
            f"contract_graph{number}",
            plan.direction,
            body,
            inputs,
            outputs,
            boundary,
            [record.sites_by_symbol.get(bsym.sym.name, []) for bsym in body],
            state.shared(Pools),
            state.shared(Layers),
            allows,
        )
        regions.append(region)
        record.graphs.append(region.counts)
        with tracectx(trace):
            box = AnyProxy(None)
        bsyms.append(bind("box", number, _boxed, inputs, box, "The graph alone then holds what it reads last", body[0]))
        if small and not any(each.device for each in groups[index + 1 :]):
            why = "So that the graph may reuse all that forward saved"
            bsyms.append(bind("unpooled", number, _unpooled, small, small, why, body[0]))
        why = f"One CUDA graph on {group.device}"
        bsyms.append(_thunder.rebound(bind("graph", number, region, [box], outputs, why, body[0]), subsymbols=body))

    captured = from_trace(trace)
    names = {p.name for bsym in bsyms for p in bsym.flat_proxy_outs if not isinstance(p, CollectionProxy)}
    captured.bound_symbols = free_after_last_use([*bsyms, ending], names)
    return captured, regions


def _boxed(*args: object) -> list[object]:
    return list(args)


def _unpooled(*tensors: object) -> list[object]:
    return list(map(out_of_the_pool, tensors))


def _unpacks(bsym: BoundSymbol) -> bool:
    """Return whether `bsym` is one of the bound symbols that take a trace's arguments apart."""
    return bsym.sym.id is PrimIDs.UNPACK_TRIVIAL or any(isinstance(p, CollectionProxy) for p in bsym.flat_proxy_args)


def _boundary(
    group: Group,
    inputs: list[Proxy],
    outputs: list[Proxy],
    aliasing: Aliasing,
    alignment: int,
    verify: bool,
    reuses_saved: bool,
) -> Boundary:
    changed = (call.tensors[slot].name for call in group.calls for slot in call.changed)
    written = aliasing.with_bases(changed)
    assert group.device is not None
    return Boundary(
        device=group.device,
        parameter=next((at for at, proxy in enumerate(inputs) if ProxyTag.STATIC_MEMORY_LOCATION in proxy.tags), None),
        written=frozenset(position for position, proxy in enumerate(inputs) if proxy.name in written),
        escaping=frozenset(position for position, proxy in enumerate(outputs) if aliasing.may_escape(proxy)),
        alignment=max(alignment, 16),
        # A further run would issue collectives that other ranks do not.
        verify=verify and not any(isinstance(a, ProcessGroup) for call in group.calls for a in call.bsym.flat_args),
        reuses_saved=reuses_saved,
    )
