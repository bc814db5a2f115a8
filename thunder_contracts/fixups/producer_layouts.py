"""Have a producer write the layout that its consumer needs, so that the guard between them finds nothing to copy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from thunder.core import prims
from thunder.core.proxies import TensorProxy, variableify
from thunder.core.symbol import BoundSymbol, has_tags
from thunder.core.trace import TraceCtx
from thunder.extend import FusionExecutor

from thunder_contracts._compat import execution as _execution
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.fixups.specialized import Specialized
from thunder_contracts.fixups.wrapper import Wrapper
from thunder_contracts.ir.primitives import permutation_of, solitary_outputs
from thunder_contracts.ir.strides import Order
from thunder_contracts.ir.symbols import with_bsyms
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.inference import Verdict
from thunder_contracts.plan.plan import Plan
from thunder_contracts.plan.promises import Promise
from thunder_contracts.state import TraceState


@dataclass(frozen=True)
class PreferredOrder:
    """The axis order that would spare a consumer its copy."""

    order: Order
    exact: bool
    """False if any order with the same innermost axis would do."""


def preferred_orders(plan: Plan) -> dict[str, PreferredOrder]:
    """Return, by name, the new tensors whose layout a consumer is waiting for. The first exact order wins."""
    made: dict[str, tuple[Call, Promise]] = {}
    preferred: dict[str, PreferredOrder] = {}
    for planned in plan.calls:
        for edge in planned.edges:
            need, tensor = edge.demand.need, planned.call.tensors[edge.demand.slot]
            if edge.verdict is Verdict.PROVEN or need.shapes or tensor.ndim < 2 or not (need.orders or need.unit_axes):
                continue
            order = min(need.orders, default=tuple(sorted(range(tensor.ndim), key=need.unit_axes.__contains__)))
            while tensor.name in made:
                call, promise = made[tensor.name]
                if not promise.aliases:
                    if tensor.name not in preferred or (need.orders and not preferred[tensor.name].exact):
                        preferred[tensor.name] = PreferredOrder(order, exact=bool(need.orders))
                    break
                permutation = tuple(range(tensor.ndim)) if promise.same_tensor else permutation_of(call.bsym)
                if permutation is None:
                    break
                order, tensor = tuple(permutation[axis] for axis in order), call.tensors[promise.aliases[0]]
        made.update((promise.output.name, (planned.call, promise)) for promise in planned.call.promises)
    return preferred


def order_outputs(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Return `trace` with each fusion, and each operator whose contract allows it, told the orders that are wanted."""
    preferred = preferred_orders(state.plan(trace))
    exact = {name: each.order for name, each in preferred.items() if each.exact}
    read = {
        p.name for bsym in trace.bound_symbols if bsym.sym.id is not prims.PrimIDs.DEL for p in bsym.flat_proxy_args
    }

    def told(bsym: BoundSymbol) -> BoundSymbol:
        if (contract := state.contract_of(bsym.sym)) and contract.with_outputs:
            return contract.with_outputs(bsym, exact, read)
        return _told(bsym, preferred, state)

    return with_bsyms(trace, map(told, trace.bound_symbols))


def _told(fusion: BoundSymbol, preferred: Mapping[str, PreferredOrder], state: TraceState) -> BoundSymbol:
    wanted = {output.name: preferred[output.name] for output in fusion.flat_proxy_outs if output.name in preferred}
    if not wanted or not isinstance(fusion.sym.executor, FusionExecutor) or not fusion.subsymbols:
        return fusion
    # An ordered output is new memory, which another output could no longer be a view of.
    wanted = {name: wanted[name] for name in wanted.keys() & solitary_outputs(fusion)}
    if isinstance(_thunder.implementation_of(fusion), Specialized):  # It would compile twice, and prove nothing.
        return _ordered(fusion, wanted)
    exact = _ordered(fusion, {name: order for name, order in wanted.items() if order.exact})
    # Trying the fusion's own choice first means running it twice, once. That must have no effect.
    if all(order.exact for order in wanted.values()) or has_tags(
        fusion, {prims.OpTags.DONT_DCE, prims.OpTags.RANDOM_OP}
    ):
        return exact
    innermost = {i: wanted[o.name].order[-1] for i, o in enumerate(fusion.output) if o.name in wanted}
    choices = map(state.function_of, (exact, _ordered(fusion, wanted)))
    return _thunder.with_implementation(exact, _Switching(next(choices), next(choices), innermost))


def _ordered(fusion: BoundSymbol, preferred: Mapping[str, PreferredOrder]) -> BoundSymbol:
    """Return `fusion` with a `stride_order` at the end of each output in `preferred`."""
    outputs = [output for output in fusion.output if output.name in preferred]
    inner = {variableify(output): TensorProxy(like=output) for output in outputs}
    orderings = []
    for output in outputs:
        ranks = tuple(preferred[output.name].order[::-1].index(axis) for axis in range(output.ndim))
        orderings.append(prims.stride_order.bind(inner[variableify(output)], ranks, output=output))
    if not orderings or not all(map(fusion.sym.executor.can_execute, orderings)):
        return fusion
    return _execution.fused_again(
        fusion, [*(sub.from_bsym_swap_proxies(inner) for sub in fusion.subsymbols), *orderings]
    )


class _Switching(Wrapper):
    """A fusion that keeps its own layouts until one has the wrong innermost axis, and is told the order from then on.

    A fusion mostly follows its inputs' order, which is the cheapest to write, but is unknown until it runs.
    """

    def __init__(self, free: Callable[..., Any], ordered: Callable[..., Any], innermost: dict[int, int]) -> None:
        super().__init__(free)
        self._ordered, self._innermost = ordered, innermost

    def __call__(self, *args: Any) -> Any:
        fusion = self._kernel
        outputs = fusion(*args)
        if fusion is not self._ordered:
            for position, axis in self._innermost.items():
                if outputs[position].stride(axis) > 1 and outputs[position].size(axis) > 1:
                    del outputs
                    self._kernel = self._ordered
                    return self._ordered(*args)
        return outputs
