"""Wrap each call of a contracted kernel in what must stand right around it, where no line of a trace can."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_iter
from thunder.core.symbol import BoundSymbol
from thunder.extend import get_always_executors

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.analysis.plan import CallPlan, Direction, Plan
from thunder_contracts.ir.symbols import kind_of
from thunder_contracts.passes.state import TraceState
from thunder_contracts.record import Reroute, Site
from thunder_contracts.runtime.lazy_bits import Resolving
from thunder_contracts.runtime.unfused import Fallback
from thunder_contracts.runtime.watch import Watch


def watched(
    bsyms: Sequence[BoundSymbol], consumers: Sequence[tuple[CallPlan, BoundSymbol]], plan: Plan, state: TraceState
) -> list[BoundSymbol]:
    """Return `bsyms` with the contracted kernels among `consumers` wrapped. Each is a planned call and its line now.

    torch's operators name their own errors, and resolve lazy bits.
    """
    by_name: dict[str, list[tuple[CallPlan, BoundSymbol]]] = defaultdict(list)
    for planned, bsym in consumers:
        own = kind_of(bsym) or bsym.sym.executor in get_always_executors()
        if planned.call.contract and not own and _thunder.has_function(bsym):
            by_name[bsym.sym.name].append((planned, bsym))
    lazy = _may_be_lazy(plan)
    replacements: dict[int, BoundSymbol] = {}
    for pairs in by_name.values():
        kernel = state.function_of(pairs[-1][1])  # As in Thunder, where the last function of a name wins.
        wrapped = [(bsym, _wrapped(kernel, planned, lazy, plan.direction, state)) for planned, bsym in pairs]
        replacements.update(zip((id(bsym) for _, bsym in pairs), _thunder.with_own_functions(wrapped)))
    return [replacements.get(id(bsym), bsym) for bsym in bsyms]


def _wrapped(
    kernel: Callable[..., Any],
    planned: CallPlan,
    lazy: Callable[[TensorProxy], bool],
    direction: Direction,
    state: TraceState,
) -> Callable[..., Any]:
    call, record = planned.call, state.record
    assert call.contract is not None
    if call.contract.may_miscompile and state.options.mode != "audit":
        reroute = partial(
            Reroute, call.bsym.sym.name, call.contract.executor, "torch", direction=direction, source=call.source
        )
        unfused = partial(_thunder.unfused, call.bsym)
        kernel = Fallback(kernel, call, unfused, lambda reason: record.reroutes.append(reroute(reason)))
    if state.options.verify or not call.bsym.sym.is_fusion:
        kernel = Watch(kernel, call, state.options.verify)
    if call.contract.reads_lazy_bits:
        return kernel
    leaves = list(tree_iter((call.bsym.args, call.bsym.kwargs)))
    positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, TensorProxy)]
    sites = [
        (position, Site(call, slot, planned.producers[slot], direction, record.mode))
        for slot, position in enumerate(positions)
        if lazy(call.tensors[slot])
    ]
    record.sites += (site for _, site in sites)
    is_flat = all(
        position < len(call.bsym.args) and call.bsym.args[position] is leaves[position] for position, _ in sites
    )
    return Resolving(kernel, sites, is_flat) if sites else kernel


def _may_be_lazy(plan: Plan) -> Callable[[TensorProxy], bool]:
    """Return a test for tensors that may be conjugate or negative views: inputs, complex tensors, and their views."""
    plain: set[str] = set()

    def may_be_lazy(tensor: TensorProxy) -> bool:
        return tensor.name not in plain and _thunder.is_inexact(tensor)

    for call in (planned.call for planned in plan.calls):
        for promise in call.promises:
            is_complex = dtypes.is_complex_dtype(promise.output.dtype)
            if not is_complex and not any(may_be_lazy(call.tensors[slot]) for slot in promise.aliases):
                plain.add(promise.output.name)
    return may_be_lazy
