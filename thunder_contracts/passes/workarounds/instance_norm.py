"""Thunder's `instance_norm` updates a copy of the running statistics, and nvFuser cannot compile that."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import thunder.torch as ltorch
from thunder.core import prims
from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts.ir.primitives import at_any_depth
from thunder_contracts.ir.proxies import widened
from thunder_contracts.ir.symbols import replaced, substituted, with_lines
from thunder_contracts.passes.state import TraceState
from thunder_contracts.passes.writes.memory import has_write


def _updates(bsym: BoundSymbol) -> bool:
    return bsym.sym == ltorch.instance_norm and has_write(bsym)


def norms_with_statistics(trace: TraceCtx, state: TraceState) -> Iterator[BoundSymbol]:
    return filter(_updates, at_any_depth(trace.bound_symbols))


def update_running_statistics(trace: TraceCtx, state: TraceState) -> TraceCtx:
    def lines_for(bsym: BoundSymbol) -> list[BoundSymbol] | None:
        return replaced(trace, bsym, _instance_norm) if _updates(bsym) else None

    return with_lines(trace, substituted(trace.bound_symbols, lines_for))


def _instance_norm(
    a: TensorProxy,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> TensorProxy:
    result = ltorch.instance_norm(a, None, None, weight, bias, use_input_stats, momentum, eps)
    variance, mean = ltorch.var_mean(widened(a), tuple(range(2, a.ndim)))
    for running, seen in ((running_mean, mean), (running_var, variance)):
        if running is not None:
            new = ltorch.to(
                ltorch.add(ltorch.mul(running, 1 - momentum), ltorch.mean(seen, 0), alpha=momentum), running.dtype
            )
            new.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
            prims.copy_(new, running, grad_enabled=False)
    return result
