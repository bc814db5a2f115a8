"""Let matrix products run on padded operands. Sizes say where that could pay, and strides, at run time, if it does."""

from __future__ import annotations

from itertools import count

from thunder.core.prims import PrimIDs
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.liveness import free_after_last_use
from thunder_contracts.ir.primitives import primitives
from thunder_contracts.ir.proxies import static_shape, tensors_in
from thunder_contracts.ir.symbols import bind, with_bsyms
from thunder_contracts.kernels.products.costs import padding_may_pay
from thunder_contracts.kernels.products.padded import PaddedProduct
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.plan import CallPlan, Plan, direction_of
from thunder_contracts.report.record import Site
from thunder_contracts.state import TraceState

ZERO_PADDED = "its rows end in zeros"
"""The tag of a gradient that a product need not pad again."""


def pad_products(trace: TraceCtx, state: TraceState) -> TraceCtx:
    plan, numbers = state.plan(trace), count()
    memory = plan.aliasing.memory
    made = {proxy.name: index for index, p in enumerate(plan.calls) for proxy in p.call.bsym.flat_proxy_outs}

    zero_padded = [t for planned in plan.calls for t in tensors_in([planned.call.bsym.output]) if ZERO_PADDED in t.tags]

    def padded(index: int, planned: CallPlan) -> BoundSymbol:
        call, bsym, requirement = planned.call, planned.call.bsym, planned.call.preferences[0].requirement
        places = (*enumerate(planned.producers), (0, bsym.sym.name))
        sites = [Site(call, slot, producer, direction_of(trace), for_speed=True) for slot, producer in places]
        copies_result = not _may_have_gaps(bsym.output, index, plan)
        function = PaddedProduct(
            _thunder.implementation_of(bsym), _is_transposed(call), requirement, sites, copies_result
        )
        ready = [t for t in zero_padded if made[t.name] < index and memory(t) in map(memory, call.tensors)]
        why = f"{bsym.sym.name} prefers its operands {requirement}"
        kind = "padded" if copies_result else "uncut"
        new = bind(kind, next(numbers), function, [*call.tensors, *ready], bsym.output, why, bsym)
        state.record.add_sites(new.sym.name, *sites)
        return new

    replacements = {id(p.call.bsym): padded(index, p) for index, p in enumerate(plan.calls) if may_pay(p.call)}
    bsyms = [replacements.get(id(bsym), bsym) for bsym in trace.bound_symbols]
    return with_bsyms(trace, free_after_last_use(bsyms, {tensor.name for tensor in zero_padded}))


def _may_have_gaps(result: TensorProxy, index: int, plan: Plan) -> bool:
    """Return whether only views, and operators whose contracts take gaps between rows, will see a result.

    Who reads it in backward is not known yet, unless those that read it in forward vouch for that.
    """
    aliasing, later = plan.aliasing, (planned.call for planned in plan.calls[index + 1 :])
    if not aliasing.is_private(result) or aliasing.may_be_written_after(index, result):
        return False
    sharing = (call for call in later if aliasing.memory(result) in map(aliasing.memory, call.tensors))
    readers = [call for call in sharing if not call.only_renames]
    if aliasing.memory(result).saved:
        return {call.contract and call.contract.takes_gaps for call in readers} == {"in both passes"}
    return all(map(_takes_gaps, readers))


def _takes_gaps(call: Call) -> bool:
    only_views = all(promise.surely_aliases or promise.as_on_meta for promise in call.promises)
    if call.contract is None or not call.contract.builtin:
        return False
    return all(d.is_left_to_the_kernel for d in call.demands) and (bool(call.contract.takes_gaps) or only_views)


def _is_transposed(call: Call) -> bool:
    return any(prim.sym.id is PrimIDs.LINEAR for prim in primitives(call.bsym))


def may_pay(call: Call) -> int | None:
    """Return the multiple that `call` prefers, if padding to it pays for some layout of its operands."""
    multiples = [multiple for demand in call.preferences for multiple in demand.requirement.args_of("padded_to")]
    if not multiples or any(map(_thunder.is_distributed, call.tensors)):
        return None
    shapes = list(map(static_shape, call.tensors))
    pays = padding_may_pay(shapes, _is_transposed(call), multiples[0], call.tensors[0].dtype.bytes)
    return multiples[0] if pays else None
