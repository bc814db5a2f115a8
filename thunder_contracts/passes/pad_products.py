"""Let matrix products run on padded operands. Sizes say where that could pay, and strides, at run time, if it does."""

from __future__ import annotations

from itertools import count, product

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.analysis.call import Call
from thunder_contracts.analysis.plan import CallPlan, direction_of
from thunder_contracts.ir.proxies import static_shape
from thunder_contracts.ir.symbols import bind, with_lines
from thunder_contracts.layout.costs import padding_for
from thunder_contracts.layout.strides import Layout, Shape, dense_strides
from thunder_contracts.passes.state import TraceState
from thunder_contracts.record import Site
from thunder_contracts.runtime.preferences import PaddedProduct


def pad_products(trace: TraceCtx, state: TraceState) -> TraceCtx:
    numbers = count()

    def padded(planned: CallPlan) -> BoundSymbol:
        call, bsym, requirement = planned.call, planned.call.bsym, planned.call.preferences[0].requirement
        places = (*enumerate(planned.producers), (0, bsym.sym.name))
        sites = [Site(call, slot, producer, direction_of(trace), for_speed=True) for slot, producer in places]
        function = PaddedProduct(_thunder.implementation_of(bsym), _is_transposed(call), requirement, sites)
        why = f"{bsym.sym.name} prefers its operands {requirement}"
        line = bind("padded", next(numbers), function, call.tensors, bsym.output, why, bsym)
        state.record.sites += sites
        state.record.sites_by_symbol[line.sym.name] = sites
        return line

    lines = {id(planned.call.bsym): padded(planned) for planned in state.plan(trace).calls if _may_pay(planned.call)}
    return with_lines(trace, (lines.get(id(bsym), bsym) for bsym in trace.bound_symbols))


def _is_transposed(call: Call) -> bool:
    return call.bsym.sym.name == "linear"


def _may_pay(call: Call) -> bool:
    multiples = [multiple for demand in call.preferences for multiple in demand.requirement.args_of("padded_to")]
    if not multiples or call.arguments.vary or any(map(_thunder.is_distributed, call.tensors)):
        return False
    shapes = list(map(static_shape, call.tensors))
    if len(shapes[0]) < 2 or len(shapes[1]) != 2 or shapes[2:] not in ([], [shapes[1][:1]]):
        return False

    def layouts(shape: Shape) -> list[Layout]:
        orders = [(0, 1), (1, 0)] if len(shape) == 2 else [tuple(range(len(shape)))]
        return [Layout(shape, dense_strides(shape, order), call.tensors[0].dtype.bytes) for order in orders]

    return any(padding_for(operands, _is_transposed(call), multiples[0]) for operands in product(*map(layouts, shapes)))
