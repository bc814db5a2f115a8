"""Operators that declare `writes` survive Thunder's passes, in order."""

import pytest
import thunder
import torch
from support import inserted, raw
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import Symbol
from thunder.core.transform_common import cse
from thunder.core.transforms import get_grad, put_grad
from thunder.extend import FusionExecutor, OperatorExecutor

from thunder_contracts import ContractError, ContractTransform, alias_of, contiguous, explain


class Merger(FusionExecutor):
    """Runs Thunder's common subexpression elimination, as nvFuser's pass does wherever it is installed."""

    def fusion_pass(self, trace):
        return cse(trace)


MERGER = [Merger("merger")]


def assert_matches_eager(kernels, function, *inputs):
    ours, eager = ([t.detach().clone().requires_grad_(t.requires_grad) for t in inputs] for _ in range(2))
    actual, expected = kernels.jit(function, MERGER)(*ours), function(*eager)
    torch.testing.assert_close((actual, ours), (expected, eager))
    if any(t.requires_grad for t in inputs):
        actual.sum().backward()
        expected.sum().backward()
        torch.testing.assert_close([t.grad for t in ours], [t.grad for t in eager])


@pytest.fixture(params=["None", "its target"])
def write(kernels, request):
    if request.param == "None":
        return kernels.incrementer()
    return kernels.add(lambda x: raw(x).add_(1), needs={"x": contiguous}, gives=alias_of("x"), writes="x")


def test_a_writer_whose_result_is_unused_runs(kernels, write):
    def function(x):
        write(x)
        write(x)

    x = torch.zeros(3)
    kernels.stock(function)(x)
    assert x.eq(0).all()
    kernels.jit(function, MERGER)(x)
    assert x.eq(2).all()


def test_equal_reads_on_both_sides_of_a_write_are_not_merged(kernels, write):
    def function(x):
        view = x[1:]
        before = x.sin(), view.cos()
        write(x)
        return before, (x.sin(), view.cos())

    before, after = kernels.stock(function, MERGER)(torch.randn(3))
    torch.testing.assert_close(before, after)
    assert_matches_eager(kernels, function, torch.randn(3))


def test_a_write_reaches_a_reader_of_another_input_with_the_same_memory(kernels, write):
    def function(x, y):
        before = y.sin()
        write(x)
        return y.sin() - before

    base = torch.zeros(4)
    assert kernels.jit(function, MERGER)(base[:3], base[1:]).ne(0).tolist() == [True, True, False]


def test_equal_tensors_stay_apart_when_one_is_written(kernels, write):
    def function(x):
        a, b, c, d = torch.zeros(3), torch.zeros(3), x.sin(), x.sin()
        write(a)
        write(d[1:])
        return a, b, c, d

    assert_matches_eager(kernels, function, torch.randn(3))


@pytest.mark.parametrize("mode", ["fix", "strict"])
def test_the_clone_of_a_merged_target_is_reported_and_allowed(kernels, mode):
    increment = kernels.incrementer()

    def function(x):
        a, b = x.sin(), x.sin()
        increment(a)
        return a, b

    compiled, x = kernels.jit(function, MERGER, transforms=[ContractTransform(mode=mode)]), torch.randn(3)
    torch.testing.assert_close(compiled(x), function(x))
    (fixup,) = explain(compiled).fixups
    assert (fixup.op, fixup.argument, fixup.kind, fixup.bytes) == ("increment_0", "x", "unshare", 12)


def test_a_target_that_nothing_else_uses_is_not_cloned(kernels, write):
    def function(x):
        y = x.sin()
        write(y)
        return y

    compiled = kernels.jit(function, MERGER)
    compiled(torch.randn(3))
    assert "unshare" not in inserted(compiled)


def test_writers_mix_with_in_place_operators(kernels, write):
    def function(x):
        y = x * 2
        row = y[0]
        write(row)
        y.mul_(3)
        write(y)
        row.sub_(x[1])
        write(x)
        return y + x

    assert_matches_eager(kernels, function, torch.randn(3, 4))


def test_a_writer_stays_in_the_forward_pass_of_a_training_step(kernels, write):
    def function(count, w):
        before = w * count.sin()
        write(count)
        return before + w * count.sin()

    assert_matches_eager(kernels, function, torch.randn(3), torch.randn(3, requires_grad=True))


def test_a_writer_may_read_a_tensor_with_a_gradient_if_no_result_depends_on_the_write(kernels):
    def accumulate(total, x):
        total.add_(x.detach())

    op = kernels.add(accumulate, meta=lambda total, x: None, writes="total")

    def function(total, w):
        y = w.sin()
        op(total, y)
        return y

    assert_matches_eager(kernels, function, torch.zeros(3), torch.randn(3, requires_grad=True))


@pytest.mark.parametrize(
    "read",
    [lambda x, y: x, lambda x, y: x.reshape(-1), lambda x, y: x.repeat_interleave(1), lambda x, y: y],
    ids=range(4),
)
def test_backward_gets_the_values_from_before_a_write(kernels, write, read):
    def function(x, y, w):
        product = read(x, y) * w
        write(x.contiguous())
        return product

    base, w = torch.zeros(4), torch.randn(3, requires_grad=True)
    compiled = kernels.jit(function)
    compiled(base[:3], base[1:], w).sum().backward()
    assert (base.tolist(), w.grad.tolist()) == ([1, 1, 1, 0], [0, 0, 0])
    assert [(fixup.kind, fixup.bytes) for fixup in explain(compiled).fixups] == [("snapshot", 12)]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.zeros(3, 2),
        lambda x: x.roll(1, 0),
        lambda x: torch.stack([x, x]),
        lambda x: x.repeat(2, 1),
        lambda x: x.t().contiguous(),
        lambda x: x.t().reshape(-1),
        lambda x: x.double(),
    ],
)
def test_equal_tensors_of_any_origin_stay_apart(kernels, write, make):
    def function(x):
        a, b, c = make(x), make(x), make(x)
        write(a)
        write(b)
        write(b)
        return a, b, c

    assert_matches_eager(kernels, function, torch.randn(3, 2))


def test_writes_that_autograd_does_not_see_are_accepted_in_training(kernels, write):
    def function(w):
        like, new, y = torch.zeros_like(w), w.new_zeros(3), w + 1
        write(like)
        write(new)
        with torch.no_grad():
            write(y)
        return y * (like + new)

    assert_matches_eager(kernels, function, torch.randn(3, requires_grad=True))


def test_a_gradient_through_an_undifferentiable_write_is_refused(kernels, write):
    def function(w):
        y = w * 2
        write(y[1:])
        return y

    w = torch.randn(3, requires_grad=True)
    with pytest.raises(ContractError, match="cannot differentiate"):
        kernels.jit(function)(w)
    with torch.no_grad():
        torch.testing.assert_close(kernels.jit(function)(w), function(w))


def sine_into(kernels, returns):
    def sine(x, out):
        raw(out).copy_(x.sin())
        return out if returns else None

    meta = (lambda x, out: TensorProxy(like=out)) if returns else (lambda x, out: None)
    return kernels.add(sine, meta=meta, needs={"out": contiguous}, writes="out").symbol


def test_a_writer_inside_an_execution_transform_is_protected(kernels):
    sine = sine_into(kernels, returns=False)

    def execute(a):
        out = thunder.torch.zeros_like(a)
        sine(a, out)
        return out

    kernels.executor.register_implementation(thunder.torch.sin, execution_transform=execute)
    function = lambda x: torch.stack([x.sin(), (x + 1).sin()])  # noqa: E731
    assert kernels.stock(function)(torch.randn(3)).eq(0).all()
    assert_matches_eager(kernels, function, torch.randn(3))
    assert len(kernels.seen) == 2


@pytest.mark.parametrize("returns", [True, False])
def test_a_writer_inside_a_gradient_rule_must_return_its_target(kernels, returns):
    sine = sine_into(kernels, returns)

    def rule(a):
        out = thunder.torch.zeros_like(a)
        result = sine(a, out)
        result = result if returns else out
        put_grad(a, get_grad(result) * a.cos())
        return result

    kernels.executor.register_implementation(thunder.torch.sin, execution_transform=rule, grad_transform=rule)
    x = torch.randn(3, requires_grad=True)
    if returns:
        assert_matches_eager(kernels, lambda x: x.sin(), x)
    else:
        with pytest.raises(ContractError, match="return the tensor that it writes"):
            kernels.jit(lambda x: x.sin())(x)


def test_a_differentiable_in_place_operator(kernels):
    op = kernels.add(lambda x: x.mul_(3), needs={"x": contiguous}, gives=alias_of("x"), writes="x")

    def rule(x):
        out = op.symbol(x)
        put_grad(x, get_grad(out) * 3)
        return out

    kernels.executor.register_implementation(op.symbol, op.symbol, grad_transform=rule)
    assert_matches_eager(kernels, lambda w: op((w + 1).t()).sin(), torch.randn(3, 4, requires_grad=True))


@pytest.mark.parametrize("inside", ["a composite symbol", "another executor's implementation", "its gradient rule"])
def test_a_writer_whose_result_is_unused_is_not_dropped(kernels, inside):
    bump = kernels.add(lambda x: x.add_(1) is None or None, meta=lambda x: None, writes="x").symbol
    nested = Symbol("nested", lambda x: bump(x))

    def bumped(x):
        (nested if inside == "a composite symbol" else bump)(y := x * 2)
        return y * 1

    def rule(x):
        put_grad(x, bumped(get_grad(y := thunder.prims.sin(x))))
        return y

    other, composite = OperatorExecutor("other"), Symbol("composite", bumped)
    other.register_implementation(thunder.torch.sin, execution_transform=bumped, grad_transform=rule)
    compiled = kernels.jit(lambda x: composite(x) if inside == "a composite symbol" else x.sin(), [other])
    if inside == "its gradient rule":
        with pytest.raises(ContractError, match="bound while sin is differentiated"):
            compiled(torch.ones(1, requires_grad=True))
    else:
        assert compiled(torch.ones(1)).item() == 3
