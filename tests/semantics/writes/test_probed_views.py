"""A write passes through whatever returns a view in eager, though Thunder does not list it as one."""

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from thunder_contracts import ContractsBackend, ContractTransform

VIEWS = {
    "atleast_1d": torch.atleast_1d,
    "atleast_3d": torch.atleast_3d,
    "the second of a list for atleast_2d": lambda y: torch.atleast_2d([y.cos(), y[1]])[1],
    "the second argument of atleast_3d": lambda y: torch.atleast_3d(y.cos(), y)[1],
    "the second argument of broadcast_tensors": lambda y: torch.broadcast_tensors(y.cos()[None], y)[1],
    "broadcast_to": lambda y: torch.broadcast_to(y, (1, *y.shape)),
    "einsum that transposes": lambda y: torch.einsum("ij->ji", y),
    "einsum of a diagonal": lambda y: torch.einsum("ii->i", y[:, 1:]),
    "a diagonal with an offset": lambda y: torch.linalg.diagonal(y, offset=1),
    "meshgrid": lambda y: torch.meshgrid(y[0, :1].cos(), y[1], indexing="ij")[1],
    "cartesian_prod": lambda y: torch.cartesian_prod(y[:, 1]),
    "sum_to_size": lambda y: y.sum_to_size(*y.shape),
    "positive": torch.positive,
    "unsafe_chunk": lambda y: torch.unsafe_chunk(y.detach(), 2, 1)[1],
    "dropout2d that is off": lambda y: F.dropout2d(y[None, None], 0.5, training=False),
    "a move to the same device": lambda y: y.cuda() if y.is_cuda else y.cpu(),
}
ENTRIES = {
    "jit": lambda function: thunder.jit(function, transforms=[ContractTransform()]),
    "backend": lambda function: torch.compile(function, backend=ContractsBackend()),
}


def writing_through(view):
    def function(x, given):
        y = x.sin()
        part, given_part = view(y), view(given)
        part.mul_(2)
        y.add_(x)
        given_part.add_(1)
        return y.cos(), part * 3, given * 2

    return function


def observed(function, x):
    given = x.detach().clone()
    results = function(x, given)
    loss = sum((result * torch.arange(result.numel()).to(x).view(result.shape)).sum() for result in results)
    return results, given, torch.autograd.grad(loss, x) if x.requires_grad else None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("entry", ["jit", pytest.param("backend", marks=pytest.mark.slow)])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.slow
def test_writes_reach_the_view_and_its_base(view, entry, device):
    torch.compiler.reset()
    function = writing_through(VIEWS[view])
    compiled = ENTRIES[entry](function)
    x = torch.randn(3, 4, device=device)
    assert_close(observed(compiled, x), observed(function, x), atol=1e-4, rtol=1e-4)
    x = torch.randn(4, 3, device=device).t().requires_grad_()
    assert_close(observed(compiled, x), observed(function, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("view", ["atleast_3d", "einsum that transposes"])
def test_symbolic_sizes_may_change(view):
    function = writing_through(VIEWS[view])
    compiled = thunder.jit(function, transforms=[ContractTransform()], cache="symbolic values")
    for x in (torch.randn(3, 4), torch.randn(5, 6)):
        assert_close(observed(compiled, x), observed(function, x))


def test_an_operator_that_only_sometimes_returns_a_view_still_copies():
    def function(x):
        y = x * 2
        y.sum_to_size(1, 4).zero_()
        torch.einsum("ij->j", y).zero_()
        torch.cartesian_prod(y[0], y[1]).zero_()
        return y

    x = torch.randn(3, 4)
    assert_close(ENTRIES["jit"](function)(x), x * 2)
