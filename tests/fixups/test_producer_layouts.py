"""Copies that are avoided altogether: by telling a producer the order, or by saving forward's for backward."""

import pytest
import thunder
import torch
from support import inserted
from thunder.core.transforms import get_grad, put_grad

from thunder_contracts import contiguous, dense_in, explain, fresh, unit_stride


@pytest.fixture
def fuser():
    with torch.compiler.set_stance("force_eager"):
        yield [thunder.get_executor("torchcompile")]


def orderings(compiled):
    fusions = [bsym for bsym in thunder.last_traces(compiled)[-1].bound_symbols if bsym.sym.is_fusion]
    return [part.args[1] for bsym in fusions for part in bsym.subsymbols if part.sym.name == "stride_order"]


@pytest.mark.parametrize(("need", "ranks"), [(contiguous, (2, 1, 0)), (dense_in(1, 2, 0), (0, 2, 1))])
def test_a_fusion_writes_the_order_that_its_consumer_needs(kernels, fuser, need, ranks):
    op = kernels.add(lambda x: x.clone(), needs={"x": need})
    compiled, x = kernels.jit(lambda x: op(x.sin()), fuser), torch.randn(2, 4, 3).transpose(1, 2)
    torch.testing.assert_close(compiled(x), x.sin())
    assert (orderings(compiled), explain(compiled).fixups) == ([ranks], [])


def test_a_fusion_keeps_its_own_order_while_the_innermost_axis_is_right(kernels, fuser):
    op = kernels.add(lambda x: x.clone(), needs={"x": unit_stride(-1)})
    compiled = kernels.jit(lambda x: op(x.sin()), fuser)
    legal, illegal = torch.randn(3, 2, 4).transpose(0, 1), torch.randn(2, 4, 3).transpose(1, 2)
    for x, strides in ((legal, legal.stride()), (illegal, (12, 4, 1))):
        torch.testing.assert_close(compiled(x), x.sin())
        assert (kernels.seen[-1][0].stride(), explain(compiled).fixups) == (strides, [])


def test_a_fusions_view_of_its_input_is_not_turned_into_a_kernel(kernels, fuser):
    op = kernels.doubler()
    compiled, x = kernels.jit(lambda x: op(x.t()), fuser), torch.randn(3, 4).t()
    compiled(x)
    assert (orderings(compiled), kernels.seen[0][0].data_ptr()) == ([], x.data_ptr())


def test_an_output_that_another_is_a_view_of_is_not_reordered(kernels, fuser):
    op = kernels.doubler()

    def function(x):
        y = x.sin()
        row = y[0]
        return op(y), y, row

    _, y, row = kernels.jit(function, fuser)(torch.randn(3, 4).t())
    assert row.data_ptr() == y.data_ptr()


def square(kernels):
    forward = kernels.add(lambda x: x * x, needs={"x": contiguous}, gives=fresh)
    backward = kernels.add(lambda g, x: 2 * g * x, needs={"x": contiguous}, gives=fresh)

    def rule(x):
        out = forward.symbol(x)
        put_grad(x, backward.symbol(get_grad(out), x))
        return out

    kernels.executor.register_implementation(forward.symbol, forward.symbol, grad_transform=rule)
    return forward


@pytest.mark.parametrize(
    ("program", "reused"),
    [
        (lambda op, x: op((x + 1).t()), True),
        (lambda op, x: op((x + 1)[:, ::2]), True),
        (lambda op, x: op(x.t()), False),
        (lambda op, x: op(x.exp().t()), False),
        (lambda op, x: op((x + 1).expand(5, 4, 4)), False),
        (lambda op, x: op((y := x + 1).t()) + y, False),
    ],
    ids=["transposed", "sliced", "the caller's", "saved by another", "smaller than its copy", "used later"],
)
def test_backward_gets_forwards_copy_where_that_takes_no_more_memory(kernels, program, reused):
    op, x = square(kernels), torch.randn(4, 4, requires_grad=True)
    compiled = kernels.jit(lambda x: program(op, x))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (compiled(x), program(op, x))))
    assert [f.direction for f in explain(compiled).fixups] == (["forward"] if reused else ["forward", "backward"])
    assert "save" in inserted(compiled) or not reused
