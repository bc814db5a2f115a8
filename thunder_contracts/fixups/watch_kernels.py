"""Wrap each call of a contracted kernel in what must stand right around it, where no bound symbol can."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_iter
from thunder.core.symbol import BoundSymbol
from thunder.extend import get_always_executors

from thunder_contracts._compat import execution as _execution
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.fixups.lazy_bits import Resolving
from thunder_contracts.fixups.specialized import Specialized
from thunder_contracts.fixups.unfused import Fallback
from thunder_contracts.fixups.watch import Watch
from thunder_contracts.ir.symbols import kind_of
from thunder_contracts.ir.variables import unfused
from thunder_contracts.plan.plan import CallPlan, Direction, Plan
from thunder_contracts.report.record import Reroute, Site, Workaround
from thunder_contracts.state import TraceState


class Consumer(NamedTuple):
    """A planned call, its current bound symbol, and the site of each slot that its kernel guards by itself."""

    planned: CallPlan
    bsym: BoundSymbol
    sites: dict[int, Site]


def watched(
    bsyms: Sequence[BoundSymbol], consumers: Sequence[Consumer], plan: Plan, state: TraceState
) -> list[BoundSymbol]:
    """Return `bsyms` with the contracted kernels among `consumers` wrapped.

    torch's operators name their own errors, and resolve lazy bits.
    """
    by_name: dict[str, list[Consumer]] = defaultdict(list)
    for position, consumer in enumerate(consumers):
        bsym, contract = consumer.bsym, consumer.planned.call.contract
        if contract and (contract.correction or _is_foreign(bsym)) and _thunder.has_function(bsym):
            by_name[bsym.sym.name].append(consumer)
        if (
            contract
            and contract.correction
            and contract.correction.is_reported([c.bsym for c in consumers[position + 1 :]])
        ):
            state.workarounds.append(
                Workaround(bsym.sym.name, contract.correction.reason, consumer.planned.call.source)
            )
    lazy = _may_be_lazy(plan)
    replacements: dict[int, BoundSymbol] = {}
    for alike in by_name.values():
        kernel = state.function_of(alike[-1].bsym)  # As in Thunder, where the last function of a name wins.
        wrapped = [(each.bsym, _wrapped(kernel, each, lazy, plan.direction, state)) for each in alike]
        replacements.update(zip((id(each.bsym) for each in alike), _execution.with_own_functions(wrapped)))
    return [replacements.get(id(bsym), bsym) for bsym in bsyms]


def _is_foreign(bsym: BoundSymbol) -> bool:
    return not kind_of(bsym) and bsym.sym.executor not in get_always_executors()


def _wrapped(
    kernel: Callable[..., Any],
    consumer: Consumer,
    lazy: Collection[str],
    direction: Direction,
    state: TraceState,
) -> Callable[..., Any]:
    planned, call, record = consumer.planned, consumer.planned.call, state.record
    assert call.contract is not None
    if call.contract.correction and state.options.mode != "audit":
        kernel = partial(call.contract.correction.run, kernel)
    if not _is_foreign(call.bsym):
        return kernel
    name, executor = call.bsym.sym.name, call.contract.executor
    leaves = list(tree_iter((call.bsym.args, call.bsym.kwargs)))
    positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, TensorProxy)]

    def note_unfused(reason: str) -> None:
        if (reroute := Reroute(name, executor, "torch", reason, direction, call.source)) not in record.reroutes:
            record.reroutes.append(reroute)

    if isinstance(kernel, Specialized):
        guarded = {positions[slot]: site for slot, site in consumer.sites.items()}
        kernel = kernel.reporting(guarded, record.sites_by_symbol.setdefault(name, []), note_unfused)
    if call.contract.may_miscompile and state.options.mode != "audit":
        kernel = Fallback(kernel, call, partial(unfused, call.bsym), note_unfused)
    if state.options.verify or not call.bsym.sym.is_fusion:
        kernel = Watch(kernel, call, state.options.verify)
    if call.contract.reads_lazy_bits:
        return kernel
    sites = [
        (position, Site(call, slot, planned.producers[slot], direction, record.mode))
        for slot, position in enumerate(positions)
        if call.tensors[slot].name in lazy
    ]
    record.sites += (site for _, site in sites)
    is_flat = all(
        position < len(call.bsym.args) and call.bsym.args[position] is leaves[position] for position, _ in sites
    )
    return Resolving(kernel, sites, is_flat) if sites else kernel


def _may_be_lazy(plan: Plan) -> set[str]:
    """Return the tensors that may be conjugate or negative views: inputs, complex tensors, and their views."""
    tensors = [tensor for planned in plan.calls for tensor in planned.call.tensors if _thunder.is_inexact(tensor)]
    made = plan.aliasing.sources
    views = plan.aliasing.with_views(t.name for t in tensors if t.name not in made or dtypes.is_complex_dtype(t.dtype))
    return views & {tensor.name for tensor in tensors}
