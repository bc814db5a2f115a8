"""With nvFuser, Thunder's `replace_uniform` reads torch's generator on the host, which a CUDA graph cannot replay.

Only a compile option turns that off, and a transform has no supported way to ask for one.
"""

from __future__ import annotations

from thunder.core.trace import TraceCtx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts.passes.state import TraceState


def draw_on_the_device(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Have nvFuser draw from the generator in its kernels, unless the user has set that option."""
    _compilation.options().setdefault("disable_replace_uniform", True)
    return trace
