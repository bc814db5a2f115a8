"""Thunder rounds to half precision between the parts of an operator, where torch's kernel stays in float32.

It differentiates part by part. A norm's gradient is a difference of two parts, and so may lose most of its digits.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import thunder.torch as ltorch
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx
from thunder.core.transforms import get_grad, put_grad, register_grad

from thunder_contracts._compat import autodiff as _autodiff
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.proxies import widened
from thunder_contracts.ir.symbols import replaced, substituted, with_lines
from thunder_contracts.passes.state import TraceState


def _widely(function: Callable[..., TensorProxy], a: TensorProxy, /, *args: Any, **kwargs: Any) -> TensorProxy:
    return ltorch.to(function(widened(a), *args, **kwargs), a.dtype)


def _activation(function: Callable[..., TensorProxy], a: TensorProxy, in_place: bool) -> TensorProxy:
    result = _widely(function, a)
    return ltorch.copy_(a, result) if in_place else result


def _silu_gradient(a: TensorProxy, in_place: bool) -> TensorProxy:
    result, wide = ltorch.silu(a), widened(a)
    sigmoid = ltorch.sigmoid(wide)
    put_grad(a, ltorch.to(widened(get_grad(result)) * sigmoid * (1 + wide * (1 - sigmoid)), a.dtype))
    return result


_silu = Symbol("silu", lambda a, in_place: ltorch.silu(a), id="thunder_contracts.silu")
"""Thunder differentiates `silu` by a rule and not by its parts, and that rule also rounds at each step."""
register_grad(_silu, _silu_gradient)

IN_FLOAT32: dict[Any, Callable[..., TensorProxy]] = {
    ltorch.batch_norm.id: partial(_widely, _thunder.batch_norm_of_any_dtypes),
    ltorch.group_norm.id: partial(_widely, ltorch.group_norm),
    ltorch.layer_norm.id: partial(_widely, ltorch.layer_norm),
    ltorch.gelu.id: partial(_widely, ltorch.gelu),
    ltorch.silu.id: partial(_activation, ltorch.silu),
}


def widen_parts(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Only the parts change, so an executor that takes the whole operator gets the call as it was written."""
    gradients = Gradients(trace)
    gradients.follow(trace.bound_symbols)

    def lines_for(bsym: BoundSymbol) -> list[BoundSymbol] | None:
        if bsym.sym.id not in IN_FLOAT32 or type(a := bsym.args[0]) is not TensorProxy or a.dtype.bytes != 2:
            return None
        if bsym.sym is ltorch.silu and not bsym.args[1] and not _autodiff.executor_grad_rule(bsym):
            return replaced(trace, bsym, _silu)
        return [_thunder.rebound(bsym, subsymbols=replaced(trace, bsym, IN_FLOAT32[bsym.sym.id]))]

    changed = (substituted([b], lines_for) if gradients.reach(b.output) else [b] for b in trace.bound_symbols)
    return with_lines(trace, (line for lines in changed for line in lines))
