"""Kernels that use an argument as scratch. The others that hold it must not see that."""

import pytest
import torch
from support import inserted, layouts
from thunder.core.proxies import TensorProxy
from thunder.core.transforms import get_grad, put_grads

from thunder_contracts import ContractTransform, capturable, contiguous, explain, fresh
from thunder_contracts.testing import check_contract

EVERYWHERE = [("cpu", False), *(pytest.param("cuda", graphs, marks=pytest.mark.gpu) for graphs in (False, True))]


def product(kernels, **declared):
    """Its backward leaves both gradients where forward's arguments were, and spoils the incoming one."""

    def backward(a, b, grad):
        first = b * grad
        b.copy_(a * grad)
        a.copy_(first)
        grad.zero_()
        return a, b

    declared = {"destroys": "a b grad", "capture": capturable, **declared}
    forward = kernels.add(lambda a, b: a * b, gives=fresh, capture=capturable)
    backward = kernels.add(backward, meta=lambda a, b, grad: (TensorProxy(like=a), TensorProxy(like=b)), **declared)

    def rule(a, b):
        out = forward.symbol(a, b)
        put_grads((a, b), backward.symbol(a, b, get_grad(out)))
        return out

    kernels.executor.register_implementation(forward.symbol, forward.symbol, grad_transform=rule)
    return forward


PROGRAMS = {
    "inputs": lambda op, x, y: op(x, y),
    "residual": lambda op, x, y: x + op(x * 2, y * 3),
    "one tensor twice": lambda op, x, y: op(a := x * y, a) * 2,
    "saved by another too": lambda op, x, y: (a := x.exp()).sin() * op(a, y * 3),
    "halves of one tensor": lambda op, x, y: op(*torch.cat([x, y]).chunk(2)) * 2,
    "a chain": lambda op, x, y: op(op(x * 2, y * 3), y * 4) * 2,
}


@pytest.mark.parametrize(("device", "graphs"), EVERYWHERE)
@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients_are_eagers_and_the_callers_tensors_stay(kernels, name, device, graphs):
    op, program = product(kernels), PROGRAMS[name]
    compiled = kernels.jit(lambda x, y: program(op, x, y), transforms=[ContractTransform(cuda_graphs=graphs)])
    for _ in range(3):
        x, y, seed = (torch.randn(3, 4, device=device, requires_grad=grad) for grad in (True, True, False))
        before, out = [t.detach().clone() for t in (x, y, seed)], compiled(x, y)
        expected = torch.autograd.grad(program(torch.mul, x, y), (x, y), seed)
        for retain in (True, False):
            torch.testing.assert_close(torch.autograd.grad(out, (x, y), seed, retain_graph=retain), expected)
        torch.testing.assert_close([x.detach(), y.detach(), seed], before, atol=0, rtol=0)


def test_undeclared_they_are_wrong(kernels):
    op, (x, y), seed = product(kernels, destroys=None), torch.randn(2, 4, requires_grad=True), torch.randn(4)
    actual, expected = (PROGRAMS["residual"](f, x, y) for f in (kernels.jit(lambda a, b: op(a, b)), torch.mul))
    assert not torch.allclose(*(torch.autograd.grad(value, x, seed.clone())[0] for value in (expected, actual)))


@pytest.mark.parametrize("name", ["halves of one tensor", "a chain"])
def test_what_nobody_else_needs_is_not_copied(kernels, name):
    op, (x, y) = product(kernels), torch.randn(2, 3, 4, requires_grad=True)
    compiled = kernels.jit(lambda x, y: PROGRAMS[name](op, x, y))
    out = compiled(x, y)
    torch.autograd.grad(out, x, torch.ones(3, 4), retain_graph=True)
    assert {fixup.argument for fixup in explain(compiled).fixups} == {"a", "b"}
    torch.autograd.grad(out, x, torch.ones(3, 4))
    assert explain(compiled).fixups == []


def test_in_forward_an_input_is_copied_once_and_never_written_back(kernels):
    op = kernels.add(lambda x: x.mul_(2), destroys="x", needs={"x": contiguous}, gives=fresh)
    compiled = kernels.jit(lambda x: op(op(x)), transforms=[ContractTransform(verify=True)])
    for name, x in layouts(torch.randn(3, 4)):
        before = x.clone()
        torch.testing.assert_close((compiled(x), x), (before * 4, before), msg=name)
        assert [fixup.kind for fixup in explain(compiled).fixups] == ["copy"]
    check_contract(op.symbol, torch.randn(3, 4))


def test_a_dead_temporary_is_not_written_back(kernels):
    op = kernels.add(lambda x: x.add_(1) * 2, writes="x", needs={"x": contiguous}, gives=fresh)
    compiled, x = kernels.jit(lambda x: op((x @ x).t())), torch.randn(4, 4)
    torch.testing.assert_close(compiled(x), ((x @ x).t() + 1) * 2)
    assert "write_back" not in inserted(compiled)
