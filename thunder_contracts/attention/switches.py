"""Compile anew when torch's switches for attention kernels have changed, since they decide who runs a call."""

from __future__ import annotations

from functools import partial

import thunder.torch as ltorch
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.attention import Switches, current_switches
from thunder_contracts.ir.primitives import at_any_depth
from thunder_contracts.ir.symbols import bind
from thunder_contracts.passes.state import TraceState


def guard_switches(trace: TraceCtx, state: TraceState) -> TraceCtx:
    attentions = (bsym for bsym in at_any_depth(trace.bound_symbols) if bsym.sym == ltorch.scaled_dot_product_attention)
    if first := next((bsym for bsym in attentions if bsym.output.device.type == "cuda"), None):
        assert state.prologue is not None
        # Thunder's own passes over a prologue take no line without an input.
        anchor = next(output for bsym in state.prologue.bound_symbols for output in bsym.flat_proxy_outs)
        why = "The same kernels are allowed"
        check = bind("switches", 0, partial(_check, current_switches()), [anchor], None, why, first)
        state.prologue = _compilation.extended(state.prologue, [check])
    return trace


def _check(expected: Switches, anchor: object) -> None:
    """Thunder takes an error in a prologue for a miss of its cache."""
    if current_switches() != expected:
        raise ContractError(f"Attention was compiled under {expected}, and another thread has changed that.")
