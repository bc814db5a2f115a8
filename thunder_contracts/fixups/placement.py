"""Build a tensor on the device that needs it, rather than on the CPU, so that there is nothing to transfer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from thunder.core.devices import to_device
from thunder.core.proxies import NumberProxy, TensorProxy, variableify
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace, tracectx

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.torch_kinds import is_portable, is_reproducible, transfer_target
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.demands import Demand
from thunder_contracts.plan.inference import row_major
from thunder_contracts.plan.plan import CallPlan, Plan
from thunder_contracts.report.record import Site
from thunder_contracts.state import TraceState


@dataclass(eq=False)
class Chain:
    """Linked CPU tensors that the trace makes from nothing, with no random number among them."""

    calls: list[Call] = field(default_factory=list)
    tensors: set[str] = field(default_factory=set)
    wanted_on: set[str] = field(default_factory=set)
    """The devices that its other users need; "cpu" for one that takes it as it is."""
    transfers: list[Call] = field(default_factory=list)
    """The user's own calls of `.to`."""
    consumers: list[tuple[CallPlan, Demand]] = field(default_factory=list)
    """The calls whose contracts need it on another device."""
    constant: bool = True
    """Whether its values are the same on every call."""

    @property
    def destination(self) -> str | None:
        """The device to which the whole chain can move."""
        movable = len(self.wanted_on) == 1 and "cpu" not in self.wanted_on
        return min(self.wanted_on) if movable and all(is_portable(call.bsym) for call in self.calls) else None


def place_tensors(trace: TraceCtx, state: TraceState) -> TraceCtx:
    plan = state.plan(trace)
    chains = chains_of(trace, plan)
    state.constants = {name for chain in chains if chain.constant for name in chain.tensors}
    # Without graphs, a transfer that the user wrote is left as written.
    graphs = state.options.cuda_graphs is True or state.precedes_thunders_graphs
    movable = [chain for chain in chains if chain.destination and (chain.consumers or graphs)]
    for chain in movable:
        for planned, demand in chain.consumers:
            site = Site(planned.call, demand.slot, planned.producers[demand.slot], plan.direction)
            site.tally(site.fixup(demand.requirement, "build", 0, row_major(planned.call.tensors[demand.slot])))
            state.record.sites.append(site)
    return _moved(trace, plan, movable) if movable else trace


def chains_of(trace: TraceCtx, plan: Plan) -> list[Chain]:
    chains: dict[str, Chain] = {}

    def chain_of(tensor: TensorProxy) -> Chain | None:
        return chains.get(plan.aliasing.canonical(tensor).name)

    for planned in plan.calls:
        call = planned.call
        if call.only_renames:
            continue
        sources = [chain_of(tensor) for tensor in call.tensors]
        outputs = [promise.output for promise in call.promises]
        if outputs and all(sources) and all(o.device.type == "cpu" for o in outputs) and is_reproducible(call.bsym):
            chain = _merge(chains, [source for source in sources if source])
            chain.calls.append(call)
            chain.constant &= not any(isinstance(proxy, NumberProxy) for proxy in call.bsym.flat_proxy_args)
            chain.tensors.update(output.name for output in outputs)
            chains.update((output.name, chain) for output in outputs)
            continue
        demands = {edge.demand.slot: edge.demand for edge in planned.edges if edge.demand.need.devices}
        for slot, source in enumerate(sources):
            if source is None:
                continue
            if slot in demands:
                source.wanted_on |= demands[slot].need.devices
                source.consumers.append((planned, demands[slot]))
            elif target := transfer_target(call.bsym):
                source.wanted_on.add(target)
                source.transfers.append(call)
                continue
            else:
                source.wanted_on.add("cpu")
            # A view that leaves the chain can be written to, or returned, where the chain does not see it.
            views = [promise.output for promise in call.promises if slot in promise.aliases]
            if slot in call.written or any(plan.aliasing.may_be_written_after(-1, view) for view in views):
                source.constant = False
            if any(map(plan.aliasing.may_escape, views)):
                source.constant = False
    for chain in filter(None, map(chain_of, tensors_in(trace.bound_symbols[-1].args))):
        chain.wanted_on.add("cpu")
    return list(dict.fromkeys(chains.values()))


def _merge(chains: dict[str, Chain], sources: list[Chain]) -> Chain:
    merged = max(sources, key=lambda chain: len(chain.tensors), default=Chain())
    for chain in set(sources) - {merged}:
        merged.calls += chain.calls
        merged.tensors |= chain.tensors
        merged.wanted_on |= chain.wanted_on
        merged.transfers += chain.transfers
        merged.consumers += chain.consumers
        merged.constant &= chain.constant
        chains.update(dict.fromkeys(chain.tensors, merged))
    return merged


def _moved(trace: TraceCtx, plan: Plan, chains: list[Chain]) -> TraceCtx:
    """Return `trace` with each of `chains` built on its destination."""
    devices = {name: chain.destination for chain in chains for name in chain.tensors}
    destinations = {id(call.bsym): chain.destination for chain in chains for call in chain.calls}
    transfers = {id(call.bsym) for chain in chains for call in chain.transfers}
    moved, swaps = from_trace(trace), {}

    def bsyms() -> Iterator[BoundSymbol]:
        for bsym in trace.bound_symbols:
            for output in tensors_in(bsym.output):
                if device := devices.get(plan.aliasing.canonical(output).name):
                    swaps[variableify(output)] = TensorProxy(like=output, device=to_device(device))
            if not bsym.has_input(swaps) and id(bsym) not in destinations:
                yield bsym
                continue
            new = _thunder.swapped(bsym, swaps)
            if id(bsym) in destinations and "device" in new.kwargs:
                new.kwargs = {**new.kwargs, "device": torch.device(destinations[id(bsym)] or "")}
            elif id(bsym) in transfers:
                new.kwargs = {**new.kwargs, "copy": True}  # A transfer gave new memory, and so must this.
            yield new

    with tracectx(moved):
        moved.bound_symbols = list(bsyms())
    return moved
