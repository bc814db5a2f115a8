import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import thunder
import torch
from support import double, embed, inserted, layouts, raw
from thunder.core.proxies import TensorProxy
from thunder.core.transforms import get_grad, put_grads

from thunder_contracts import (
    ContractError,
    ContractTransform,
    aligned,
    contiguous,
    contract,
    dense,
    dense_in,
    dense_like,
    expanded_to,
    explain,
    fresh,
    no_broadcast,
    non_overlapping,
    unit_stride,
)

pytestmark = pytest.mark.versions


def clone(x):
    return x.clone()


def add(x, y):
    return x + y


def test_one_trace_serves_every_layout_and_copies_only_the_illegal(kernels):
    op = kernels.doubler()
    compiled = kernels.jit(lambda x: op(x))
    for name, x in [*layouts(torch.randn(2, 3, 4))] * 2:
        torch.testing.assert_close(compiled(x), x * 2, msg=name)
        assert (kernels.seen[-1][0] is x) == x.is_contiguous(), name
        assert explain(compiled).bytes_copied == (0 if x.is_contiguous() else 96), name
    assert thunder.cache_misses(compiled) == 1


def test_stock_thunder_is_wrong_on_the_same_kernel(kernels):
    op = kernels.doubler()
    x = torch.randn(3, 4).t()
    assert not torch.allclose(kernels.stock(lambda x: op(x))(x), x * 2)


@pytest.mark.parametrize(
    ("need", "make", "strides", "size"),
    [
        (dense, lambda: embed(torch.randn(4, 6), (1, 0), gap=1), (1, 4), 96),
        (dense_in(0, 2, 1), lambda: torch.randn(2, 3, 4), (12, 1, 3), 96),
        (unit_stride(-1), lambda: torch.randn(4, 2, 3).permute(2, 1, 0), (4, 12, 1), 96),
        (unit_stride(-1), lambda: torch.randn(1, 8)[:, ::2].expand(5, 4), (0, 1), 16),
        (aligned(16), lambda: torch.randn(3, 5), (8, 1), 60),
        (aligned(16), lambda: torch.randn(2, 1, 3, 5).expand(2, 7, 3, 5), (24, 0, 8, 1), 120),
        (aligned(16, strides=False), lambda: embed(torch.randn(3, 5), offset=1), (5, 1), 60),
        (aligned(4096), lambda: embed(torch.randn(2, 5), offset=1), (1024, 1), 40),
        (no_broadcast(0), lambda: torch.randn(4).expand(2, 3, 4), (4, 0, 1), 32),
        (no_broadcast(), lambda: torch.randn(4).expand(2, 3, 4), (12, 4, 1), 96),
        (non_overlapping, lambda: torch.randn(6).unfold(0, 3, 1), (3, 1), 48),
        (dense & aligned(16), lambda: torch.randn(4, 3), (1, 4), 48),
        (unit_stride(0) & aligned(16) & no_broadcast(), lambda: torch.randn(3, 1).expand(3, 2), (1, 4), 24),
    ],
)
def test_each_requirement_gets_its_smallest_repair(kernels, need, make, strides, size):
    op = kernels.add(clone, needs={"x": need})
    compiled, x = kernels.jit(lambda x: op(x)), make()
    torch.testing.assert_close(compiled(x), x)
    repaired = kernels.seen[-1][0]
    assert repaired.stride() == strides
    assert [(fixup.kind, fixup.bytes) for fixup in explain(compiled).fixups] == [("copy", size)]
    compiled(repaired)
    assert kernels.seen[-1][0] is repaired


@pytest.mark.parametrize(
    ("need", "shape", "strides", "restated"),
    [
        (contiguous, (1, 4), (7, 1), (4, 1)),
        (unit_stride(-1), (4, 1), (1, 9), (1, 1)),
        (aligned(16), (1, 4), (7, 1), (8, 1)),
        (no_broadcast(), (1, 4), (0, 1), (4, 1)),
        (contiguous, (0, 4), (1, 5), (4, 1)),
    ],
)
def test_a_stride_that_addresses_nothing_is_restrided_by_a_view(kernels, need, shape, strides, restated):
    op = kernels.add(clone, needs={"x": need})
    compiled, x = kernels.jit(lambda x: op(x)), torch.randn(4).as_strided(shape, strides)
    torch.testing.assert_close(compiled(x), x)
    assert (kernels.seen[0][0].stride(), kernels.seen[0][0].data_ptr()) == (restated, x.data_ptr())
    assert explain(compiled).bytes_copied == 0


def test_interleaved_axes_that_never_collide_are_not_copied(kernels):
    op = kernels.add(clone, needs={"x": non_overlapping})
    x = torch.randn(8).as_strided((3, 2), (2, 3))
    kernels.jit(lambda x: op(x))(x)
    assert kernels.seen[0][0] is x


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
def test_expanded_to_is_a_stride_zero_view(kernels, cache):
    op = kernels.add(add, needs={"y": expanded_to(lambda x: x.shape)})
    compiled = kernels.jit(lambda x, y: op(x, y), cache=cache)
    for rows in (3, 5):
        x, y = torch.randn(rows, 4), torch.randn(4)
        torch.testing.assert_close(compiled(x, y), x + y)
        seen = kernels.seen[-1][1]
        assert (seen.shape, seen.stride(), seen.data_ptr()) == ((rows, 4), (0, 1), y.data_ptr())
        assert [(fixup.kind, fixup.bytes) for fixup in explain(compiled).fixups] == [("view", 0)]


def test_the_gradient_of_an_expanded_argument_has_its_own_shape(kernels):
    needs = {"y": expanded_to(lambda x: x.shape)}
    forward = kernels.add(lambda x, y: x * y, needs=needs)
    meta = lambda g, x, y: (TensorProxy(like=x), TensorProxy(like=y))  # noqa: E731
    backward = kernels.add(lambda g, x, y: (g * y, g * x), meta=meta, needs=needs)

    def rule(x, y):
        out = forward.symbol(x, y)
        put_grads((x, y), backward.symbol(get_grad(out), x, y))
        return out

    kernels.executor.register_implementation(forward.symbol, forward.symbol, grad_transform=rule)
    x, y = torch.randn(3, 4), torch.randn(2, 2, requires_grad=True)
    function = lambda x, y: forward(x, y.t().reshape(1, 4))  # noqa: E731
    actual, expected = (torch.autograd.grad(f(x, y).sum(), y) for f in (kernels.jit(function), function))
    torch.testing.assert_close(actual, expected)


def test_dense_like_follows_the_other_argument_after_its_repair(kernels):
    op = kernels.add(add, needs={"x": dense_like("y"), "y": dense})
    compiled = kernels.jit(lambda x, y: op(x, y))
    for _, x in layouts(torch.randn(2, 3, 4)):
        for _, y in layouts(torch.randn(2, 3, 4)):
            torch.testing.assert_close(compiled(x, y), x + y)
            seen_x, seen_y = kernels.seen[-1]
            assert seen_x.stride() == seen_y.stride()
            assert (seen_x is x) == (x.stride() == seen_y.stride())


def test_a_proven_edge_costs_nothing(kernels):
    op = kernels.doubler(gives=fresh & contiguous)
    loose = kernels.add(clone, needs={"x": unit_stride(0) & aligned(16) & non_overlapping})
    compiled = kernels.jit(lambda x, w: (op(op(x @ w)), loose((x @ w)[:, 4:].t())))
    compiled(torch.randn(4, 4), torch.randn(4, 8))
    assert inserted(compiled) == []


def test_a_promise_proves_what_it_implies_and_no_more(kernels):
    producer = kernels.add(clone, gives=fresh & dense)
    weaker, stronger = kernels.add(clone, needs={"x": no_broadcast()}), kernels.doubler()
    for consumer, symbols in ((weaker, []), (stronger, ["guard"])):
        compiled = kernels.jit(lambda x, consumer=consumer: consumer(producer(x)))
        compiled(torch.randn(3, 4).t())
        assert inserted(compiled) == symbols


def test_a_broken_edge_is_a_named_repair_in_the_trace(kernels):
    op = kernels.doubler()
    compiled, x = kernels.jit(lambda x: op((x @ x).t())), torch.randn(4, 4)
    torch.testing.assert_close(compiled(x), (x @ x).t() * 2)
    assert inserted(compiled) == ["repair"]
    assert "# double_0 needs `x` to be contiguous\n" in str(thunder.last_traces(compiled)[-1])


def test_consumers_share_one_copy(kernels):
    first, second = kernels.doubler(), kernels.doubler()
    compiled = kernels.jit(lambda x: first(x) + second(x))
    compiled(torch.randn(3, 4).t())
    assert kernels.seen[0][0] is kernels.seen[1][0]
    assert len(explain(compiled).fixups) == 1


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_consumers_with_different_needs_share_one_copy_too(kernels, order):
    ops = [kernels.add(clone, needs={"x": need}, gives=fresh) for need in (unit_stride(-1), contiguous)]
    first, second = (ops[index] for index in order)
    compiled, x = kernels.jit(lambda x: first(x) + second(x)), torch.randn(2, 3, 4).permute(2, 1, 0)
    torch.testing.assert_close(compiled(x), x * 2)
    assert explain(compiled).bytes_copied == x.nbytes
    legal_for_one = embed(x, gap=1)
    compiled(legal_for_one)
    assert kernels.seen[-2:][order.index(0)][0] is legal_for_one


def test_one_tensor_may_have_two_needs_in_one_call(kernels):
    op = kernels.add(add, needs={"x": contiguous, "y": dense_in(1, 0)})
    x = torch.randn(3, 4)
    torch.testing.assert_close(kernels.jit(lambda x: op(x, x))(x), x * 2)
    assert [tensor.stride() for tensor in kernels.seen[0]] == [(4, 1), (1, 3)]


def test_a_copy_is_freed_after_its_last_use(kernels):
    copies, alive = [], []

    def first(x):
        copies.append(weakref.ref(x))
        return double(x)

    def second(x):
        kernels.seen.clear()
        alive.append(copies[0]() is not None)
        return x + 1

    first, second = kernels.add(first, needs={"x": contiguous}, gives=fresh), kernels.add(second)
    kernels.jit(lambda x: second(first(x)))(torch.randn(3, 4).t())
    assert alive == [False]


def test_none_behind_a_tensor_proxy_passes(kernels):
    nothing = kernels.add(lambda x: None)
    op = kernels.add(lambda x, y: x + 1, needs={"*": contiguous})
    x = torch.randn(3)
    torch.testing.assert_close(kernels.jit(lambda x: op(x, nothing(x)))(x), x + 1)


def test_incoming_gradients_of_every_layout(kernels):
    op = kernels.differentiable_doubler()
    compiled, x = kernels.jit(lambda x: op(x)), torch.randn(4, 3).t().requires_grad_()
    for name, grad in layouts(torch.randn(3, 4)):
        torch.testing.assert_close(torch.autograd.grad(compiled(x), x, grad)[0], grad * 2, msg=name)
    assert thunder.cache_misses(compiled) == 1


def test_backward_keeps_its_unpacking_where_thunders_cuda_graphs_look_for_it(kernels):
    op = kernels.differentiable_doubler()
    compiled = kernels.jit(lambda x: op(x).sin())
    compiled(torch.randn(3, 4, requires_grad=True))
    before, after = ([b.sym.name for b in t.bound_symbols] for t in thunder.last_backward_traces(compiled)[-2:])
    assert after != before
    assert after[:10] == before[:10]


def test_one_instance_serves_many_functions_and_threads(kernels):
    op, transform = kernels.doubler(), ContractTransform()
    functions = [kernels.jit(lambda x: op(x), transforms=[transform]) for _ in range(2)]
    functions[0](torch.randn(3, 4).t())
    functions[1](torch.randn(4, 3))
    assert [explain(function).bytes_copied for function in functions] == [48, 0]
    inputs = [x for _, x in layouts(torch.randn(4, 3))] * 8
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(functions[0], inputs)), [x * 2 for x in inputs])


def test_a_second_transform_adds_nothing(kernels):
    op = kernels.doubler()
    compiled = kernels.jit(lambda x: op(x), transforms=[ContractTransform(), ContractTransform()])
    compiled(torch.randn(3, 4).t())
    assert (inserted(compiled), explain(compiled).bytes_copied) == (["guard"], 48)


def test_a_stateful_operator_keeps_its_state(kernels):
    class Counter:
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return raw(x) * self.calls

    def attach(bsym):
        bsym._call_ctx = {"count": Counter()}

    symbol = kernels.executor.register_operator("count", meta=lambda x: TensorProxy(like=x), bind_postprocess=attach)
    kernels.executor.register_implementation(thunder.torch.sin, symbol)
    contract(symbol, needs={"x": contiguous})
    compiled = kernels.jit(lambda x: x.sin())
    compiled(torch.randn(3, 4).t())
    states = [trace.python_ctx()["count"] for trace in thunder.last_traces(compiled) if "count" in trace.python_ctx()]
    assert {state.calls for state in states} == {1}


@pytest.mark.parametrize(
    ("need", "reason"),
    [
        (unit_stride(2), "Axis 2 is out of range"),
        (no_broadcast(-3), "Axis -3 is out of range"),
        (dense_in(0), "each of its 2 axes"),
        (contiguous & unit_stride(0), "contradict"),
        (contiguous & dense_in(1, 0), "contradict"),
        (unit_stride(0) & unit_stride(1), "contradict"),
        (contiguous & aligned(16), "contradict"),
        (expanded_to(lambda: (2, 5)), r"does not broadcast to \(2, 5\)"),
        (expanded_to(lambda: None), "not sizes"),
    ],
)
@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
def test_an_impossible_need_names_operator_argument_layout_and_line(kernels, need, reason, cache):
    op = kernels.add(clone, needs={"x": need})

    def function(x):
        return op(x)

    with pytest.raises(ContractError, match=reason) as raised:
        kernels.jit(function, cache=cache)(torch.randn(3, 5))
    for part in ("clone_0", "`x`", "(3, 5)", f"{__file__}:{function.__code__.co_firstlineno + 1}"):
        assert part in str(raised.value)
    assert kernels.seen == []


def test_dense_like_refuses_another_rank(kernels):
    op = kernels.add(add, needs={"x": dense_like("y")})
    with pytest.raises(ContractError, match="`y` has 1 axes"):
        kernels.jit(lambda x, y: op(x, y))(torch.randn(3, 4), torch.randn(4))
