"""A compiled call is connected to autograd as it is in eager."""

import gc
import weakref

import pytest
import thunder
import torch
from thunder.dynamo import ThunderCompiler
from torch.testing import assert_close

from thunder_contracts import ContractError, ContractsBackend, ContractTransform

pytestmark = pytest.mark.versions

ENTRIES = {
    "jit": lambda f: thunder.jit(f, transforms=[ContractTransform()]),
    "jit, two nodes": lambda f: thunder.jit(
        f, transforms=[ContractTransform()], thunderfx_disable_split_autograd=False
    ),
    "thunderfx": lambda f: torch.compile(f, backend=ThunderCompiler(transforms=[ContractTransform()])),
    "backend": lambda f: torch.compile(f, backend=ContractsBackend()),
}


@pytest.fixture(params=ENTRIES)
def wrap(request):
    torch.compiler.reset()
    return ENTRIES[request.param]


def leaf(*values):
    return torch.tensor(values, requires_grad=True)


def test_each_result_requires_a_gradient_if_eagers_does(wrap):
    def function(x, constant):
        with torch.no_grad():
            untracked = x * 2
        overwritten = (x * 3).zero_(), (x * 4).copy_(constant)
        return x * 2, untracked, x.detach(), constant + 1, torch.ones_like(x), (x > 0).float(), *overwritten

    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            found, expected = (each(leaf(1.0, 2.0), torch.ones(2)) for each in (wrap(function), function))
        assert [t.requires_grad for t in found] == [t.requires_grad for t in expected]
        assert_close(found, expected)


class Root(torch.autograd.Function):
    """Autograd would fill in zeros for it, and its slope at zero is infinite."""

    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach()
        return x.sqrt()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (2 * ctx.x.sqrt())


@pytest.mark.parametrize("compiles_the_first", [False, True])
def test_nothing_passes_a_detach_of_an_input(wrap, compiles_the_first):
    x, weight = leaf(0.0, 4.0), leaf(0.0, 1.0)
    root = wrap(lambda x: x.sqrt()) if compiles_the_first else Root.apply
    wrap(lambda x, a, b: x * a.detach() * b.detach())(x, root(x), root(weight)).sum().backward()
    assert x.grad.tolist() == [0, 2]
    assert weight.grad is None


@pytest.mark.parametrize("by", ["the input", "what it came from", "the leaf", "the incoming gradient"])
def test_a_second_derivative_by_any_tensor_is_refused(wrap, by):
    first, incoming = leaf(1.0, 2.0), leaf(1.0, 1.0) * 1
    middle = first * 2
    x = middle + 1
    y = wrap(lambda x: x.sin())(x)
    (slope,) = torch.autograd.grad([y, x**3 * incoming], x, [incoming, torch.ones(2)], create_graph=True)
    assert_close(slope, x.cos() + 3 * x**2)
    wanted = {"the input": x, "what it came from": middle, "the leaf": first, "the incoming gradient": incoming}[by]
    with pytest.raises(ContractError, match="second derivatives"):
        torch.autograd.grad(slope.sum(), wanted)


def test_a_dropped_result_frees_its_history_at_once(wrap):
    def function(x, state):
        state.mul_(x)
        return x.sin()

    compiled = wrap(function)
    for _ in range(2):
        gc.disable()
        try:
            x = Root.apply(leaf(1.0, 2.0))
            held = weakref.ref(x.grad_fn.x)
            compiled(x, x * 2)
            del x
            is_freed = held() is None
        finally:
            gc.enable()
    assert is_freed


class Decaying(torch.autograd.Function):
    """Its backward gives something for a gradient of zeros."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 0.1 * ctx.saved_tensors[0]


UNUSED = {
    "sigmoid": torch.sigmoid,
    "cumsum": lambda y: y.cumsum(0),
    "a pool": lambda y: torch.nn.functional.max_pool2d(y.view(1, 1, 2), 1),
    "a power of 0": lambda y: y**0,
    "a function": Decaying.apply,
    "var_mean": torch.var_mean,
}


@pytest.mark.parametrize("name", UNUSED)
def test_the_backward_of_an_unused_result_does_not_run(wrap, name):
    x, y = leaf(0.0, 1.0), leaf(1.0, 2.0)
    wrap(lambda x, y: (x.sum(), UNUSED[name](x.sqrt() * y)))(x, y)[0].backward()
    assert (x.grad.tolist(), y.grad) == ([1, 1], None)


def test_nor_does_that_of_a_function_before_the_call(wrap):
    x, y = leaf(0.0, 1.0), leaf(0.0, 1.0)
    wrap(lambda x, y: (x * 2, y * 2))(x, Root.apply(y))[0].sum().backward()
    assert (x.grad.tolist(), y.grad) == ([2, 2], None)


@pytest.mark.parametrize("source", [lambda y: y, lambda y: y.detach(), lambda y: y.sin()])
def test_what_a_copy_overwrites_gets_zeros(wrap, source):
    def function(x, y):
        return (x * 2).copy_(source(y))

    leaves = leaf(1.0, 2.0), leaf(3.0, 4.0)
    assert_close(
        *(torch.autograd.grad(f(*leaves).sum(), leaves, allow_unused=True) for f in (wrap(function), function))
    )


def test_a_parameter_that_is_unfrozen_later_gets_its_gradient(wrap):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    compiled = wrap(model)
    for trains in (False, True, False):
        model[0].requires_grad_(trains).zero_grad()
        compiled(torch.ones(2)).sum().backward()
        assert (model[0].weight.grad is not None) == trains
