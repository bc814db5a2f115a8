"""A dtype, and a conjugate or negative bit, are part of what a kernel is handed."""

import pytest
import torch
from support import raw
from thunder.core.proxies import TensorProxy
from thunder.core.transforms import get_grad, put_grads

from thunder_contracts import ContractError, ContractTransform, alias_of, contiguous, explain, fresh, same_dtype
from thunder_contracts.testing import check_contract


def biased(x, bias):
    return x + bias.view(x.dtype)


def test_a_cast_keeps_broadcasts_and_is_made_only_where_dtypes_differ(kernels):
    op = kernels.add(biased, needs={"bias": same_dtype("x")})
    compiled, x, bias = kernels.jit(lambda x, bias: op(x, bias)), torch.randn(3, 4).half(), torch.randn(4).expand(3, 4)
    torch.testing.assert_close(compiled(x, bias), x + bias.half())
    assert kernels.seen[-1][1].stride() == (0, 1)
    assert [(f.argument, f.kind, f.bytes) for f in explain(compiled).fixups] == [("bias", "cast", 8)]
    compiled(x, half := bias.half())
    assert kernels.seen[-1][1] is half
    with pytest.raises(ContractError, match="cast of 8 bytes"):
        kernels.jit(lambda x, bias: op(x, bias), transforms=[ContractTransform(mode="strict")])(x, bias)
    check_contract(op.symbol, x, bias)


def test_one_copy_meets_a_dtype_and_a_layout(kernels):
    op = kernels.add(lambda x, bias: x + raw(bias).view(x.dtype), needs={"bias": same_dtype("x") & contiguous})
    compiled, x, bias = kernels.jit(lambda x, bias: op(x, bias)), torch.randn(3, 4).half(), torch.randn(4, 3).t()
    torch.testing.assert_close(compiled(x, bias), x + bias.half())
    assert explain(compiled).bytes_copied == 24


def test_a_gradient_and_a_write_come_back_in_the_arguments_own_dtype(kernels):
    needs = {"bias": same_dtype("x")}
    forward = kernels.add(biased, needs=needs)
    meta = lambda g, x, bias: (TensorProxy(like=x), TensorProxy(like=bias))  # noqa: E731
    backward = kernels.add(lambda g, x, bias: (g.clone(), g.to(bias.dtype, copy=True)), meta=meta, needs=needs)

    def rule(x, bias):
        out = forward.symbol(x, bias)
        put_grads((x, bias), backward.symbol(get_grad(out), x, bias))
        return out

    kernels.executor.register_implementation(forward.symbol, forward.symbol, grad_transform=rule)
    x, w = torch.randn(4).bfloat16(), torch.randn(4, 4, requires_grad=True)
    kernels.jit(lambda x, w: forward(x, w @ w[0]))(x, w).sum().backward()
    torch.testing.assert_close(w.grad, torch.autograd.grad((w @ w[0]).sum(), w)[0])

    fill = kernels.add(
        lambda x, bias: bias.view(x.dtype).copy_(x), meta=lambda x, bias: None, needs=needs, writes="bias"
    )
    kernels.jit(lambda x, bias: fill(x, bias))(x, bias := torch.zeros(4))
    torch.testing.assert_close(bias, x.float())


def memory_of(x):
    return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


LAZY = {
    "conjugated inside": (lambda z: z.conj(), lambda z: z),
    "conjugated by the caller": (lambda z: z, lambda z: z.conj()),
    "negated by the caller": (lambda x: x.t(), lambda z: z.conj().imag),
}


@pytest.mark.parametrize("name", LAZY)
def test_no_kernel_gets_a_lazy_bit(kernels, name):
    inside, outside = LAZY[name]
    op, z = kernels.add(lambda x: memory_of(x) * 2, gives=fresh), torch.randn(3, 4, dtype=torch.complex64)
    expected = inside(outside(z)) * 2
    compiled = kernels.jit(lambda x: op(inside(x)))
    torch.testing.assert_close(compiled(outside(z)), expected)
    assert [(fixup.requirement, fixup.bytes) for fixup in explain(compiled).fixups] == [("resolved", expected.nbytes)]
    assert not torch.allclose(kernels.stock(lambda x: op(inside(x)))(outside(z)), expected)


def test_a_write_and_a_view_reach_the_conjugated_original(kernels):
    op = kernels.add(lambda x: (memory_of(x).mul_(1j), x)[1], writes="x", gives=alias_of("x"))
    z = torch.randn(4, dtype=torch.complex64)
    expected, given = z.conj() * 1j, z.conj()
    assert kernels.jit(lambda x: op(x))(given).data_ptr() == z.data_ptr()
    torch.testing.assert_close(given, expected)
