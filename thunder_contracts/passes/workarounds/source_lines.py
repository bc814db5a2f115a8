"""Thunder drops source lines in a gradient rule, and gives a call that an operator `replaces` the line before it."""

from __future__ import annotations

from thunder.core.symbol import Symbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts.ir.sources import tag_lines
from thunder_contracts.passes.state import TraceState


def note_lines_of_replacements() -> None:
    for function, replacement in _compilation.executor_lookasides().items():
        if isinstance(replacement, Symbol):
            _compilation.trace_instead(function, replacement)


def tag_origins(trace: TraceCtx, state: TraceState) -> TraceCtx:
    tag_lines(trace.bound_symbols)
    return trace
