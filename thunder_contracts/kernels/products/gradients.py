"""Pad the gradient of a padded product once, for both products that read it, and if possible as it is computed."""

from __future__ import annotations

from collections import Counter
from itertools import count

import thunder.torch as ltorch
from thunder.core import prims
from thunder.core.proxies import TensorProxy, variableify
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.core.transforms import get_grad, put_grad, register_grad

from thunder_contracts._compat import claiming as _claiming
from thunder_contracts._compat import execution as _execution
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.contract import Contract
from thunder_contracts.contracts.requirements import padded_to
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.liveness import free_after_last_use
from thunder_contracts.ir.primitives import solitary_outputs
from thunder_contracts.ir.proxies import static_shape
from thunder_contracts.ir.sizes import varies
from thunder_contracts.ir.strides import round_up
from thunder_contracts.ir.symbols import bind, executor, inherit, rewritten, with_bsyms
from thunder_contracts.kernels.products.operands import ZERO_PADDED, may_pay
from thunder_contracts.kernels.products.padded import padded_by_torch, row_padder
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.plan import CallPlan
from thunder_contracts.report.record import Site
from thunder_contracts.state import TraceState


def _padded_meta(gradient: TensorProxy, multiple: int) -> TensorProxy:
    return TensorProxy(like=gradient, shape=(*gradient.shape[:-1], round_up(gradient.shape[-1], multiple)))


_pad = executor.register_operator("contract_pad_gradient", meta=_padded_meta, fn=padded_by_torch)
_mark = executor.register_operator(
    "contract_padded_result", meta=lambda result, multiple: TensorProxy(like=result), fn=lambda result, multiple: result
)


def _gradient(result: TensorProxy, multiple: int) -> TensorProxy:
    marked = _mark(result, multiple)
    put_grad(result, ltorch.getitem(_pad(get_grad(marked), multiple), (..., slice(result.shape[-1]))))
    return marked


register_grad(_mark, _gradient)


def mark_padded_results(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Mark the result of each product that may be padded, so that autodiff pads its gradient.

    The product itself stays as it is, for other transforms to find, and its gradient keeps its shape.
    """
    gradients = Gradients.of(trace)

    def replacement(bsym: BoundSymbol) -> list[BoundSymbol]:
        multiple = _multiple_for(bsym, trace, state) if gradients.reach(bsym.output) else None
        if not multiple or varies(columns := _thunder.shape_of(bsym.output)[-1]) or not columns % multiple:
            return [bsym]
        product = bsym.from_bsym_swap_proxies({variableify(bsym.output): TensorProxy(like=bsym.output)})
        marked = _mark.bind(product.output, multiple, output=bsym.output)
        inherit([product, marked], bsym)
        return [product, marked]

    return rewritten(trace, replacement)


def _multiple_for(bsym: BoundSymbol, trace: TraceCtx, state: TraceState) -> int | None:
    for owner in state.executors:
        operator = getattr(owner.implmap.get(bsym.sym.id), "symbol", None)
        if operator and (found := state.contract_of(operator)) and found.prefers:
            multiple = may_pay(Call(bsym, found, symbolic=state.symbolic))
            if multiple and _claiming.claimant(bsym, state.executors, trace) == owner:
                return multiple
    return None


def pad_gradients(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Move each padding into the fusion or kernel that computes the gradient. Any other is a copy, and is reported."""
    calls, numbers = state.plan(trace).calls, count()
    reading = (bsym for bsym in trace.bound_symbols if bsym.sym.id is not prims.PrimIDs.DEL)
    readers, moved = Counter(proxy.name for bsym in reading for proxy in bsym.flat_proxy_args), set()
    makers = {p.output.name: planned.call.bsym for planned in calls for p in planned.call.promises if not p.aliases}
    replacements = {id(bsym): [bsym] for bsym in trace.bound_symbols}
    for planned in (planned for planned in calls if planned.call.bsym.sym.name == _pad.name):
        bsym, gradient = planned.call.bsym, planned.call.tensors[0]
        bsym.output.tags.add(ZERO_PADDED)
        maker = makers.get(gradient.name)
        contract, keeps = maker and state.contract_of(maker.sym), readers[gradient.name] > 1
        if fused := maker and _with_padding(replacements[id(maker)][0], contract, bsym, keeps):
            replacements[id(maker)], replacements[id(bsym)] = [fused], []
            moved.add(gradient.name)
        else:
            replacements[id(bsym)] = [_reported(planned, next(numbers), state)]
    bsyms = [new for old in trace.bound_symbols for new in replacements[id(old)]]
    return with_bsyms(trace, free_after_last_use(bsyms, moved))


def _with_padding(
    maker: BoundSymbol, contract: Contract | None, padding: BoundSymbol, keeps: bool
) -> BoundSymbol | None:
    gradient, padded = padding.args[0], padding.output
    if contract and contract.with_padding and not keeps:
        return contract.with_padding(maker, padded)
    widths = tuple((0, new - old, 0) for old, new in zip(static_shape(gradient), static_shape(padded)))
    pad = prims.pad.bind(gradient, 0.0, widths, output=padded)
    if not (maker.sym.is_fusion and maker.sym.executor.can_execute(pad) and gradient.name in solitary_outputs(maker)):
        return None
    outputs = [output for output in maker.output if keeps or output.name != gradient.name]
    return _execution.fused_again(_thunder.rebound(maker, output=[*outputs, padded]), [*maker.subsymbols, pad])


def _reported(planned: CallPlan, number: int, state: TraceState) -> BoundSymbol:
    bsym, site = planned.call.bsym, Site(planned.call, 0, planned.producers[0], "backward", for_speed=True)
    why = f"The products that follow prefer this gradient {padded_to(bsym.args[1])}"
    new = bind("padded_rows", number, row_padder(site), bsym.args, bsym.output, why, bsym)
    state.record.add_sites(new.sym.name, site)
    return new
