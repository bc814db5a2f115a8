"""What a checkpoint or an `autograd.Function` reads of a symbolic number, under `thunder.jit`."""

from collections import namedtuple

import pytest
import thunder
import torch
from test_autograd_functions import function_of
from test_symbolic_programs import assert_like_eager, jit
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.versions

CALLS = ((4, 2), (4, 7), (6, 7), (6, 2), (4, 2))
"""The rows and the number. They change one at a time, so that neither's guard stands in for the other's."""


def assert_like_eager_on_each_call(function, kind=int):
    compiled = jit(function)
    for rows, number in CALLS:
        assert_like_eager(compiled, function, torch.randn(rows, 3, requires_grad=True), kind(number))
    return thunder.cache_misses(compiled)


def _repeated(x, times):
    for _ in range(times):
        x = x.sin()
    return x


READS = {
    "a loop over a size": lambda x, k: _repeated(x, x.shape[0]),
    "int": lambda x, k: x * int(k),
    "float": lambda x, k: x * float(k),
    "a branch": lambda x, k: x * (2 if k > 5 else 3) + (1 if x.size(0) > 5 else 0),
    "numel": lambda x, k: x / x.numel(),
}


@pytest.mark.parametrize("name", READS)
def test_in_a_checkpoint(name):
    assert_like_eager_on_each_call(lambda x, k: checkpoint(READS[name], x, k, use_reentrant=False).cos())


@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize("name", READS)
def test_in_both_passes_of_a_function(name, kind):
    def forward(ctx, x, k):
        ctx.k = k
        return READS[name](x, k)

    custom = function_of(forward, lambda ctx, gradient: (READS[name](gradient, ctx.k), None))
    assert_like_eager_on_each_call(lambda x, k: custom.apply(x, k).cos(), kind)


def test_a_shape_that_is_kept_for_backward():
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.mean(0)

    custom = function_of(forward, lambda ctx, gradient: gradient.expand(ctx.shape) / ctx.shape[0])
    assert assert_like_eager_on_each_call(lambda x, k: custom.apply(x) * k) == 2


@pytest.mark.parametrize("pack", [lambda x, k: [(x.shape[0],), k], lambda x, k: {0: x.shape, 1: k}])
def test_numbers_inside_an_argument(pack):
    def forward(ctx, x, packed):
        return _repeated(x, packed[0][0]) * float(packed[1])

    custom = function_of(forward, lambda ctx, gradient: (gradient, None))
    assert_like_eager_on_each_call(lambda x, k: custom.apply(x.sum(0), pack(x, k)))


def test_variables_of_the_function_around_it():
    def function(x, k):
        class Custom(torch.autograd.Function):
            forward = staticmethod(lambda ctx, y: _repeated(y, k))
            backward = staticmethod(lambda ctx, gradient: gradient * len(x))

        return Custom.apply(x.sum(0))

    assert_like_eager_on_each_call(function)


def test_a_function_of_weights_alone_leaves_the_other_sizes_free():
    weight = torch.randn(3, requires_grad=True)
    rounded = function_of(lambda ctx, w: w.round() / w.numel(), lambda ctx, gradient: gradient)
    assert assert_like_eager_on_each_call(lambda x, k: x * rounded.apply(weight * 2) * k / x.numel()) == 1


@pytest.mark.parametrize("make", [torch.Tensor.double, lambda x: x.roll(1, 0)])
def test_an_argument_whose_sizes_thunder_takes_for_constants(make):
    custom = function_of(lambda ctx, x: x / x.shape[0], lambda ctx, gradient: gradient / gradient.shape[0])
    assert_like_eager_on_each_call(lambda x, k: custom.apply(make(x)))


Pair = namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    ("pack", "read"),
    [
        (lambda k: {"a": k}, lambda packed: sum(packed.values())),
        (lambda k: Pair(k, 1), sum),
        (lambda k: Pair(k, 1), lambda packed: packed.first * 2),
        (lambda k: [k], lambda packed: packed[0] * 2),
    ],
)
def test_a_float_in_any_container(pack, read):
    custom = function_of(lambda ctx, x, packed: x * read(packed), lambda ctx, gradient: (gradient, None))
    assert_like_eager_on_each_call(lambda x, k: custom.apply(x, pack(k)), float)


def test_the_caller_sees_a_write_to_its_list():
    custom = function_of(lambda ctx, x, seen: (seen.append(3), x * 2)[1], lambda ctx, gradient: (gradient, None))
    assert_like_eager_on_each_call(lambda x, k: custom.apply(x, seen := [k]) * len(seen))
