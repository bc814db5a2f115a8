"""Thunder recomputes a checkpointed function without restoring the generator, so backward draws other numbers."""

from __future__ import annotations

from thunder.core.proxies import ProxyTag
from thunder.core.trace import TraceCtx

from thunder_contracts.ir.primitives import draws, primitives
from thunder_contracts.passes.state import TraceState


def save_random_draws(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Exempt what is random from recomputation."""
    for bsym in trace.bound_symbols:
        recomputed = [output for output in bsym.flat_proxy_outs if ProxyTag.RECOMPUTE_IN_BACKWARD in output.tags]
        if recomputed and any(map(draws, primitives(bsym))):
            for output in recomputed:
                output.tags.discard(ProxyTag.RECOMPUTE_IN_BACKWARD)
    return trace
