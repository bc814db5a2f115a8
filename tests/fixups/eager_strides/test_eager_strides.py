import pytest
import thunder
import torch
from support import embed, layouts
from thunder.dynamo import thunderfx
from torch.nn import functional as F

from thunder_contracts import ContractError, ContractTransform, contiguous, explain, fresh

PROGRAMS = {
    "layer norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "interpolate": lambda x: F.interpolate(x, scale_factor=2.0),
    "convolution": lambda x: F.conv2d(x, torch.ones(5, 3, 1, 1)),
    "layer norm, then a slice": lambda x: F.layer_norm(x, x.shape[-1:]).transpose(0, 2)[::2],
}


def jit(function, **options):
    return thunder.jit(function, transforms=[ContractTransform(eager_strides=True, **options)])


def order(x):
    return sorted((axis for axis in range(x.ndim) if x.shape[axis] > 1), key=x.stride)


def transposed():
    return torch.randn(2, 4, 3, 8).transpose(1, 3).requires_grad_()


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
def test_results_have_eagers_order_for_each_layout_of_one_compiled_function(name):
    function, differs = PROGRAMS[name], False
    compiled, without = jit(function), thunder.jit(function, transforms=[ContractTransform()])
    values = torch.randn(2, 3, 4, 8)
    for layout, x in [*layouts(values), ("channels last", embed(values, (0, 2, 3, 1)))]:
        x.requires_grad_()
        actual, expected = compiled(x), function(x)
        assert order(actual) == order(expected), layout
        assert actual.is_contiguous() or not expected.is_contiguous(), layout
        expected = function(x.contiguous())  # Eager's own attention misreads overlapping windows on the CPU.
        grads = [torch.autograd.grad(y.square().sum(), x) for y in (actual, expected)]
        torch.testing.assert_close((actual, grads[0]), (expected, grads[1]), atol=1e-3, rtol=1e-4)
        wrong = order(without(x)) != order(actual)
        assert bool(explain(compiled).fixups) == wrong, layout
        differs |= wrong
    assert thunder.cache_misses(compiled) == 1
    assert differs or name == "convolution"


def test_the_callers_view_works_and_the_copy_is_explained():
    function, x = PROGRAMS["layer norm"], transposed()
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        thunder.jit(function)(x).view(-1)
    for compiled in (jit(function), thunderfx(function, transforms=[ContractTransform(eager_strides=True)])):
        torch.testing.assert_close(compiled(x).view(-1), function(x).view(-1))
        (fixup,) = explain(compiled).fixups
        assert (fixup.op, fixup.argument, fixup.kind, fixup.bytes) == ("caller", "result", "copy", x.nbytes)


def test_strict_refuses_the_copy_and_audit_only_records_it():
    function, x = PROGRAMS["layer norm"], transposed()
    with pytest.raises(ContractError, match="strict mode forbids"):
        jit(function, mode="strict")(x)
    audited = jit(function, mode="audit")
    assert audited(x).stride() == thunder.jit(function)(x).stride()
    assert explain(audited).bytes_copied == x.nbytes


def test_results_keep_their_aliases():
    def function(x):
        y = F.layer_norm(x, x.shape[-1:])
        return {"y": y, "again": y, "part": y[1].t(), "element": y[1, 0, 0], "input": x[0], "number": 3}

    x = torch.randn(2, 4, 3).transpose(1, 2).requires_grad_()
    found, expected = jit(function)(x), function(x)
    torch.testing.assert_close(found, expected)
    assert found["y"] is found["again"]
    assert found["part"].data_ptr() == found["element"].data_ptr() == found["y"][1].data_ptr()
    assert (found["part"].stride(), found["input"].data_ptr()) == (expected["part"].stride(), x.data_ptr())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 2**x,
        lambda x: F.logsigmoid(x),
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: x.roll(1, 2),
        lambda x: F.rms_norm(x, (8,)),
        lambda x: x.repeat_interleave(2, 1),
        lambda x: torch.einsum("bhsd,bhtd->bths", x, x),
    ],
    ids=["pow", "logsigmoid", "batch norm", "roll", "rms norm", "repeat_interleave", "einsum"],
)
def test_operators_whose_fake_or_decomposed_strides_are_not_the_kernels(function):
    compiled = jit(function)
    for axes in [(0, 2, 3, 1), (3, 2, 1, 0), (0, 2, 1, 3)]:
        x = embed(torch.randn(2, 3, 4, 8), axes).requires_grad_()
        torch.testing.assert_close(compiled(x), function(x), check_stride=True)


def test_working_out_the_strides_draws_no_random_number():
    def draws(compiled):
        torch.manual_seed(0)
        return compiled(transposed()), torch.rand(3)

    torch.testing.assert_close(*(draws(compile_(lambda x: F.dropout(x.sin()))) for compile_ in (jit, thunder.jit)))


def test_an_update_of_one_shared_result_is_not_hidden_from_autograd():
    def function(x):
        y = F.layer_norm(x, x.shape[-1:])
        return y, y[0]

    y, part = jit(function)(transposed())
    with pytest.raises(RuntimeError, match="is a view"):
        y.mul_(3)
        part.sum().backward()


def test_a_result_is_not_overwritten_by_one_that_is_its_alias_only_in_eager():
    def function(x):
        y = F.layer_norm(x, x.shape[-1:])
        flat = y.reshape(-1, 3)
        y.add_(1)
        return y, flat

    x = torch.randn(2, 3, 4).mT.requires_grad_()
    torch.testing.assert_close(jit(function)(x)[0], function(x)[0])


def test_another_executors_kernel_is_neither_run_on_fakes_nor_second_guessed(kernels):
    op = kernels.add(lambda x: x.t().contiguous().t(), gives=fresh)
    known = kernels.add(lambda x: x.contiguous() + 1, gives=fresh & contiguous)

    def function(x):
        return op(x) * 2, F.layer_norm(op(x), (4,)), F.layer_norm(known(x).t(), (3,)) * x.sum().item()

    x = torch.randn(3, 4)
    found = kernels.jit(function, transforms=[ContractTransform(eager_strides=True)])(x)
    assert [y.stride() for y in found] == [y.stride() for y in function(x)]
    assert {type(args[0]) for args in kernels.seen} == {torch.Tensor}


def test_symbolic_values():
    def function(x, n):
        return F.layer_norm(x * n, (4,))

    compiled = thunder.jit(function, cache="symbolic values", transforms=[ContractTransform(eager_strides=True)])
    for n in (2, 3, 5):
        x = torch.randn(4, n).t().requires_grad_()
        torch.testing.assert_close(compiled(x, n), function(x, n), check_stride=True)
