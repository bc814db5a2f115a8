"""`prefers`: layouts and sizes that only buy speed."""

import itertools
import weakref

import pytest
import thunder
import torch
import torch.nn.functional as F
from gpu_support import assert_matches, jit, randn
from support import built, embed, fake_cuda, inserted, layouts, raw, relative_error
from thunder.executors import torchex
from thunder.executors.torch_compile import TorchCompileExecutor, torch_compile_ex

from thunder_contracts import (
    ContractError,
    ContractsBackend,
    ContractTransform,
    aligned,
    contiguous,
    contract,
    dense_like,
    explain,
    fresh,
    unit_stride,
)
from thunder_contracts.contracts import registry
from thunder_contracts.contracts.requirements import padded_to
from thunder_contracts.ir.strides import Layout, dense_strides
from thunder_contracts.kernels.products import costs
from thunder_contracts.report.record import RESULT

LARGE = 1024, 1024


def negation(kernels, **terms):
    return kernels.add(lambda x: -x, **{"prefers": {"x": contiguous}, "gives": fresh, **terms})


def run(kernels, op, x, **options):
    compiled = kernels.jit(lambda x: op(x), transforms=[ContractTransform(**options)])
    torch.testing.assert_close(compiled(x), -x)
    return explain(compiled), kernels.seen[-1][0]


def test_a_large_tensor_is_copied_for_a_preference_and_the_verdict_does_not_count_it(kernels):
    op = negation(kernels, needs={"x": aligned(4)})
    report, seen = run(kernels, op, torch.randn(LARGE).t())
    assert seen.is_contiguous()
    assert [(f.kind, f.argument, f.bytes) for f in report.fixups] == [("copy", "x", seen.nbytes)]
    assert (report.verdict, len(report.totals)) == ("clean", 1)


@pytest.mark.parametrize(
    ("x", "terms", "options"),
    [
        (torch.zeros(8, 8).t(), {}, {}),
        (torch.zeros(LARGE), {}, {}),
        (torch.zeros(LARGE).expand(2, *LARGE), {}, {}),
        (torch.zeros(LARGE).t(), {"never_copy": "x"}, {}),
        (torch.zeros(LARGE).t(), {"gives": None}, {}),
        (torch.zeros(LARGE).t(), {"writes": "x"}, {}),
        (torch.zeros(LARGE).t(), {"needs": {"x": unit_stride(0)}}, {}),
        (torch.zeros(LARGE).t(), {"gives": fresh & dense_like("x")}, {}),
        (torch.zeros(LARGE).t(), {}, {"mode": "strict"}),
        (torch.zeros(LARGE).t(), {}, {"mode": "audit"}),
        (torch.zeros(LARGE).t(), {}, {"rebind": False}),
    ],
    ids=["small", "met", "broadcast", "never_copy", "alias", "written", "need", "tied", "strict", "audit", "no rebind"],
)
def test_no_copy_is_made_that_would_not_pay_or_is_not_allowed(kernels, x, terms, options):
    report, seen = run(kernels, negation(kernels, **terms), x, **options)
    assert (seen.data_ptr(), report.totals) == (x.data_ptr(), [])


def test_a_copy_for_a_preference_keeps_the_need_met_and_does_not_hide_its_repair(kernels):
    op = negation(kernels, needs={"x": aligned(64)}, prefers=lambda x: {"x": unit_stride(x.ndim - 1)})
    report, seen = run(kernels, op, torch.randn(1025, 1025).t())
    assert (seen.stride(), [f.for_speed for f in report.fixups]) == ((1040, 1), [False, True])
    assert (report.verdict, "prefers unit_stride(1)" in str(report)) == ("repaired", True)


def test_a_copy_for_a_preference_is_freed_after_its_call(kernels):
    given, alive = [], []

    def negate(x):
        kernels.seen.clear()
        given.append(weakref.ref(x))
        alive.append(sum(reference() is not None for reference in given))
        return -x

    op = kernels.add(negate, prefers={"x": contiguous}, gives=fresh)
    kernels.jit(lambda x: op(op(op(x.t()).t()).t()))(torch.zeros(LARGE))
    assert alive == [1, 1, 1]


def test_a_preference_that_is_no_layout_of_one_argument_is_an_error(kernels):
    with pytest.raises(ContractError, match="preference of `x` has `dense_like`, which belongs in `needs`"):
        negation(kernels, prefers={"x": dense_like("x")})
    with pytest.raises(ContractError, match="`y`, which is not an argument"):
        negation(kernels, prefers={"y": contiguous})


def half(*shape, by_columns=False):
    return Layout(shape, dense_strides(shape, (1, 0) if by_columns else tuple(range(len(shape)))), 2)


@pytest.mark.parametrize(
    ("operands", "transposed", "padded"),
    [
        ((half(4, 1024, 768), half(50257, 768)), True, ((4, 1024, 768), (50264, 768))),
        ((half(4096, 50257), half(50257, 768)), False, ((4096, 50264), (50264, 768))),
        ((half(50257, 4096, by_columns=True), half(4096, 768)), False, ((50264, 4096), (4096, 768))),
        ((half(8192, 768), half(30522, 768), half(30522)), True, ((8192, 768), (30528, 768), (30528,))),
        ((half(1024, 384), half(51865, 384)), True, ((1024, 384), (51872, 384))),
        ((half(4, 768), half(50257, 768)), True, None),
        ((half(8191, 4096), half(4096, 4096)), True, None),
        ((half(4096, 8191, by_columns=True), half(8191, 4096)), False, None),
    ],
    ids=[
        "logits",
        "input's gradient",
        "weight's gradient",
        "bias",
        "narrow",
        "decoding",
        "odd tokens",
        "their gradient",
    ],
)
def test_only_innermost_sizes_are_padded_and_only_in_large_products(operands, transposed, padded):
    found = costs.padding_for(operands, transposed, 8)
    assert (found and found.operands) == padded


@pytest.mark.parametrize(
    ("dtype", "words", "pads"), [(torch.bfloat16, 50257, True), (torch.bfloat16, 50304, False), (None, 50257, False)]
)
def test_torchs_products_prefer_padding_in_half_precision_on_a_gpu(dtype, words, pads):
    compiled = thunder.jit(lambda x, w: F.linear(x, w), executors=[], transforms=[ContractTransform()])
    trace = built(compiled, fake_cuda(4096, 768, dtype=dtype), fake_cuda(words, 768, dtype=dtype))
    assert ("contract_padded" in trace.python()) == pads


@pytest.fixture
def padding_always_pays(monkeypatch):
    monkeypatch.setattr(costs, "MARGIN", -1)
    monkeypatch.setattr(registry, "_declared", dict(registry._declared))
    for op in (torchex.linear, torchex.matmul):
        contract(op, prefers={"*": padded_to(8)}, gives=fresh & contiguous)
    costs.padding_for.cache_clear()
    yield
    costs.padding_for.cache_clear()


@pytest.mark.usefixtures("padding_always_pays")
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w, b: F.linear(x, w, b), [(2, 3, 5), (7, 5), (7,)]),
        (lambda x, w: F.linear(x, w), [(3, 8), (7, 8)]),
        (lambda a, b: a @ b, [(3, 5), (5, 8)]),
    ],
    ids=["bias", "linear", "matmul"],
)
def test_a_padded_product_gives_eagers_values_strides_and_gradients_on_every_layout(function, shapes):
    compiled = thunder.jit(function, executors=[], transforms=[ContractTransform()])
    first, second, *bias = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    for (_, a), (_, b) in itertools.product(layouts(first), layouts(second)):
        inputs = [t.requires_grad_() for t in (a, b, *(embed(t, step=2) for t in bias))]
        actual, expected = compiled(*inputs), function(*inputs)
        gradient = torch.randn_like(expected)
        torch.testing.assert_close(*([y, *torch.autograd.grad(y, inputs, gradient)] for y in (actual, expected)))
        assert actual.is_contiguous()
        actual.add_(1)  # autograd forbids that on a view that a function has made.
    backward = ["padded_rows"] * (expected.shape[-1] == 7) + ["padded"] * 2
    assert ("padded" in inserted(compiled), inserted(compiled, backward=True)) == (True, backward)
    assert {total.kind for total in explain(compiled).totals} == {"pad"}


def head_and_loss(x, w, b, labels):
    logits = F.linear(x, w, b)
    return F.cross_entropy(logits.float().view(-1, w.shape[0]), labels.view(-1)), logits


def pads_of(compiled):
    return [(f.direction, f.argument) for f in explain(compiled).fixups if f.kind == "pad"]


WEIGHTS = [("forward", "w"), ("forward", "bias")]


@pytest.mark.slow
@pytest.mark.usefixtures("padding_always_pays")
@pytest.mark.parametrize(
    ("fuses", "returned", "pads"),
    [
        (True, 1, [*WEIGHTS, ("backward", "b")]),
        (True, 2, [*WEIGHTS, ("forward", RESULT), ("backward", "b")]),
        (False, 1, [*WEIGHTS, ("forward", RESULT), ("backward", "gradient"), ("backward", "b")]),
    ],
    ids=["loss", "loss and logits", "no fusion"],
)
def test_the_padding_stays_through_a_fused_loss_and_the_gradient_is_padded_once(fuses, returned, pads):
    def function(*inputs):
        return head_and_loss(*inputs)[:returned]

    compiled = thunder.jit(function, executors=[fusing()] * fuses, transforms=[ContractTransform()])
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(2, 4, 8), (13, 8), (13,)]]
    labels = torch.randint(13, (2, 4))
    actual, expected = compiled(*leaves, labels), function(*leaves, labels)
    incoming = list(map(torch.randn_like, expected))
    results = [[*ys, *torch.autograd.grad(ys, leaves, incoming)] for ys in (actual, expected)]
    torch.testing.assert_close(*results, check_stride=True)
    assert pads_of(compiled) == pads


@pytest.mark.usefixtures("padding_always_pays", "any_loss_is_large")
def test_the_backends_loss_reads_the_padded_logits_and_writes_a_padded_gradient():
    def function(*inputs):
        return head_and_loss(*inputs)[0]

    compiled, labels = torch.compile(function, backend=ContractsBackend()), torch.randint(13, (2, 4))
    leaves = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in [(2, 4, 8), (13, 8), (13,)]]
    results = [[loss := run(*leaves, labels), *torch.autograd.grad(loss, leaves)] for run in (compiled, function)]
    torch.testing.assert_close(*results, check_stride=True, atol=2e-3, rtol=0.02)
    assert pads_of(compiled) == [*WEIGHTS, ("backward", "b")]


def fusing():
    executor, products = TorchCompileExecutor("torchcompile"), ("linear", "matmul")
    executor._implmap = {k: v for k, v in torch_compile_ex.implmap.items() if not str(k).lower().endswith(products)}
    return executor


@pytest.mark.usefixtures("padding_always_pays")
def test_a_kernel_of_backward_gets_a_saved_result_without_gaps(kernels):
    times_cosine = kernels.add(lambda y, gradient: raw(y).cos() * gradient)

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            ctx.save_for_backward(y)
            return y.sin()

        @staticmethod
        def backward(ctx, gradient):
            return times_cosine(*ctx.saved_tensors, gradient)

    def function(x, w):
        return Sine.apply(F.linear(x, w)).sum()

    leaves = [torch.randn(shape, requires_grad=True) for shape in [(2, 4, 8), (13, 8)]]
    with torch.compiler.set_stance("force_eager"):
        runners = kernels.jit(function, [fusing()]), function
        torch.testing.assert_close(*(torch.autograd.grad(run(*leaves), leaves) for run in runners))


@pytest.mark.usefixtures("padding_always_pays")
def test_a_kernel_of_someone_else_gets_a_padded_products_result_without_gaps(kernels):
    op = kernels.add(lambda x: -x, gives=fresh)
    x, w = torch.randn(3, 8), torch.randn(7, 8)
    torch.testing.assert_close(kernels.jit(lambda x, w: op(F.linear(x, w)))(x, w), -F.linear(x, w))
    assert kernels.seen[-1][0].is_contiguous()


@pytest.mark.usefixtures("padding_always_pays")
def test_a_sparse_operand_is_left_as_it_is():
    a, b = torch.randn(3, 5), torch.randn(5, 7)
    compiled = thunder.jit(lambda a, b: a @ b, executors=[], transforms=[ContractTransform()])
    torch.testing.assert_close(compiled(a.to_sparse(), b), a @ b)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_a_head_with_an_odd_vocabulary_is_padded_in_both_passes(monkeypatch, graphs):
    def head(x, w, b):
        return F.linear(x, w, b)

    monkeypatch.setattr("thunder_contracts.plan.costs.TOO_LARGE_TO_COPY", 1 << 30)  # So that the head is captured.
    compiled = jit(head, cuda_graphs=graphs)
    for _ in range(4):
        assert_matches(compiled, head, [randn(8, 512, 1024), randn(20001, 1024), randn(20001)], randn(8, 512, 20001))
        padded = [(f.direction, f.op) for f in explain(compiled).fixups if f.kind == "pad"]
        assert padded == [("forward", "linear")] * 3 + [("backward", "contract_pad_gradient"), ("backward", "matmul")]
    assert [graph.replays > 0 for graph in explain(compiled).graphs] == [True, True] * graphs


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("returned", [1, 2])
def test_a_loss_over_an_odd_vocabulary_follows_eager_and_pads_its_gradient_once_at_most(graphs, returned):
    labels = torch.randint(20001, (8, 512), device="cuda")

    def function(x, w, b):
        loss, logits = head_and_loss(x, w / 32, b, labels)
        return (loss, logits)[:returned]

    compiled, leaves = jit(function, cuda_graphs=graphs), [randn(8, 512, 1024), randn(20001, 1024), randn(20001)]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    for _ in range(4):
        incoming = [torch.full((), 4096.0, device="cuda"), randn(8, 512, 20001) / 256][:returned]
        actual, expected = (
            [*ys, *torch.autograd.grad(ys, leaves, incoming)] for ys in (compiled(*leaves), function(*leaves))
        )
        assert all(a.stride() == e.stride() and relative_error(a, e) < 0.01 for a, e in zip(actual, expected))
        pads = set(pads_of(compiled)) - {("backward", "gradient")} if returned == 2 else set(pads_of(compiled))
        assert pads == {*WEIGHTS, ("backward", "b"), *[("forward", RESULT)] * (returned - 1)}
