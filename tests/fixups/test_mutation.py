"""Writes and aliases across repairs. Each program is compared with eager on plain, correct operators."""

import pytest
import thunder
import torch
from support import embed, inserted, layouts, raw
from thunder.core.proxies import TensorProxy

from thunder_contracts import ContractError, alias_of, contiguous, dense_in, explain, fresh


def test_a_repaired_target_is_written_back_on_every_layout(kernels):
    op = kernels.incrementer()
    compiled = kernels.jit(lambda x: op(x))
    for name, x in layouts(torch.randn(3, 4)):
        memory = torch.empty(0).set_(x.untyped_storage())
        before, expected, gaps = memory.clone(), x + 1, memory.isnan()
        if name.startswith(("broadcast", "sliding")):
            with pytest.raises(ContractError, match=r"increment_0.*test_mutation.py:\d+.*`x`.*strides \(.*overlap"):
                compiled(x)
            torch.testing.assert_close(memory, before)
        else:
            compiled(x)
            torch.testing.assert_close(x, expected, msg=name)
            assert torch.equal(memory.isnan(), gaps), name
            assert [f.kind for f in explain(compiled).fixups] == ([] if x.is_contiguous() else ["copy", "write_back"])


def test_a_write_into_overlap_is_refused_without_any_need(kernels):
    op = kernels.incrementer(needs={})
    with pytest.raises(ContractError, match="writes to `x`"):
        kernels.jit(lambda x: op(x))(torch.zeros(12)[:4].expand(3, 4))
    with pytest.raises(ContractError, match="overlap"):
        kernels.jit(lambda x: x.add_(1))(torch.zeros(4).expand(3, 4))
    assert kernels.seen == []


@pytest.mark.parametrize("how", ["torch", "view", "other input", "declared", "no contract"])
def test_a_copy_is_not_reused_after_its_source_changed(kernels, how):
    op, declared = kernels.doubler(), kernels.incrementer()
    undeclared = kernels.add(lambda x: x.add_(1))
    write = {
        "torch": lambda x, row: x.add_(1),
        "view": lambda x, row: x[0].add_(1),
        "other input": lambda x, row: row.add_(1),
        "declared": lambda x, row: declared(x),
        "no contract": lambda x, row: undeclared(x),
    }[how]

    def function(x, row):
        first = op(x)
        written = write(x, row)
        return first, op(x), written

    x = torch.randn(3, 4).t()
    before = x.clone()
    first, second, _ = kernels.jit(function)(x, x[0])
    assert not torch.equal(x, before)
    torch.testing.assert_close((first, second), (before * 2, x * 2))


def test_a_write_to_unrelated_new_memory_keeps_the_copy_shared(kernels):
    op = kernels.doubler()
    compiled = kernels.jit(lambda x: op(x).add_(1) + op(x))
    compiled(torch.randn(3, 4).t())
    assert len(explain(compiled).fixups) == 1


VIEWS = {
    "itself": lambda x: x,
    "row": lambda x: x[1],
    "corner": lambda x: x[1:, ::2],
    "transpose": lambda x: x.t(),
    "diagonal": lambda x: x.diagonal(),
}


def viewer(kernels, view, **terms):
    def meta(x):
        return TensorProxy(like=x, shape=view(torch.empty(x.shape)).shape)

    return kernels.add(lambda x: view(raw(x)), meta=meta, needs={"x": contiguous}, **terms)


@pytest.mark.parametrize("gives", [None, alias_of("x") & contiguous])
@pytest.mark.parametrize("name", VIEWS)
def test_a_write_to_a_view_of_a_repaired_input_reaches_the_original(kernels, name, gives):
    op = viewer(kernels, VIEWS[name], gives=gives)
    for function in (lambda x: op(x).add_(1) * 1, lambda x: op(x)):
        x = embed(torch.randn(4, 6), (1, 0), gap=2, offset=3)
        expected = x.clone()
        VIEWS[name](expected).add_(1)
        result = kernels.jit(function)(x)
        if not torch.equal(x, expected):
            result.add_(1)
        torch.testing.assert_close((x, result), (expected, VIEWS[name](expected)))


def test_a_view_of_a_repaired_input_sees_a_later_write_to_the_original(kernels):
    op, increment, double = viewer(kernels, VIEWS["itself"], gives=contiguous), kernels.incrementer(), kernels.doubler()

    def function(x):
        y = op(x)
        increment(x)
        return double(y)

    x = torch.randn(3, 4).t()
    expected = (x + 1) * 2
    torch.testing.assert_close(kernels.jit(function)(x), expected)


def test_a_view_that_the_original_cannot_have_is_refused_only_if_it_matters(kernels):
    flat = viewer(kernels, lambda x: x.view(-1), gives=alias_of("x"))
    x = torch.randn(3, 4).t()
    before = x.clone()
    for function in (lambda x: flat(x).add_(1) * 1, lambda x: flat(x)):
        with pytest.raises(ContractError, match="no such view"):
            kernels.jit(function)(x)
    torch.testing.assert_close(x, before)
    torch.testing.assert_close(kernels.jit(lambda x: flat(x) * 2)(x), x.flatten() * 2)
    torch.testing.assert_close(kernels.jit(lambda x: flat(x.sin()).add_(1))(x), x.sin().flatten() + 1)


def test_a_writer_that_returns_its_target_returns_the_original(kernels):
    op = kernels.add(lambda x: raw(x).add_(1), needs={"x": contiguous}, writes="x")
    x = torch.zeros(3, 4).t()
    assert kernels.jit(lambda x: op(x))(x) is x
    assert x.eq(1).all()


def bump_both(a, b):
    raw(a).add_(1)
    raw(b).mul_(2)


def test_a_tensor_written_under_two_names_gets_one_copy(kernels):
    op = kernels.add(bump_both, meta=lambda a, b: None, needs={"*": contiguous}, writes="a b")
    for function in (lambda x, y: op(x, x), lambda x, y: op(x, y)):
        x = torch.ones(3, 4).t()
        kernels.jit(function)(x, x)
        assert x.eq(4).all()


def test_written_arguments_may_interleave_but_not_overlap(kernels):
    op = kernels.add(bump_both, meta=lambda a, b: None, needs={"*": contiguous}, writes=("a", 1))
    compiled, base = kernels.jit(lambda a, b: op(a, b)), torch.ones(3, 5) * 3
    with pytest.raises(ContractError, match="overlaps `b`"):
        compiled(base[:, :2], base[:, 1:3])
    assert base.eq(3).all()
    compiled(base[:, :2], base[:, 2:4])
    assert base.tolist() == [[4, 4, 6, 6, 3]] * 3


def test_writes_decided_at_run_time(kernels):
    def maybe(x, flag):
        return raw(x).add_(1) * 1 if flag > 0 else raw(x) * 1

    op = kernels.add(maybe, needs={"x": contiguous}, gives=fresh, writes=lambda flag: "x" if flag > 0 else None)
    compiled = kernels.jit(lambda x, flag: op(x, flag), cache="symbolic values")
    x = torch.zeros(3, 4).t()
    for flag, total in ((0, 0), (1, 12), (0, 12)):
        compiled(x, flag)
        assert x.sum() == total
    torch.testing.assert_close(compiled(torch.ones(3).expand(4, 3), 0), torch.ones(4, 3))
    assert thunder.cache_misses(compiled) == 1


def transposing_executor(kernels, **terms):
    """Make `sin` return a column-major tensor, as an executor is free to."""
    op = kernels.add(lambda a: a.sin().t().contiguous().t(), **terms)
    kernels.executor.register_implementation(thunder.torch.sin, op.symbol)


@pytest.mark.parametrize("terms", [{}, {"gives": fresh}, {"gives": fresh & dense_in(1, 0)}])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sin().view(-1),
        lambda x: x.sin().view(2, 12)[1],
        lambda x: x.sin().view_as(torch.empty(8, 3)),
        lambda x: x.sin().view(torch.float64),
        lambda x: torch.view_as_complex(x.sin().view(4, 3, 2)),
    ],
)
@pytest.mark.slow
def test_a_view_that_eager_accepts_works_on_any_executors_layout(kernels, function, terms):
    transposing_executor(kernels, **terms)
    x = torch.randn(4, 6)
    with pytest.raises(RuntimeError, match="stride"):
        kernels.stock(function)(x)
    torch.testing.assert_close(kernels.jit(function)(x), function(x))


@pytest.mark.parametrize(
    "function", [lambda x: x.sin().view(-1) + 1, lambda x: x.sin().view(-1) + x.new_zeros(1).add_(1)]
)
def test_a_view_inside_a_compiled_region_works_too(kernels, function):
    transposing_executor(kernels, gives=fresh)
    x = torch.randn(4, 6)
    fuser = thunder.get_executor("torchcompile")
    with torch.compiler.set_stance("force_eager"):
        with pytest.raises(RuntimeError, match="stride"):
            kernels.stock(function, [fuser])(x)
        torch.testing.assert_close(kernels.jit(function, [fuser])(x), function(x))


def test_a_repaired_view_may_be_updated_in_place(kernels):
    transposing_executor(kernels, gives=fresh)
    function, x = lambda x: x.sin().view(-1).add_(1) * 2, torch.randn(4, 6)
    torch.testing.assert_close(kernels.jit(function)(x), function(x))


def test_a_view_that_only_splits_axes_needs_no_guard(kernels):
    compiled = kernels.jit(lambda x: x.view(2, 2, 1, 6))
    compiled(torch.randn(6, 4).t())
    assert inserted(compiled) == []
