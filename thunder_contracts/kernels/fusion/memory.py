"""Let a region free its arguments as it runs. One region may be the whole backward of a model without attention."""

from __future__ import annotations

from thunder.core.trace import TraceCtx

from thunder_contracts._compat import execution as _execution
from thunder_contracts.ir.symbols import with_bsyms
from thunder_contracts.state import TraceState


def hand_over_arguments(trace: TraceCtx, state: TraceState) -> TraceCtx:
    return with_bsyms(trace, _execution.handing_over(trace.bound_symbols))
