"""A user's `autograd.Function` under Dynamo."""

import pytest
import thunder
import torch
from thunder.dynamo import ThunderCompiler
from torch.utils.checkpoint import checkpoint

from thunder_contracts import ContractError, ContractsBackend, ContractTransform, explain

pytestmark = pytest.mark.versions


def function_of(forward, backward):
    """Each `backward` is no true derivative, so that it shows whether it ran."""
    return type(
        "Custom", (torch.autograd.Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    )


def _saving(ctx, x, w):
    ctx.save_for_backward(x, w)
    return x * w


def _from_saved(ctx, gradient):
    x, w = ctx.saved_tensors
    return gradient * x, (gradient + w).sum(0)


def _saving_its_result(ctx, x):
    ctx.save_for_backward(y := x.exp())
    return y


def _with_a_number(ctx, scale, x):
    ctx.scale = scale
    return x * scale


def _with_a_constant(ctx, x):
    ctx.mark_non_differentiable(constant := x.cos())
    return x.sin(), constant


def _with_an_intermediate(ctx, x, w):
    ctx.kept = (x + w).tanh()
    return ctx.kept * 2


Saving = function_of(_saving, _from_saved)
OwnResult = function_of(_saving_its_result, lambda ctx, g: g + ctx.saved_tensors[0])
Number = function_of(_with_a_number, lambda ctx, g: (None, g - ctx.scale))
Reversed = function_of(lambda ctx, x: x.view_as(x), lambda ctx, g: -g)
Identity = function_of(lambda ctx, x: x, lambda ctx, g: g * 3)
Rounded = function_of(lambda ctx, x: x.floor(), lambda ctx, g: g)
Pair = function_of(lambda ctx, x: (x.sin(), x.sum(0)), lambda ctx, g, h: g * 2 + h)
Constant = function_of(_with_a_constant, lambda ctx, g, h: g + h)
Intermediate = function_of(_with_an_intermediate, lambda ctx, g: (g * ctx.kept, None))
Scalar = function_of(lambda ctx, x: x.sum(), lambda ctx, g: (g * 2).expand(3, 3))


def _writing_inside(ctx, x):
    y = x * 2
    y.mul_(3)
    return y + 1


def _writing_its_input(ctx, x):
    ctx.mark_dirty(x.mul_(2))
    return x


def _attending(ctx, x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x)


Writing = function_of(_writing_inside, lambda ctx, g: g * 5)
Dirty = function_of(_writing_its_input, lambda ctx, g: g * 7)
Attending = function_of(_attending, lambda ctx, g: g * 5)
Unsummed = function_of(lambda ctx, x, w: x.float() + w, lambda ctx, g: (g, g.double()))

PROGRAMS = {
    "writes inside": lambda x, w: Writing.apply(x) * w,
    "attention": lambda x, w: Attending.apply(x[None, None])[0, 0] * w,
    "saved inputs": lambda x, w: Saving.apply(x, w) * 2,
    "saved result": lambda x, w: OwnResult.apply(x * w) * w,
    "number": lambda x, w: Number.apply(3.0, x) * w,
    "view": lambda x, w: Reversed.apply(x * w) * x,
    "identity": lambda x, w: Identity.apply(x * w) * x,
    "straight through": lambda x, w: Rounded.apply(x) * w,
    "two results": lambda x, w: torch.mul(*Pair.apply(x)) * w,
    "one of two": lambda x, w: Pair.apply(x)[1] * w,
    "not differentiable": lambda x, w: torch.mul(*Constant.apply(x)) * w,
    "intermediate": lambda x, w: Intermediate.apply(x, w) * w,
    "scalar": lambda x, w: Scalar.apply(x) * w,
    "twice": lambda x, w: Saving.apply(Saving.apply(x, w), w),
    "frozen input": lambda x, w: Saving.apply(x.detach(), w) * x,
    "before a cut": lambda x, w: torch.sinc(Saving.apply(x, w)),
}
BACKENDS = {"backend": ContractsBackend, "thunderfx": lambda: ThunderCompiler(transforms=[ContractTransform()])}


def results(function):
    torch.manual_seed(0)
    leaves = torch.randn(3, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    out = function(*leaves)
    return out, torch.autograd.grad(out, leaves, torch.rand_like(out))


@pytest.mark.parametrize("backend", [pytest.param("backend", marks=pytest.mark.slow), "thunderfx"])
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
def test_it_gives_eagers_results_and_its_own_gradients(name, backend, request):
    if (name, backend) == ("identity", "thunderfx") and torch.__version__ < "2.11":
        why = "On this torch, Thunder loses the result of a Function that returns its argument"
        request.applymarker(pytest.mark.xfail(reason=why, raises=KeyError, strict=True))
    torch.compiler.reset()
    compiled = torch.compile(PROGRAMS[name], backend=BACKENDS[backend](), fullgraph=True)
    torch.testing.assert_close(results(compiled), results(PROGRAMS[name]))


def test_in_thunder_a_write_to_an_argument_that_is_used_elsewhere_is_right_or_raises():
    def function(x, w):
        return Dirty.apply(y := x * w) + y.sin()

    try:
        actual = results(torch.compile(function, backend=BACKENDS["thunderfx"]()))
    except ContractError as error:
        assert "writes to an argument that the program also uses" in str(error)
    else:  # A later Dynamo records the write in a form that Thunder keeps in order.
        torch.testing.assert_close(actual, results(function))


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: checkpoint(lambda x: Saving.apply(x, w).sin(), x * 2, use_reentrant=False) * w,
        lambda x, w: Unsummed.apply(x, w * 2),
        lambda x, w: Dirty.apply(x * w) + 1,
    ],
    ids=["in a checkpoint", "gradients to cast and sum", "mark_dirty"],
)
def test_the_backend_takes_those_that_thunder_cannot(function):
    torch.testing.assert_close(results(torch.compile(function, backend=ContractsBackend())), results(function))


@pytest.mark.slow
@pytest.mark.parametrize("scales", [(2, 1, 8), (2, 3, 4), (2.0, 3.0, 4.0)], ids=str)
def test_through_the_backend_its_numbers_may_change_from_call_to_call(scales):
    def function(x, scale):
        return Number.apply(scale, x).cos()

    torch.compiler.reset()
    compiled, x = torch.compile(function, backend=ContractsBackend()), torch.randn(3, 4, requires_grad=True)
    for scale in scales:
        torch.testing.assert_close(*(torch.autograd.grad(run(x, scale).sum(), x) for run in (compiled, function)))


def test_an_audit_changes_nothing_and_names_the_fault_where_there_is_one():
    compiled = torch.compile(lambda x: Reversed.apply(x) * 2, backend=ContractsBackend(mode="audit"))
    out = compiled(torch.randn(3, 3, requires_grad=True))
    is_wrong = out.shape != (3, 3)
    assert is_wrong == (torch.__version__ >= "2.11")
    assert (explain(compiled).verdict == "affected") == is_wrong


@pytest.mark.parametrize("forward", [lambda ctx, x: x.detach(), lambda ctx, x: (x * 2).detach()])
def test_a_result_that_forward_detaches_keeps_its_gradient(forward):
    detaching = function_of(forward, lambda ctx, g: g * 3)

    def function(x, w):
        return detaching.apply(x) * w

    torch.testing.assert_close(results(thunder.jit(function, transforms=[ContractTransform()])), results(function))
