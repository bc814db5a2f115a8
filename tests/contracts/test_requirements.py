"""The requirements that real kernels add: each is met on every layout, with no more copies than it takes."""

import itertools

import pytest
import torch
from support import inserted, layouts, raw
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy

from thunder_contracts import (
    ContractError,
    ContractTransform,
    aligned,
    contiguous,
    contract,
    dense_in,
    dense_like,
    disjoint_from,
    explain,
    flattenable,
    fresh,
    indexable_with,
    on_device,
    pinned,
    same_strides,
    unit_stride,
    unsupported,
)
from thunder_contracts.contracts.need import UnmeetableError, cheapest_repair
from thunder_contracts.ir.strides import Layout
from thunder_contracts.testing import check_contract, draft_contract


def gemm_operand(x):
    """Takes row-major or column-major."""
    return raw(x.mT).mT * 2 if x.mT.is_contiguous() else raw(x) * 2


def by_rows(x):
    """Has one stride for all rows."""
    return x.as_strided((x.numel() // x.size(-1), x.size(-1)), (x.stride(-2), 1)).reshape(x.shape) * 2


def one_set_of_strides(a, b):
    return a + b.as_strided(b.shape, a.stride())


def restricted(out, x):
    out.zero_()
    out.add_(x)


def narrow_offsets(x):
    wrapped = [(row * x.stride(0) + 2**31) % 2**32 - 2**31 for row in range(len(x))]
    return torch.stack([x[row] if offset >= 0 else x[0] for row, offset in enumerate(wrapped)])


@pytest.mark.parametrize(
    ("kernel", "need", "shape", "is_met"),
    [
        (gemm_operand, contiguous | dense_in(1, 0), (4, 6), lambda x: x.is_contiguous() or x.t().is_contiguous()),
        (
            by_rows,
            flattenable(0, -2) & unit_stride(-1),
            (2, 3, 4),
            lambda x: x.stride() == (3 * x.stride(1), x.stride(1), 1),
        ),
        (by_rows, flattenable(0, -2) & unit_stride(-1), (3, 1, 4), lambda x: x.stride(2) == 1),
    ],
)
def test_only_a_layout_that_breaks_the_need_is_copied(kernels, kernel, need, shape, is_met):
    op = kernels.add(kernel, needs={"x": need}, gives=fresh)
    compiled = kernels.jit(lambda x: op(x))
    for name, x in layouts(torch.randn(shape)):
        assert torch.equal(compiled(x), x * 2), name
        assert (explain(compiled).bytes_copied == 0) == is_met(x), name
    check_contract(op.symbol, torch.randn(shape))


def test_of_two_repairs_the_cheaper_is_taken_and_a_promise_of_either_proves_the_choice(kernels):
    need = (contiguous | unit_stride(-1) & aligned(32)).resolve(2, None)
    assert cheapest_repair(need, Layout((100, 8), (0, 2), 4, 64)).bytes == 32
    first = kernels.add(lambda x: x.contiguous() + 1, gives=fresh & contiguous)
    second = kernels.add(gemm_operand, needs={"x": contiguous | dense_in(1, 0)}, gives=fresh)
    compiled = kernels.jit(lambda x: second(first(x).t()))
    compiled(torch.randn(3, 4))
    assert inserted(compiled) == []
    assert repr(aligned(16) & (contiguous | unit_stride(0))) == "aligned(16) & (contiguous | unit_stride(0))"


def test_same_strides_copies_one_tensor_or_if_it_must_both(kernels):
    op = kernels.add(one_set_of_strides, needs={"b": same_strides("a")}, gives=fresh)
    compiled = kernels.jit(lambda a, b: op(a, b))
    for (first, a), (second, b) in itertools.product(*(list(layouts(torch.randn(3, 4))) for _ in range(2))):
        assert torch.equal(compiled(a, b), a + b), (first, second)
        copies = sum(fixup.kind == "copy" for fixup in explain(compiled).fixups)
        assert (copies == 0) == (a.stride() == b.stride()), (first, second)
        assert copies < 2 or all(
            t.untyped_storage().nbytes() < t.nbytes or 0 in t.stride() or t.stride() == (1, 1) for t in (a, b)
        )
    a, b = torch.randn(4).expand(3, 4), torch.randn(3, 1).expand(3, 4)
    assert torch.equal(compiled(a, b), a + b)
    assert len(explain(compiled).fixups) == 2


@pytest.mark.parametrize("needs", [{"x": disjoint_from("out")}, {"out": disjoint_from("x")}])
def test_of_two_that_overlap_the_one_that_is_only_read_is_copied(kernels, needs):
    op = kernels.add(restricted, meta=lambda out, x: None, needs=needs, writes="out")
    for cut, copied in [(lambda t: (t[:4], t[4:]), 0), (lambda t: (t[:4], t[2:6]), 16), (lambda t: (t[:4],) * 2, 16)]:
        compiled, (out, x) = kernels.jit(lambda out, x: op(out, x)), cut(torch.arange(8.0))
        expected = x.clone()
        compiled(out, x)
        assert torch.equal(out, expected)
        assert [(f.argument, f.bytes) for f in explain(compiled).fixups] == [("x", copied)] * bool(copied)


def test_offsets_past_32_bits_are_packed_or_refused(kernels):
    op = kernels.add(narrow_offsets, needs={"x": indexable_with(torch.int32)}, gives=fresh)
    x = torch.empty(0, dtype=torch.int8).set_(torch.UntypedStorage(2**31 + 4), 0, (3, 4), (2**30, 1))
    x.copy_(torch.arange(12).view(3, 4))
    assert not torch.equal(op(x), x)
    assert torch.equal(kernels.jit(lambda x: op(x))(x), x)
    with pytest.raises(UnmeetableError, match="Split the tensor"):
        cheapest_repair(indexable_with(torch.int16).resolve(1, None), Layout((40_000,), (1,), 4))


def test_never_copy_raises_in_place_of_a_copy_and_an_audit_notes_it(kernels):
    op = kernels.doubler(never_copy="x")
    compiled, x = kernels.jit(lambda x: op(x)), torch.randn(4, 4)
    assert torch.equal(compiled(x), x * 2)
    with pytest.raises(ContractError, match=r"`x` to be contiguous.*never_copy"):
        compiled(x.t())
    audited = kernels.jit(lambda x: op(x), transforms=[ContractTransform(mode="audit")])
    audited(x.t())
    assert [fixup.kind for fixup in explain(audited).fixups] == ["refusal"]
    check_contract(op.symbol, x)


@pytest.mark.parametrize(
    ("kernel", "examples", "needs"),
    [
        (gemm_operand, [(2, 4, 6)], {"x": contiguous | dense_in(0, 2, 1)}),
        (by_rows, [(2, 3, 4)], {"x": unit_stride(-1) & flattenable(0, -2)}),
        (one_set_of_strides, [(3, 4)] * 2, {"b": same_strides("a")}),
        (restricted, [(3, 4)] * 2, {"x": disjoint_from("out")}),
        (narrow_offsets, [(3, 4)], {"x": indexable_with(torch.int32)}),
    ],
)
@pytest.mark.slow
def test_each_word_is_drafted_from_a_plain_function_and_the_text_runs(kernel, examples, needs):
    examples, names = list(map(torch.randn, examples)), {}
    draft = draft_contract(kernel, *examples)
    assert dict(draft.needs) == needs
    exec(str(draft), names)
    check_contract(names[f"{kernel.__name__}_op"], *examples)


HALVES = (torch.float16, torch.bfloat16)


@pytest.mark.parametrize(
    "when",
    [
        lambda x: x.dtype == torch.float16,
        lambda x: x.dtype is torch.half,
        lambda x: x.dtype in HALVES and x.device == torch.device("cpu"),
        lambda x: x.dtype is dtypes.float16,
    ],
)
def test_a_condition_may_speak_of_torchs_dtypes_or_thunders(kernels, when):
    op = kernels.doubler(refuses=unsupported("it overflows", when=when))
    compiled = kernels.jit(lambda x: op(x))
    assert torch.equal(compiled(torch.ones(2)), torch.full((2,), 2.0))
    with pytest.raises(ContractError, match="overflows"):
        compiled(torch.ones(2).half())


def test_dense_like_pairs_lists_element_by_element(kernels):
    def add(xs, ys):
        return sum(map(one_set_of_strides, xs, ys))

    op = kernels.add(add, meta=lambda xs, ys: TensorProxy(like=xs[0]), needs={"ys": dense_like("xs")}, gives=fresh)
    xs, ys = [torch.randn(3, 4), torch.randn(4, 3).t()], [torch.randn(3, 4) for _ in range(2)]
    torch.testing.assert_close(kernels.jit(lambda xs, ys: op(xs, ys))(xs, ys), sum(xs) + sum(ys))


def test_a_writer_that_replaces_a_list_of_functions_runs(kernels):
    def first(x): ...

    def second(x): ...

    meta, run = lambda x: None, lambda x: raw(x).add_(1) is None or None
    contract(kernels.executor.register_operator("bump", meta=meta, fn=run, replaces=[first, second]), writes="x")
    kernels.jit(lambda x: (first(x), second(x))[0])(x := torch.zeros(2))
    assert x.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: contiguous | dense_like("x"), "cannot hold `dense_like`"),
        (lambda: contiguous | "dense", "not a requirement"),
        (lambda: indexable_with(torch.float32), "integer type"),
        (lambda: flattenable(0, "last"), "as an integer"),
    ],
)
def test_a_malformed_word_is_refused(declare, message):
    with pytest.raises(ContractError, match=message):
        declare()


def reads_the_host(x, table):
    assert table.is_cuda or table.is_pinned()
    torch.cuda._sleep(20_000_000)
    return x + raw(table).to(x.device, non_blocking=True)


@pytest.mark.gpu
@pytest.mark.parametrize("need", [pinned, pinned | on_device("cuda")], ids=repr)
def test_pinned_memory_is_asked_for_and_kept(kernels, need):
    op = kernels.add(reads_the_host, needs={"table": need & contiguous}, gives=fresh)
    x, table = torch.randn(4, 4, device="cuda"), torch.randn(4, 4)
    compiled = kernels.jit(lambda x, table: op(x, table))
    for given, copies in [
        (table.pin_memory(), 0),
        (table, 1),
        (table.pin_memory().t(), 1),
        (table.cuda(), need is pinned),
    ]:
        assert torch.equal(compiled(x, given), x + given.cuda())
        assert len(explain(compiled).fixups) == copies
    check_contract(op.symbol, x, table.pin_memory())


@pytest.mark.gpu
def test_a_repair_keeps_pinned_memory_pinned_and_a_draft_asks_for_it(kernels):
    op = kernels.add(reads_the_host, needs={"table": contiguous}, gives=fresh)
    x, table = torch.randn(4, 4, device="cuda"), torch.randn(4, 4).pin_memory()
    assert torch.equal(kernels.jit(lambda x, table: op(x, table))(x, table.t()), x + table.t().cuda())
    assert dict(draft_contract(reads_the_host, x, table).needs) == {"table": contiguous & pinned}
