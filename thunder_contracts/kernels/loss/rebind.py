"""Have a large cross-entropy read its half-precision logits where they lie, and not a float32 copy of them.

Backward reads them again. Eager lets the caller write to them before that, so this is done only where Inductor's
habits are asked for: through the backend, or with `inductor_ex`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import dtypes, prims
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.core.transforms import get_grad, put_grad, register_grad

from thunder_contracts._compat import autodiff as _autodiff
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.primitives import primitives
from thunder_contracts.ir.proxies import static_shape
from thunder_contracts.ir.symbols import executor, replaced, rewritten
from thunder_contracts.kernels.fusion.executor import InductorExecutor
from thunder_contracts.kernels.loss import functions as _loss
from thunder_contracts.semantics.writes.memory import has_write
from thunder_contracts.state import TraceState

MANY_LOGITS = 1 << 24
MANY_CLASSES = 1024
"""A loss with fewer of either is left as it is. Our kernels give each row a thread block or more."""

_CASTS = (prims.convert_element_type, ltorch.to, ltorch.to_float)
_RESHAPES = (ltorch.contiguous, ltorch.flatten, ltorch.reshape, ltorch.view)


def _forward_meta(
    logits: TensorProxy, labels: TensorProxy, ignored: int, reduction: str, dtype: torch.dtype
) -> tuple[TensorProxy, TensorProxy]:
    loss = TensorProxy(like=logits, shape=labels.shape if reduction == "none" else (), dtype=dtypes.to_dtype(dtype))
    return loss, TensorProxy(like=logits, shape=(*labels.shape, 4), dtype=dtypes.float32)


def _backward_meta(
    gradient: TensorProxy,
    logits: TensorProxy,
    labels: TensorProxy,
    table: TensorProxy,
    reduction: str,
    width: int,
    *,
    owns: bool = False,
) -> TensorProxy:
    return TensorProxy(like=logits, shape=(*logits.shape[:-1], width))


_forward = executor.register_operator("contract_loss", meta=_forward_meta, fn=_loss.forward)
_backward = executor.register_operator("contract_loss_backward", meta=_backward_meta, fn=_loss.backward)


def _gradient(logits: TensorProxy, labels: TensorProxy, ignored: int, reduction: str, dtype: torch.dtype) -> Any:
    loss, table = _forward(logits, labels, ignored, reduction, dtype)
    put_grad(logits, _backward(get_grad(loss), logits, labels, table, reduction, logits.shape[-1]))
    return loss, table


register_grad(_forward, _gradient)


def rebind_losses(trace: TraceCtx, state: TraceState) -> TraceCtx:
    is_asked_for = _compilation.is_for_the_backend() or any(isinstance(ex, InductorExecutor) for ex in state.executors)
    if not is_asked_for:
        return trace
    bsyms, gradients = trace.bound_symbols, Gradients.of(trace)

    positions = {id(bsym): position for position, bsym in enumerate(bsyms)}

    def replacement(bsym: BoundSymbol) -> list[BoundSymbol]:
        if bsym.sym == ltorch.cross_entropy and _is_large_and_plain(*bsym.args) and gradients.reach(bsym.output):
            logits = _source(bsym.args[0], bsyms[: positions[id(bsym)]], gradients)
            if logits.dtype in (dtypes.bfloat16, dtypes.float16) and not _autodiff.executor_grad_rule(bsym):
                return replaced(trace, bsym, partial(_rebound, logits))
        return [bsym]

    return rewritten(trace, replacement)


def _rebound(logits: TensorProxy, wide: TensorProxy, labels: TensorProxy, *options: Any) -> TensorProxy:
    _, _, ignored, _, reduction, _ = options
    return _forward(logits, labels, ignored, reduction, _thunder.to_torch(wide.dtype))[0]


def _is_large_and_plain(wide: TensorProxy, labels: TensorProxy, *options: Any) -> bool:
    (weight, _, _, _, _, smoothing), shape = options, static_shape(wide)
    is_plain = weight is None and not smoothing and wide.ndim == 2 and labels.dtype == dtypes.int64
    is_local = wide.device == labels.device and not any(map(_thunder.is_distributed, (wide, labels)))
    return is_plain and is_local and math.prod(shape) >= MANY_LOGITS and shape[1] >= MANY_CLASSES


def _source(tensor: TensorProxy, earlier: Sequence[BoundSymbol], gradients: Gradients) -> TensorProxy:
    """Return the earliest tensor that has the same rows, if nothing can have written to either since."""
    for bsym in reversed(earlier):
        if has_write(bsym) or _thunder.is_in_place(bsym) or any(prim.sym.executor for prim in primitives(bsym)):
            break
        if bsym.sym in (*_CASTS, *_RESHAPES) and bsym.output.name == tensor.name:
            before = bsym.args[0]
            has_same_rows = before.ndim in (2, 3) and before.shape[-1] == tensor.shape[-1]
            is_exact = tensor.dtype == before.dtype or (tensor.dtype == dtypes.float32 and before.dtype.bytes == 2)
            if not (has_same_rows and is_exact and before.device == tensor.device and gradients.reach(before)):
                break
            tensor = before
    return tensor
