"""`thunder.jit` with `cache="symbolic values"` checks what it assumes of each size and number."""

import math

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.dynamo import ThunderCompiler
from torch.testing import assert_close

from thunder_contracts import ContractTransform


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


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[:n].sin(),
        lambda x, n: x[1:, : n - 1] * 2,
        lambda x, n: x.chunk(2)[1].cos(),
        lambda x, n: torch.nn.functional.cross_entropy(x, x.argmax(1), ignore_index=n - 2, label_smoothing=n / 10),
    ],
    ids=["a slice", "two slices", "chunk", "a loss"],
)
def test_a_gradient_follows_symbolic_sizes_and_numbers(function):
    compiled = thunder.jit(function, transforms=[ContractTransform()], cache="symbolic values")
    for rows, n in ((6, 3), (8, 4), (10, 2)):
        x = torch.randn(rows, 5, requires_grad=True)
        found, expected = ((y, *torch.autograd.grad(y.sum(), x)) for y in (compiled(x, n), function(x, n)))
        torch.testing.assert_close(found, expected)


def test_an_operator_that_is_a_view_at_some_sizes_only():
    def function(x):
        y = x * 2
        y.sum_to_size(1, 3).add_(1)
        return y

    compiled = thunder.jit(function, transforms=[ContractTransform()], cache="symbolic values")
    for rows in (4, 1, 2):
        torch.testing.assert_close(compiled(x := torch.randn(rows, 3)), function(x))


@pytest.mark.slow
def test_under_thunderfx_inductors_part_follows_each_size_and_number():
    def function(x, n):
        y = torch.special.erfcx(torch.roll(x.sin(), n, 0)) * n  # Thunder's splitter gives Inductor `hypot`.
        return torch.ops.aten.hypot(y, y * n).cos()

    torch.compiler.reset()
    backend = ThunderCompiler(transforms=[ContractTransform()])
    compiled = torch.compile(function, backend=backend, dynamic=True)
    for rows, n in ((4, 2), (4, 3), (6, 4), (4, 2)):
        torch.testing.assert_close(compiled(x := torch.randn(rows, 3), n), function(x, n))
    assert any(info.split_reasons for info in backend.subgraph_infos)


def test_an_operator_that_thunder_only_calls_does_not_keep_its_first_sizes():
    compiled = thunder.jit(
        lambda x: x / torch.vstack([x, x]).shape[0], transforms=[ContractTransform()], cache="symbolic values"
    )
    assert [compiled(torch.ones(rows, 2))[0, 0].item() for rows in (4, 8)] == [1 / 8, 1 / 16]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n, flag: x.sin() if x.shape[0] > 4 else x.cos(),
        lambda x, n, flag: x.sin() if flag else x.cos(),
        lambda x, n, flag: sum(x * i for i in range(n)),
        lambda x, n, flag: x / math.sqrt(x.shape[0]),
        lambda x, n, flag: x[: x.shape[0] // 2] * (n / 4 > 0.6),
        lambda x, n, flag: x[:n] + x[:1],
        lambda x, n, flag: x.reshape(3, -1),
    ],
    ids=["a branch", "a flag", "range", "a root", "a quotient", "broadcasting", "a reshape to itself"],
)
def test_what_python_or_a_formula_decides_from_a_number_is_guarded(function):
    compiled = thunder.jit(function, transforms=[ContractTransform()], cache="symbolic values")
    for rows, n, flag in ((3, 1, True), (6, 3, False), (2, 4, True), (3, 2, False)):
        x = torch.randn(rows, 3, requires_grad=True)
        assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in (compiled(x, n, flag), function(x, n, flag))))


def test_an_attribute_is_fixed_until_it_changes():
    class Scaled(torch.nn.Module):
        heads = 2

        def forward(self, x, rate):
            return x.view(x.shape[0], self.heads, -1).sum(1) * rate

    compiled = thunder.jit(model := Scaled(), transforms=[ContractTransform()], cache="symbolic values")
    for rows, model.heads, expected in ((4, 2, 1), (5, 2, 1), (6, 3, 2), (7, 4, 2)):
        assert_close(compiled(x := torch.randn(rows, 24), rows / 8), model(x, rows / 8))
        assert thunder.cache_misses(compiled) == expected


def test_a_write_under_no_grad_stays_unseen_by_autograd():
    def function(x, w):
        y = x * w
        with torch.no_grad():
            y.mul_(3)
        return y + x

    assert_same_for_each(function, [leaves(shape, shape) for shape in ((3, 4), (5, 6))])
