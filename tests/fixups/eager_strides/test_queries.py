"""Under `thunder.jit`, `is_contiguous()` has eager's answer."""

import pytest
import thunder
import torch
from torch.testing import assert_close

from thunder_contracts import ContractError, ContractTransform

pytestmark = pytest.mark.versions

QUESTIONS = {
    "an input": lambda x: x.is_contiguous(),
    "as a function": lambda x: torch.Tensor.is_contiguous(x),
    "a view": lambda x: x.transpose(1, 3).is_contiguous(),
    "a result": lambda x: (x.sin() + 1).is_contiguous(),
    "a slice": lambda x: x.contiguous()[:, :2].is_contiguous(),
    "a constant": lambda x: torch.ones(2, 3).t().is_contiguous(),
    "channels last": lambda x: (x * 2).is_contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
@pytest.mark.parametrize("name", QUESTIONS)
def test_a_branch_follows_each_calls_layout(name, cache):
    def function(x):
        return x + 1 if QUESTIONS[name](x) else x - 1

    compiled, x = thunder.jit(function, transforms=[ContractTransform()], cache=cache), torch.randn(2, 3, 4, 3)
    layouts = x, x.transpose(1, 3), x.contiguous(memory_format=torch.channels_last), x, x.transpose(1, 3)
    for tensor in layouts:
        assert_close(compiled(tensor), function(tensor))
    assert thunder.cache_misses(compiled) == len(set(map(QUESTIONS[name], layouts)))


def test_a_layout_that_only_an_executor_knows_is_refused(kernels):
    double = kernels.add(lambda x: x * 2)
    with pytest.raises(ContractError, match=r"whether a tensor is contiguous.*`gives`"):
        kernels.jit(lambda x: x + double(x).is_contiguous())(torch.randn(2, 3))


def test_a_backward_may_ask_of_its_gradient():
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return 2 * (gradient if gradient.is_contiguous() else gradient.contiguous())

    x = torch.ones(2, 3, requires_grad=True)
    thunder.jit(lambda x: Doubling.apply(x), transforms=[ContractTransform()])(x).backward(torch.ones(3, 2).t())
    assert_close(x.grad, 2 * x.detach())


def test_a_needless_contiguous_keeps_its_history_under_no_grad():
    def function(x, y):
        with torch.no_grad():
            same = y.contiguous()
        return (x * same).sum()

    compiled, x = thunder.jit(function, transforms=[ContractTransform()]), torch.ones(2, 2, requires_grad=True)
    for y in (torch.ones(2, 2).requires_grad_(), torch.ones(2, 2).t().requires_grad_()):
        assert_close(*(torch.autograd.grad(f(x, y), (x, y), allow_unused=True) for f in (compiled, function)))
