"""Thunder hands backward only what its operators read, which fails for a gradient that ignores the incoming ones.

An empty batch has such a gradient, and so has an `autograd.Function` that returns what its forward computed. A fusion
of forward may make it, and it is then not saved. And a backward that reads no incoming gradient does not empty their
list, which Thunder asserts.
"""

from __future__ import annotations

from thunder.core.proxies import Proxy
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import autodiff as _autodiff
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts.analysis.plan import direction_of
from thunder_contracts.passes.state import TraceState


def complete_backward_arguments(trace: TraceCtx, state: TraceState) -> TraceCtx:
    if direction_of(trace) == "forward":
        backward = _compilation.pending_backward()
        unsaved = _unsaved_gradients(backward) if backward else []
        return _autodiff.also_saving(trace, unsaved) if unsaved else trace
    read = (arg.name for bsym in trace.bound_symbols for arg in bsym.flat_proxy_args)
    unsaved = _unsaved_gradients(trace)
    return _autodiff.unpacking_all(trace, unsaved) if unsaved or "cotangents" not in read else trace


def _unsaved_gradients(backward: TraceCtx) -> list[Proxy]:
    made = {output.name for bsym in backward.bound_symbols for output in bsym.flat_proxy_outs}
    return list({g.name: g for g in backward.bound_symbols[-1].flat_proxy_args if g.name not in made}.values())
