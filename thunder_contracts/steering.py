"""Have a producer write the layout that its consumer needs, so that the guard between them finds nothing to copy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from thunder.core import prims
from thunder.core.proxies import TensorProxy, variableify
from thunder.core.symbol import BoundSymbol, has_tags
from thunder.core.trace import TraceCtx, from_trace, tracectx
from thunder.extend import FusionExecutor

from thunder_contracts import _compat
from thunder_contracts.call import Call, Promise
from thunder_contracts.decomposition import permutation_of, solitary_outputs
from thunder_contracts.inference import Verdict
from thunder_contracts.layout import Order
from thunder_contracts.plan import Plan


@dataclass(frozen=True)
class Wish:
    """The axis order that would spare a consumer its copy."""

    order: Order
    exact: bool
    """False if any order with the same innermost axis would do."""


def wishes_of(plan: Plan) -> dict[str, Wish]:
    """Return, by name, the new tensors whose layout a consumer is waiting for. The first exact wish wins."""
    made: dict[str, tuple[Call, Promise]] = {}
    wishes: dict[str, Wish] = {}
    for treatment in plan.treatments:
        for edge in treatment.edges:
            need, tensor = edge.demand.need, treatment.call.tensors[edge.demand.slot]
            if edge.verdict is Verdict.PROVEN or need.shapes or tensor.ndim < 2 or not (need.orders or need.unit_axes):
                continue
            order = min(need.orders, default=tuple(sorted(range(tensor.ndim), key=need.unit_axes.__contains__)))
            while tensor.name in made:
                call, promise = made[tensor.name]
                if not promise.aliases:
                    if tensor.name not in wishes or (need.orders and not wishes[tensor.name].exact):
                        wishes[tensor.name] = Wish(order, exact=bool(need.orders))
                    break
                permutation = tuple(range(tensor.ndim)) if promise.same_tensor else permutation_of(call.bsym)
                if permutation is None:
                    break
                order, tensor = tuple(permutation[axis] for axis in order), call.tensors[promise.aliases[0]]
        made.update((promise.output.name, (treatment.call, promise)) for promise in treatment.call.promises)
    return wishes


def steer_fusions(trace: TraceCtx, wishes: Mapping[str, Wish]) -> TraceCtx:
    """Return `trace` with each fusion that can be told an output's order told so."""
    steered = from_trace(trace)
    with tracectx(steered):
        steered.bound_symbols = [_steered(bsym, wishes) if bsym.sym.is_fusion else bsym for bsym in trace.bound_symbols]
    return trace if all(new is old for new, old in zip(steered.bound_symbols, trace.bound_symbols)) else steered


def _steered(fusion: BoundSymbol, wishes: Mapping[str, Wish]) -> BoundSymbol:
    wanted = {output.name: wishes[output.name] for output in fusion.flat_proxy_outs if output.name in wishes}
    if not wanted or not isinstance(fusion.sym.executor, FusionExecutor):
        return fusion
    # An ordered output is new memory, which another output could no longer be a view of.
    wanted = {name: wanted[name] for name in wanted.keys() & solitary_outputs(fusion)}
    eager = _ordered(fusion, {name: wish for name, wish in wanted.items() if wish.exact})
    # Trying the fusion's own choice first means running it twice, once. That must have no effect.
    if all(wish.exact for wish in wanted.values()) or has_tags(fusion, {prims.OpTags.DONT_DCE, prims.OpTags.RANDOM_OP}):
        return eager
    innermost = {i: wanted[o.name].order[-1] for i, o in enumerate(fusion.output) if o.name in wanted}
    choices = (_compat.implementation_of(bsym) for bsym in (eager, _ordered(fusion, wanted)))
    return _compat.with_implementation(eager, _Switching(next(choices), next(choices), innermost))


def _ordered(fusion: BoundSymbol, wishes: Mapping[str, Wish]) -> BoundSymbol:
    """Return `fusion` with a `stride_order` at the end of each wished-for output."""
    outputs = [output for output in fusion.output if output.name in wishes]
    inner = {variableify(output): TensorProxy(like=output) for output in outputs}
    orderings = []
    for output in outputs:
        ranks = tuple(wishes[output.name].order[::-1].index(axis) for axis in range(output.ndim))
        orderings.append(prims.stride_order.bind(inner[variableify(output)], ranks, output=output))
    if not orderings or not all(map(fusion.sym.executor.can_execute, orderings)):
        return fusion
    return _compat.fused_again(
        fusion, [*(part.from_bsym_swap_proxies(inner) for part in fusion.subsymbols), *orderings]
    )


class _Switching:
    """A fusion that keeps its own layouts until one has the wrong innermost axis, and is steered from then on.

    A fusion mostly follows its inputs' order, which is the cheapest to write, but is unknown until it runs.
    """

    def __init__(self, free: Callable[..., Any], steered: Callable[..., Any], innermost: dict[int, int]) -> None:
        self._current, self._steered, self._innermost = free, steered, innermost

    def __call__(self, *args: Any) -> Any:
        fusion = self._current
        outputs = fusion(*args)
        if fusion is not self._steered:
            for position, axis in self._innermost.items():
                if outputs[position].stride(axis) > 1 and outputs[position].size(axis) > 1:
                    del outputs
                    self._current = self._steered
                    return self._steered(*args)
        return outputs

    def __getattr__(self, name: str) -> Any:
        """Let Thunder's tools for inspecting fusions see the one in use."""
        return getattr(self.__dict__.get("_current"), name)
