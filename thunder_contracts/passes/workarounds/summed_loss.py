"""Unless a loss is a mean, Thunder's `nll_loss_backward` makes its unused total weight in float64, on the host.

ATen refuses that on the CPU, and a CUDA graph cannot capture it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.symbols import with_lines
from thunder_contracts.passes.state import TraceState


def supply_total_weight(trace: TraceCtx, state: TraceState) -> TraceCtx:
    def supplied(bsym: BoundSymbol) -> BoundSymbol:
        if not bsym.sym.name.endswith("nll_loss_backward_impl"):
            return bsym
        return _thunder.with_implementation(bsym, partial(_backward, _thunder.implementation_of(bsym)))

    return with_lines(trace, map(supplied, trace.bound_symbols))


def _backward(function: Callable[..., torch.Tensor], gradient: torch.Tensor, *args: Any) -> torch.Tensor:
    *others, total_weight = args
    return function(gradient, *others, gradient.new_zeros(()) if total_weight is None else total_weight)
