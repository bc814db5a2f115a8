"""A Triton kernel that takes raw pointers, its executor, and its contract. docs/contracts.md walks through it."""

# Triton reads the annotations of a kernel's parameters, and takes none but its own.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from thunder.core.proxies import TensorProxy
from thunder.extend import OperatorExecutor

from thunder_contracts import capturable, contiguous, contract, fresh, same_device, unit_stride


@triton.jit
def scale_kernel(x, weight, out, row_stride, columns, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < columns
    values = tl.load(x + row * row_stride + column, inside) * tl.load(weight + column, inside)
    tl.store(out + row * columns + column, values, inside)


def scale(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(x.shape)
    scale_kernel[(x.shape[0],)](x, weight, out, x.stride(0), x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out


scale_ex = OperatorExecutor("scale")
scale_op = scale_ex.register_operator("scale_op", meta=lambda x, weight: TensorProxy(like=x), fn=scale, replaces=scale)

contract(
    scale_op,
    needs={"x": unit_stride(-1), "weight": contiguous & same_device("x")},
    gives=fresh & contiguous,
    capture=capturable,
    note="The kernel is given the stride of a row, but steps through each row, and the weight, one element at a time.",
)
