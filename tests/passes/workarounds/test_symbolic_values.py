"""Workarounds hold where sizes and numbers are symbolic."""

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from thunder_contracts import ContractTransform

pytestmark = pytest.mark.versions


def assert_same_for_each(function, calls):
    compiled = thunder.jit(function, transforms=[ContractTransform()], cache="symbolic values")

    def results(function, args):
        out = function(*args)
        return out, torch.autograd.grad(out, args[:2], torch.arange(out.numel()).view(out.shape).cos())

    for args in calls:
        assert_close(results(compiled, args), results(function, args))
    return compiled


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("function", [torch.div, torch.maximum, lambda x, y: torch.where(y > 0, x, y)])
def test_a_scalar_tensor_broadcasts_to_symbolic_sizes(function):
    compiled = assert_same_for_each(function, [leaves((), shape) for shape in ((3, 4), (5, 6))])
    assert thunder.cache_misses(compiled) == 1


def test_index_put_follows_a_symbolic_flag():
    def function(x, values, accumulate):
        return torch.index_put(x, (torch.arange(2),), values, accumulate)

    assert_same_for_each(function, [(*leaves((4, 3), (2, 3)), flag) for flag in (False, True)])


def test_embedding_follows_a_symbolic_padding_index():
    def function(table, scale, padding):
        return F.embedding(torch.arange(4), table, padding) * scale

    assert_same_for_each(function, [(*leaves((4, 3), (3,)), padding) for padding in (-1, -2)])


def test_a_write_through_a_negative_index_follows_the_size():
    def function(x, w):
        y = x * 2
        y[-1].mul_(2)
        return y * w

    assert_same_for_each(function, [leaves(shape, shape) for shape in ((3, 4), (4, 4), (5, 6))])


def test_a_negative_index_after_a_detach_follows_the_size():
    def function(x, w):
        return (x.detach() * 2)[-1] * w.sum(0) + x.sum()

    assert_same_for_each(function, [leaves(shape, shape) for shape in ((3, 4), (4, 4))])
