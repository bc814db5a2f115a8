"""A backward for the kernel of `triton_scale`, attached in two ways. docs/checking.md walks through it."""

# Triton reads the annotations of a kernel's parameters, and takes none but its own.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from thunder.core.proxies import TensorProxy
from thunder.core.transforms import get_grad, put_grads

from thunder_contracts import capturable, contiguous, contract, fresh, unit_stride
from thunder_contracts.examples.triton_scale import scale, scale_ex, scale_op


@triton.jit
def backward_kernel(grad, x, weight, grad_x, terms, grad_stride, x_stride, columns, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, place = column < columns, row * columns + column
    incoming = tl.load(grad + row * grad_stride + column, inside).to(tl.float32)
    tl.store(grad_x + place, incoming * tl.load(weight + column, inside), inside)
    tl.store(terms + place, incoming * tl.load(x + row * x_stride + column, inside), inside)


def scale_backward(grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    (rows, columns), strides = x.shape, (grad.stride(0), x.stride(0))
    grad_x, terms = x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.float32)
    backward_kernel[(rows,)](grad, x, weight, grad_x, terms, *strides, columns, triton.next_power_of_2(columns))
    return grad_x, terms.sum(0).to(weight.dtype)


# As operators of a Thunder executor.

scale_backward_op = scale_ex.register_operator(
    "scale_backward_op",
    meta=lambda grad, x, weight: (TensorProxy(like=x), TensorProxy(like=weight)),
    fn=scale_backward,
)
contract(scale_backward_op, needs={"grad x weight": unit_stride(-1)}, gives=fresh & contiguous, capture=capturable)


def scale_gradient(x: TensorProxy, weight: TensorProxy) -> TensorProxy:
    out = scale_op(x, weight)
    put_grads((x, weight), scale_backward_op(get_grad(out), x, weight))
    return out


scale_ex.register_implementation(scale_op, scale_op, grad_transform=scale_gradient)


# As `torch.library` operators.

forward = torch.library.custom_op("scale_example::forward", scale, mutates_args=())
backward = torch.library.custom_op("scale_example::backward", scale_backward, mutates_args=())
forward.register_fake(lambda x, weight: x.new_empty(x.shape))
backward.register_fake(lambda grad, x, weight: (x.new_empty(x.shape), weight.new_empty(weight.shape)))
forward.register_autograd(
    lambda ctx, grad: backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
contract(forward, needs={"x weight": unit_stride(-1)}, gives=fresh & contiguous, capture=capturable)
contract(backward, needs={"grad x weight": unit_stride(-1)}, gives=fresh & contiguous, capture=capturable)
