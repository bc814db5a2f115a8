"""Repairs that must be made before executors claim a trace, because afterwards there is no place for them."""

from __future__ import annotations

from collections.abc import Sequence

import thunder.torch as ltorch
from thunder.core.proxies import ProxyTag
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceProvenance, from_trace
from thunder.executors import torchex
from thunder.extend import Executor, FusionExecutor

from thunder_contracts import _compat
from thunder_contracts.call import static_shape
from thunder_contracts.decomposition import draws, primitives
from thunder_contracts.registry import declares_writes
from thunder_contracts.sources import line_of, tag_lines


def relax_fused_views(trace: TraceCtx, executors: Sequence[Executor]) -> TraceCtx:
    """Keep each `view` out of any fusion that would run it as it is, and so fail on another layout than eager's.

    It becomes a `reshape`, as it does under autodiff. If a write could tell the two apart, it goes to torch instead,
    where it gets a guard.
    """
    fusers = [executor for executor in executors if isinstance(executor, FusionExecutor)]

    def is_fused_view(bsym: BoundSymbol) -> bool:
        return bsym.sym in (ltorch.view, ltorch.view_as) and any(fuser.can_execute(bsym) for fuser in fusers)

    bsyms = trace.bound_symbols
    if not any(map(is_fused_view, bsyms)):
        return trace
    writes = any(map(_compat.is_in_place, bsyms)) or any(map(declares_writes, executors))
    to_torch = writes and not _compat.inputs_with_grad(trace)

    def relaxed(bsym: BoundSymbol) -> list[BoundSymbol]:
        if not is_fused_view(bsym) or not bsym.subsymbols:
            return [bsym]
        if to_torch:
            return [bsym.from_bsym(sym=torchex.ex.implmap[bsym.sym.id].symbol, subsymbols=())]
        return [part for subsymbol in bsym.subsymbols for part in relaxed(subsymbol)]

    result = from_trace(trace)
    result.bound_symbols = [part for bsym in bsyms for part in relaxed(bsym)]
    result.set_provenance(TraceProvenance("Contracts: views kept out of fusions"))
    return result


def expand_masks(trace: TraceCtx, executors: Sequence[Executor]) -> TraceCtx:
    """Give the memory-efficient kernel's mask four axes and the full batch, as a stride-0 view.

    Thunder hands that kernel any mask that broadcasts, and then refuses the others while it traces the call.
    """
    result = from_trace(trace)
    for bsym in trace.bound_symbols:
        if bsym.sym == ltorch.scaled_dot_product_attention and (mask := bsym.args[3]) is not None:
            query = bsym.args[0]
            fits = mask.ndim == 4 and static_shape(mask)[0] == static_shape(query)[0]
            if not fits and getattr(_compat.claimant(bsym, executors, trace), "name", None) == "sdpa":
                with _compat.recording(result) as views:
                    expanded = ltorch.expand(mask, query.shape[0], *(1, 1, 1, *mask.shape)[-3:])
                views[-1].header = "Memory-efficient attention needs a mask with four axes and the full batch"
                tag_lines(views, line_of(bsym))
                result.bound_symbols += views
                bsym = _compat.rebound(bsym, args=(*bsym.args[:3], expanded, *bsym.args[4:]))
        result.bound_symbols.append(bsym)
    result.set_provenance(TraceProvenance("Contracts: attention masks expanded"))
    return trace if len(result.bound_symbols) == len(trace.bound_symbols) else result


def save_random_draws(trace: TraceCtx) -> None:
    """Exempt what is random from activation checkpointing. Thunder would draw it anew for backward."""
    for bsym in trace.bound_symbols:
        recomputed = [output for output in bsym.flat_proxy_outs if ProxyTag.RECOMPUTE_IN_BACKWARD in output.tags]
        for output in recomputed if recomputed and any(map(draws, primitives(bsym))) else ():
            output.tags.discard(ProxyTag.RECOMPUTE_IN_BACKWARD)
