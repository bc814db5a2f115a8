"""Let a final trace hand a call to another version of itself, which can be built when a call first needs it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunder.core.prims import PrimIDs
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.symbols import executor, with_bsyms


def with_variants(trace: TraceCtx, kind: str, choose: Callable[..., Callable[..., Any] | None], why: str) -> TraceCtx:
    """Return `trace` with a first call that gives `choose` its arguments. A function that this returns runs instead."""
    bsyms = trace.bound_symbols
    start = next(index for index, bsym in enumerate(bsyms) if bsym.sym.id is not PrimIDs.UNPACK_TRIVIAL)
    name, listed = f"choose_{kind}", ", ".join(parameter for parameter, _ in trace.siginfo().args)
    code = [f"if variant_of_trace := {name}({listed}):", f"  return variant_of_trace({listed})"]
    choice = _thunder.operator(executor, name, choose, python_printer=lambda *printables: code).bind(output=None)
    choice.header = why
    return with_bsyms(trace, [*bsyms[:start], choice, *bsyms[start:]])
