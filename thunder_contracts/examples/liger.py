"""An executor for four of Liger's kernels, with their contracts. It needs the extra `liger`.

Liger saves memory by computing in place: over the incoming gradient, what forward saved, or its own input.
"""

from __future__ import annotations

from typing import Any

import thunder.torch as ltorch
from liger_kernel.ops import cross_entropy as liger_cross_entropy
from liger_kernel.ops import rms_norm as liger_rms_norm
from liger_kernel.ops import rope as liger_rope
from liger_kernel.ops import swiglu as liger_swiglu
from liger_kernel.ops.utils import calculate_settings
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.transforms import get_grad, put_grad, put_grads
from thunder.extend import OperatorExecutor
from torch import Tensor

from thunder_contracts import capturable, contiguous, contract, flattenable, fresh, not_capturable, unit_stride
from thunder_contracts.examples.llama import rotate, swiglu

liger_ex = OperatorExecutor("liger", version="1")

ROWS = unit_stride(-1) & flattenable(0, -2)


def _like(*tensors: TensorProxy) -> tuple[TensorProxy, ...]:
    return tuple(TensorProxy(like=tensor) for tensor in tensors)


# RMSNorm, for `torch.nn.functional.rms_norm` over the last axis.


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    y, _, rstd, *_ = liger_rms_norm.rms_norm_forward(x, weight, eps, 0.0, "gemma", None)
    return y, rstd


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    rows, settings = x.view(-1, x.shape[-1]), calculate_settings(x.shape[-1])
    return liger_rms_norm.rms_norm_backward(grad, rows, weight, rstd, 0.0, 1, *settings, True, None)


def _rms_norm_meta(x: TensorProxy, weight: TensorProxy, eps: float) -> tuple[TensorProxy, TensorProxy]:
    return TensorProxy(like=x), TensorProxy(like=x, shape=(x.numel() // x.shape[-1],), dtype=dtypes.float32)


rms_norm_op = liger_ex.register_operator("liger_rms_norm", meta=_rms_norm_meta, fn=rms_norm)
rms_norm_backward_op = liger_ex.register_operator(
    "liger_rms_norm_backward", meta=lambda grad, x, weight, rstd: _like(x, weight), fn=rms_norm_backward
)

contract(rms_norm_op, needs={"x": ROWS, "weight": unit_stride(-1)}, gives=fresh & contiguous, capture=capturable)
contract(
    rms_norm_backward_op,
    needs={"grad x": ROWS, "weight": unit_stride(-1)},
    destroys="grad",
    gives=fresh,
    capture=capturable,
    note="The gradient of x is written over the incoming one.",
)


def _rms_norm_gradient(x: TensorProxy, shape: Any, weight: TensorProxy, eps: float) -> TensorProxy:
    y, rstd = rms_norm_op(x, weight, eps)
    put_grads((x, weight), rms_norm_backward_op(get_grad(y), x, weight, rstd))
    return y


liger_ex.register_implementation(
    ltorch.rms_norm,
    checker=lambda x, shape, weight=None, eps=None: len(shape) == 1 and weight is not None and eps is not None,
    execution_transform=lambda x, shape, weight, eps: rms_norm_op(x, weight, eps)[0],
    grad_transform=_rms_norm_gradient,
)


# SwiGLU and the rotary embedding, for the model's own functions.

swiglu_op = liger_ex.register_operator(
    "liger_swiglu",
    meta=lambda gate, up: TensorProxy(like=gate),
    fn=lambda gate, up: liger_swiglu.swiglu_forward(gate, up)[2],
    replaces=swiglu,
)
swiglu_backward_op = liger_ex.register_operator(
    "liger_swiglu_backward",
    meta=lambda gate, up, grad: _like(gate, up),
    fn=lambda gate, up, grad: liger_swiglu.swiglu_backward(gate, up, grad),
)

contract(swiglu_op, needs={"gate up": contiguous}, gives=fresh & contiguous, capture=capturable)
contract(
    swiglu_backward_op,
    needs={"gate up grad": contiguous},
    destroys="gate up",
    gives=fresh & contiguous,
    capture=capturable,
    note="The two gradients are written over what forward saved.",
)


def _swiglu_gradient(gate: TensorProxy, up: TensorProxy) -> TensorProxy:
    out = swiglu_op(gate, up)
    put_grads((gate, up), swiglu_backward_op(gate, up, get_grad(out)))
    return out


def _rotate_meta(q: TensorProxy, k: TensorProxy, cos: TensorProxy, sin: TensorProxy) -> tuple[TensorProxy, ...]:
    return _like(q, k)


rotate_op = liger_ex.register_operator(
    "liger_rotate", meta=_rotate_meta, fn=lambda *args: liger_rope.rope_forward(*args)[:2], replaces=rotate
)
rotate_backward_op = liger_ex.register_operator("liger_rotate_backward", meta=_rotate_meta, fn=liger_rope.rope_backward)

for op in (rotate_op, rotate_backward_op):
    contract(
        op, destroys="q k", gives=fresh, capture=capturable, note="It copies a layout that it cannot rotate in place."
    )


def _rotate_gradient(q: TensorProxy, k: TensorProxy, cos: TensorProxy, sin: TensorProxy) -> tuple[TensorProxy, ...]:
    rotated = rotate_op(q, k, cos, sin)
    put_grads((q, k), rotate_backward_op(*map(get_grad, rotated), cos, sin))
    return rotated


liger_ex.register_implementation(swiglu_op, swiglu_op, grad_transform=_swiglu_gradient)
liger_ex.register_implementation(rotate_op, rotate_op, grad_transform=_rotate_gradient)


# Cross-entropy, for its mean over rows of logits. Forward leaves the gradient in the logits.


def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    logits = logits.detach().requires_grad_()  # Liger computes a gradient only if its input requires one.
    loss, *_, gradient = liger_cross_entropy.cross_entropy_forward(
        logits, labels, None, ignore_index, 0.0, 0.0, "mean", None, False
    )
    return loss, gradient.detach()


cross_entropy_op = liger_ex.register_operator(
    "liger_cross_entropy",
    meta=lambda logits, labels, ignore_index: (TensorProxy(like=logits, shape=()), TensorProxy(like=logits)),
    fn=cross_entropy,
)

contract(
    cross_entropy_op,
    needs={"logits": unit_stride(-1)},
    destroys="logits",
    gives=fresh,
    capture=not_capturable("it counts the labels on the host"),
    note="Liger copies other logits itself, but the copy requires no gradient, and so none is computed.",
)


def _takes_cross_entropy(
    logits: TensorProxy,
    labels: TensorProxy,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> bool:
    is_plain = weight is size_average is reduce is None and reduction == "mean" and not label_smoothing
    return is_plain and logits.ndim == 2 and labels.ndim == 1


def _cross_entropy_gradient(logits: TensorProxy, labels: TensorProxy, *options: Any) -> TensorProxy:
    loss, gradient = cross_entropy_op(logits, labels, options[2])
    put_grad(logits, ltorch.mul(gradient, get_grad(loss)))
    return loss


liger_ex.register_implementation(
    ltorch.cross_entropy,
    checker=_takes_cross_entropy,
    execution_transform=lambda logits, labels, *options: cross_entropy_op(logits, labels, options[2])[0],
    grad_transform=_cross_entropy_gradient,
)
