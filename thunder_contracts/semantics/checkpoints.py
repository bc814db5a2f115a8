"""Thunder recomputes a checkpointed function without restoring the generator, so backward draws other numbers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import thunder.torch as ltorch
from thunder.core.proxies import ProxyTag
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.primitives import at_any_depth, draws, primitives
from thunder_contracts.ir.symbols import with_bsyms
from thunder_contracts.state import TraceState


def inline_checkpoints(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Give Dynamo's checkpoints the form of `thunder.jit`'s, in which a tag says of each tensor that it is recomputed.

    Other passes then see inside them.
    """
    return with_bsyms(trace, _inlined(trace.bound_symbols))


def save_random_draws(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Exempt what is random from recomputation. Attention has by now set its seed apart, so the rest of it is not."""
    for sub in at_any_depth(filter(_draws_again, trace.bound_symbols)):
        for output in sub.flat_proxy_outs:
            output.tags.discard(ProxyTag.RECOMPUTE_IN_BACKWARD)
    return trace


def _inlined(bsyms: Sequence[BoundSymbol]) -> Iterator[BoundSymbol]:
    for bsym in bsyms:
        if bsym.sym != ltorch.checkpoint:
            yield bsym
            continue
        outer = {proxy.name for proxy in (*bsym.flat_proxy_args, *bsym.flat_proxy_outs)}
        for sub in _inlined(bsym.subsymbols):
            for output in sub.flat_proxy_outs:
                if output.name not in outer:
                    output.tags.add(ProxyTag.RECOMPUTE_IN_BACKWARD)
            if not _thunder.switches_a_mode(sub):
                yield sub


def _draws_again(bsym: BoundSymbol) -> bool:
    tagged = any(ProxyTag.RECOMPUTE_IN_BACKWARD in output.tags for output in bsym.flat_proxy_outs)
    return (tagged or bsym.sym == ltorch.checkpoint) and any(map(draws, primitives(bsym)))


def recomputed_draws(trace: TraceCtx, state: TraceState) -> Iterator[BoundSymbol]:
    return filter(_draws_again, trace.bound_symbols if _compilation.differentiates() else ())
