"""`declines`: a contract sends a call to the next executor."""

import pytest
import thunder
import thunder.torch as ltorch
import torch
from support import Kernels, double
from thunder.core import prims
from thunder.core.proxies import TensorProxy
from thunder.core.transforms import get_grad, put_grad
from thunder.extend import OperatorExecutor

from thunder_contracts import ContractError, ContractTransform, contract, explain, unsupported

pytestmark = pytest.mark.versions

ODD = unsupported("it is wrong on an odd length", when=lambda x: x.shape[0] % 2)


def even(values):
    return values if len(values) % 2 == 0 else values * torch.nan


def sine(kernels, forward=None, backward=None):
    """Have `kernels` run sin and its gradient. What declines odd lengths is wrong on them."""
    sin = kernels.add(lambda x: even(x.sin()) if forward else x.sin(), declines=forward)
    sin_backward = kernels.add(lambda g, x: even(g * x.cos()) if backward else g * x.cos(), declines=backward)

    def rule(x):
        out = sin.symbol(x)
        put_grad(x, sin_backward.symbol(get_grad(out), x))
        return out

    kernels.executor.register_implementation(ltorch.sin, sin.symbol, grad_transform=rule)


def check(compiled, length, function=torch.sin):
    x = torch.randn(length, requires_grad=True)
    actual, expected = compiled(x), function(x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)))


@pytest.mark.parametrize("which", ["forward", "backward"])
def test_both_passes_go_to_torch_together_and_other_calls_stay(kernels, which):
    sine(kernels, **{which: ODD})

    def function(x):
        return torch.sin(x)

    compiled = kernels.jit(function)
    check(compiled, 3)
    assert kernels.seen == []
    (reroute,) = explain(compiled).reroutes
    assert (reroute.executor, reroute.to, reroute.reason) == (kernels.executor.name, "torch", ODD.reason)
    assert reroute.source == f"{__file__}:{function.__code__.co_firstlineno + 1}"
    assert explain(compiled).to_dict()["reroutes"][0]["direction"] == "forward"
    assert ODD.reason in str(explain(compiled))
    check(compiled, 4)
    assert (len(kernels.seen), explain(compiled).reroutes) == (2, [])
    with pytest.raises(AssertionError):
        check(kernels.stock(function), 3)


def test_what_only_backward_declines_still_runs_without_gradients(kernels):
    sine(kernels, backward=ODD)
    kernels.jit(lambda x: x.sin())(torch.randn(3))
    assert len(kernels.seen) == 1


def test_the_next_executor_gets_it_before_torch(kernels):
    sine(kernels, forward=[unsupported("never", when=lambda x: False), ODD])
    sine(second := Kernels())
    compiled = kernels.jit(lambda x: x.sin() + (x * 2).sin(), [second.executor])
    check(compiled, 3, lambda x: x.sin() + (x * 2).sin())
    assert (len(kernels.seen), len(second.seen)) == (0, 4)
    assert [reroute.to for reroute in explain(compiled).reroutes] == [second.executor.name] * 2


def test_a_call_that_only_autodiff_makes_is_declined_too(kernels):
    cos = kernels.add(lambda x: even(x.cos()), declines=ODD)
    for symbol in (prims.cos, ltorch.cos):
        kernels.executor.register_implementation(symbol, cos.symbol)
    compiled = kernels.jit(lambda x: x.sin())
    check(compiled, 3)
    assert [reroute.direction for reroute in explain(compiled).reroutes] == ["backward"]


def test_a_condition_on_a_symbolic_size_becomes_a_guard(kernels):
    sine(kernels, forward=ODD)
    compiled = kernels.jit(lambda x: x.sin(), cache="symbolic values")
    for length in (4, 3, 6, 5):
        torch.testing.assert_close(compiled(x := torch.randn(length)), x.sin())
    assert (len(kernels.seen), thunder.cache_misses(compiled)) == (2, 2)


def test_an_operator_that_replaces_a_torch_function_gives_way_to_it(kernels):
    op = kernels.executor.register_operator(
        "own_sin", meta=lambda x: TensorProxy(like=x), fn=lambda x: even(x.sin()), replaces=torch.sin
    )
    contract(op, declines=ODD)
    compiled = kernels.jit(lambda x: torch.sin(x))
    check(compiled, 3)
    assert [(reroute.op, reroute.to) for reroute in explain(compiled).reroutes] == [("own_sin", "torch")]


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
def test_with_no_other_way_it_raises(kernels, cache):
    op = kernels.add(double, declines=ODD)
    compiled = kernels.jit(lambda x: op(x), cache=cache)
    compiled(torch.randn(4))
    with pytest.raises(ContractError, match=r"double_0.*test_reroute.py.*odd length"):
        compiled(torch.randn(3))


def test_an_audit_lists_it_and_changes_nothing(kernels):
    sine(kernels, forward=ODD)
    compiled = kernels.jit(lambda x: x.sin(), transforms=[ContractTransform(mode="audit")])
    assert compiled(torch.randn(3)).isnan().all()
    assert (len(explain(compiled).reroutes), explain(compiled).fixups) == (1, [])


def test_the_compilation_gets_its_executors_back(kernels):
    sine(kernels, forward=ODD)
    compiled = kernels.jit(lambda x: x.sin())
    before = thunder.compile_data(compiled).executors_list
    compiled(torch.randn(3))
    assert list(map(id, thunder.compile_data(compiled).executors_list)) == list(map(id, before))


def test_refuses_takes_a_list_and_declines_takes_no_values(kernels):
    op = kernels.add(double, refuses=[unsupported("never", when=lambda x: False), ODD])
    with pytest.raises(ContractError, match="odd length"):
        kernels.jit(lambda x: op(x))(torch.randn(3))
    with pytest.raises(ContractError, match="decided when compiling"):
        kernels.add(double, declines=unsupported("negative", if_values=lambda x: (x < 0).any()))
    with pytest.raises(ContractError, match="`declines` must be"):
        kernels.add(double, declines="odd")


def test_a_built_in_checker_is_asked_once_about_equal_layers():
    asked, executor, attention = [], OperatorExecutor("sdpa"), ltorch.scaled_dot_product_attention
    executor.register_implementation(
        attention, execution_transform=attention, checker=lambda q, *args, **kwargs: bool(asked.append(q.shape[2]))
    )

    def layers(x):
        for length in (8, 8, 8, 4):
            x = x[:, :, :length]
            x = torch.nn.functional.scaled_dot_product_attention(x, x, x)
        return x

    compiled = thunder.jit(layers, executors=[executor], transforms=[ContractTransform()])
    torch.testing.assert_close(compiled(x := torch.randn(1, 2, 8, 8, requires_grad=True)), layers(x))
    assert asked == [8, 4]
