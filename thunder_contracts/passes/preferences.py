"""Act on what contracts prefer. The sizes say where a copy could pay, and the strides, at run time, whether it does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from itertools import count, product

from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.analysis.plan import CallPlan, direction_of
from thunder_contracts.ir.proxies import static_shape
from thunder_contracts.ir.symbols import bind, with_lines, with_tensors
from thunder_contracts.layout import costs
from thunder_contracts.layout.need import Need
from thunder_contracts.layout.strides import Layout, dense_strides
from thunder_contracts.passes.state import TraceState
from thunder_contracts.record import Site
from thunder_contracts.runtime.preferences import PaddedProduct, prefer


def meet_preferences(trace: TraceCtx, state: TraceState) -> TraceCtx:
    calls = {id(planned.call.bsym): planned for planned in state.plan(trace).calls if _may_get_copies(planned)}
    numbers = count()

    def site(planned: CallPlan, slot: int) -> Site:
        return Site(planned.call, slot, planned.producers[slot], direction_of(trace), for_speed=True)

    def recorded(line: BoundSymbol, sites: list[Site]) -> BoundSymbol:
        state.record.sites += sites
        state.record.sites_by_symbol[line.sym.name] = sites
        return line

    def padded(planned: CallPlan) -> Iterator[BoundSymbol]:
        call, requirement = planned.call, planned.call.preferences[0].requirement
        bsym, transposed = call.bsym, call.bsym.sym.name == "linear"
        if call.arguments.vary or not _padding_may_pay(call.tensors, transposed, *requirement.args_of("padded_to")):
            yield bsym
            return
        sites = [site(planned, slot) for slot in (*range(len(call.tensors)), 0)]
        function = PaddedProduct(_thunder.implementation_of(bsym), transposed, requirement, sites)
        why = f"{bsym.sym.name} prefers its operands {requirement}"
        yield recorded(bind("padded", next(numbers), function, call.tensors, bsym.output, why, bsym), sites)

    def laid_out(planned: CallPlan) -> Iterator[BoundSymbol]:
        call, tensors = planned.call, list(planned.call.tensors)
        needs = {demand.slot: demand.need for demand in call.demands}
        for preference in call.preferences:
            slot, tensor, needed = preference.slot, tensors[preference.slot], needs.get(preference.slot, Need())
            size = math.prod(static_shape(tensor)) * tensor.dtype.bytes
            is_small = size < costs.SMALLEST_COPY and not call.arguments.is_varying(tensor)
            if not (is_small or slot in call.never_copied or needed.converts or needed.shapes):
                sites, tensors[slot] = [site(planned, slot)], TensorProxy(like=tensor)
                function = partial(prefer, sites[0], preference, needed)
                why = f"{call.bsym.sym.name} prefers `{call.labels[slot]}` to be {preference.requirement}"
                yield recorded(bind("prefer", next(numbers), function, [tensor], tensors[slot], why, call.bsym), sites)
        is_same = all(new is old for new, old in zip(tensors, call.tensors))
        yield call.bsym if is_same else with_tensors(call.bsym, call.tensors, tensors, {})

    def lines(bsym: BoundSymbol) -> Iterator[BoundSymbol]:
        if (planned := calls.get(id(bsym))) is None:
            return iter([bsym])
        return (padded if planned.call.preferences[0].requirement.has("padded_to") else laid_out)(planned)

    return with_lines(trace, (line for bsym in trace.bound_symbols for line in lines(bsym)))


def _may_get_copies(planned: CallPlan) -> bool:
    """Return whether the call prefers something, and nobody could tell a copy of an argument from the argument."""
    call = planned.call
    return (
        bool(call.preferences)
        and not call.changed
        and not any(promise.aliases for promise in call.promises)
        and not any(map(_thunder.is_distributed, call.tensors))
    )


def _padding_may_pay(tensors: list[TensorProxy], transposed: bool, multiple: int) -> bool:
    shapes = list(map(static_shape, tensors))
    if len(shapes[0]) < 2 or len(shapes[1]) != 2 or shapes[2:] not in ([], [shapes[1][:1]]):
        return False

    def layouts(shape: tuple[int, ...]) -> list[Layout]:
        orders = [(0, 1), (1, 0)] if len(shape) == 2 else [tuple(range(len(shape)))]
        return [Layout(shape, dense_strides(shape, order), tensors[0].dtype.bytes) for order in orders]

    return any(costs.padding_for(operands, transposed, multiple) for operands in product(*map(layouts, shapes)))
