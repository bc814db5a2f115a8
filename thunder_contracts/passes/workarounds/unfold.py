"""Thunder gives `Tensor.unfold` the id of `torch.nn.functional.unfold`, and so runs im2col for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import thunder.torch as ltorch
import torch
from thunder.core.prims import PrimIDs
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.core.transforms import get_grad, put_grad, register_grad
from thunder.executors import torchex

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.primitives import at_any_depth
from thunder_contracts.ir.symbols import substituted, with_lines
from thunder_contracts.passes.state import TraceState


def _backward_meta(gradient: TensorProxy, shape: Sequence[int], *window: int) -> TensorProxy:
    return TensorProxy(like=gradient, shape=shape)


unfold = _thunder.operator(torchex.ex, "tensor_unfold", torch.Tensor.unfold, meta=ltorch.unfold.meta)
unfold_backward = _thunder.operator(
    torchex.ex, "tensor_unfold_backward", torch.ops.aten.unfold_backward, meta=_backward_meta
)


def _gradient(a: TensorProxy, *window: int) -> TensorProxy:
    result = unfold(a, *window)
    put_grad(a, unfold_backward(get_grad(result), tuple(a.shape), *window))
    return result


register_grad(unfold, _gradient)


def unfolds(trace: TraceCtx, state: TraceState) -> Iterator[BoundSymbol]:
    return (bsym for bsym in at_any_depth(trace.bound_symbols) if bsym.sym is ltorch.unfold)


def run_tensor_unfold(trace: TraceCtx, state: TraceState) -> TraceCtx:
    def lines_for(bsym: BoundSymbol) -> list[BoundSymbol] | None:
        if bsym.sym is not ltorch.unfold and bsym.sym.id is not PrimIDs.UNFOLD:
            return None
        return [_thunder.rebound(unfold.bind(*bsym.args, output=bsym.output), tags=set(bsym.tags))]

    return with_lines(trace, substituted(trace.bound_symbols, lines_for))
