"""Give a writer a clone of each target that Thunder may have merged with an equal tensor, or saves for backward."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial

from thunder.core.prims import PrimIDs
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts.fixups import results
from thunder_contracts.ir.primitives import is_fused_clone
from thunder_contracts.ir.symbols import bind, with_bsyms
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.hints import SAVED
from thunder_contracts.plan.plan import direction_of
from thunder_contracts.plan.views import Views
from thunder_contracts.report.record import Site
from thunder_contracts.semantics.writes import markers
from thunder_contracts.state import TraceState


def unshare_targets(trace: TraceCtx, state: TraceState) -> TraceCtx:
    bsyms = trace.bound_symbols
    if not any(bsym.sym == markers.write_target for bsym in bsyms):
        return trace
    readers = Counter(
        proxy.name
        for bsym in bsyms
        if bsym.sym.id is not PrimIDs.DEL
        for sub in (bsym, *(bsym.subsymbols if bsym.sym.is_fusion else ()))
        for proxy in sub.flat_proxy_args
    )
    elided = {sub.output.name for bsym in bsyms for sub in bsym.subsymbols if is_fused_clone(bsym, sub)}
    producers = {output.name: bsym.sym.name for bsym in bsyms for output in bsym.flat_proxy_outs}

    def unshared() -> Iterator[BoundSymbol]:
        for index, bsym in enumerate(bsyms):
            if bsym.sym == markers.write_target and (readers[bsym.args[0].name] > 1 or bsym.args[0].name in elided):
                writer, slot = _first_writer(bsyms[index:], state)
                producer = producers.get(bsym.args[0].name, SAVED)
                site = Site(writer, slot, producer, direction_of(trace), state.options.mode)
                why = "An operator writes to this tensor, and its earlier values are needed too"
                bsym = bind("unshare", index, partial(results.unshare, site), bsym.args[:1], bsym.output, why, bsym)
                state.record.add_sites(bsym.sym.name, site)
            yield bsym

    return with_bsyms(trace, unshared())


def _first_writer(bsyms: list[BoundSymbol], state: TraceState) -> tuple[Call, int]:
    """Return the call that writes to what the first of `bsyms` returns, or to a view of it, and the slot."""
    calls = [state.call(bsym) for bsym in bsyms[1:] if bsym.sym.executor is not None]
    views = Views(calls).with_views([bsyms[0].output.name])
    for call in (call for call in calls if call.declares_own_writes):
        if slots := [slot for slot in sorted(call.written) if call.tensors[slot].name in views]:
            return call, slots[0]
    return state.call(bsyms[0]), 0
