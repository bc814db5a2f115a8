"""The layout tags of `torch.library` operators."""

import itertools

import pytest
import thunder
import torch
from support import double, layouts
from thunder.executors.custom_op_ex import custom_op_ex
from thunder.torch.custom_op import _register_custom_op

from thunder_contracts import ContractError, ContractTransform, explain, fresh

pytestmark = pytest.mark.versions

_numbers = itertools.count()


def registered(function, tag):
    name = f"op{next(_numbers)}"
    options = {"mutates_args": (), "schema": "(Tensor x) -> Tensor", "tags": (getattr(torch.Tag, tag),)}
    op = torch.library.custom_op(f"contracts_test::{name}", function, **options)
    op.register_fake(lambda x: x.new_empty(x.shape))
    _register_custom_op(op)
    return getattr(torch.ops.contracts_test, name)


def test_needs_contiguous_strides():
    x, op = torch.randn(3, 4).t(), registered(double, "needs_contiguous_strides")
    assert not torch.equal(thunder.jit(lambda x: op(x), executors=[custom_op_ex])(x), x * 2)
    compiled = thunder.jit(lambda x: op(x), executors=[custom_op_ex], transforms=[ContractTransform()])
    assert torch.equal(compiled(x), x * 2)
    assert explain(compiled).bytes_copied == 48


@pytest.mark.parametrize("tag", ["needs_exact_strides", "needs_fixed_stride_order"])
def test_the_other_tags_get_eagers_strides_whatever_an_executor_gives(kernels, tag):
    op = registered(lambda x: x.new_full(x.shape, x.stride(0) * 100 + x.stride(1)), tag)
    sin = kernels.add(lambda a: a.sin().contiguous(), gives=fresh)
    kernels.executor.register_implementation(thunder.torch.sin, sin.symbol)

    def function(x):
        return op(x.sin()[:, ::2])

    executors = [custom_op_ex]
    compiled, x = kernels.jit(function, executors), torch.randn(4, 6)
    for name, given in layouts(x):
        assert torch.equal(compiled(given), function(given)), name
        assert bool(explain(compiled).fixups) != given.sin().is_contiguous(), name
    assert not torch.equal(kernels.stock(function, executors)(x.t()), function(x.t()))
    with pytest.raises(ContractError, match="to be as_in_eager"):
        kernels.jit(function, executors, transforms=[ContractTransform(mode="strict")])(x.t())
