"""Let a region free its arguments as it runs. One region may be the whole backward of a model without attention."""

from __future__ import annotations

from thunder.core.trace import TraceCtx

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.symbols import with_lines
from thunder_contracts.state import TraceState


def hand_over_arguments(trace: TraceCtx, state: TraceState) -> TraceCtx:
    return with_lines(trace, _thunder.handing_over(trace.bound_symbols))
