"""Check, once Thunder has optimised a trace, that no read crossed a declared write."""

from __future__ import annotations

from collections import Counter

from thunder.core.prims import PrimIDs
from thunder.core.trace import TraceCtx, from_trace

from thunder_contracts.call import Call
from thunder_contracts.decomposition import is_fused_clone
from thunder_contracts.errors import ContractError
from thunder_contracts.plan import Plan
from thunder_contracts.writers import markers


def unshare_targets(trace: TraceCtx) -> TraceCtx:
    """Give a writer a clone of each target that Thunder may have merged with an equal tensor, or saves for backward."""
    if not any(bsym.sym == markers.write_target for bsym in trace.bound_symbols):
        return trace
    readers = Counter(
        proxy.name
        for bsym in trace.bound_symbols
        if bsym.sym.id is not PrimIDs.DEL
        for part in (bsym, *(bsym.subsymbols if bsym.sym.is_fusion else ()))
        for proxy in part.flat_proxy_args
    )
    elided = {
        part.output.name for bsym in trace.bound_symbols for part in bsym.subsymbols if is_fused_clone(bsym, part)
    }
    unshared = from_trace(trace)
    for bsym in trace.bound_symbols:
        if bsym.sym == markers.write_target and (readers[bsym.args[0].name] > 1 or bsym.args[0].name in elided):
            bsym = markers.unshare.bind(*bsym.args, output=bsym.output)
            bsym.header = "An operator writes to this tensor, and its earlier values are needed too"
        unshared.bound_symbols.append(bsym)
    return unshared


def check_order(plan: Plan) -> None:
    """Raise if a tensor is read, after a declared write, under a name that stands for its earlier values."""
    defined: dict[str, int] = {}
    written: dict[str, tuple[int, Call, int]] = {}
    for index, treatment in enumerate(plan.treatments):
        call = treatment.call
        for tensor in call.tensors if written and not call.only_renames else ():
            when, writer, slot = written.get(plan.aliasing.base(tensor), (-1, None, 0))
            if writer and defined.get(tensor.name, -1) < when:
                raise ContractError(
                    f"{writer}{writer.where} writes to `{writer.labels[slot]}`, but Thunder runs {call.bsym.sym.name}, "
                    "which needs the earlier values, after it. Pass it a clone."
                )
        defined.update((promise.output.name, index) for promise in call.promises)
        if call.declares_own_writes:
            written.update((plan.aliasing.base(call.tensors[slot]), (index, call, slot)) for slot in call.written)
