"""A fusion that its executor cannot compile, or compiles wrongly, runs in torch."""

import dataclasses
import warnings

import pytest
import thunder
import torch
from support import raw
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.dynamo import thunderfx
from thunder.executors.torch_compile import TorchCompileExecutor, torch_compile_ex

from thunder_contracts import ContractTransform, explain, fresh
from thunder_contracts.contracts import registry
from thunder_contracts.contracts.builtin import builtin_contracts
from thunder_contracts.fixups import cross_check


@pytest.fixture
def failing(monkeypatch):
    """Return a function that compiles with a fusion executor whose fusions call `fail`."""

    def compile_(function, fail, before=(), **options):
        class Failing(TorchCompileExecutor):
            def fuse(self, region, fusion_counter):
                symbol = Symbol(f"Failing{fusion_counter}", is_fusion=True, executor=self)
                inputs, outputs = ([variable.proxy for variable in side] for side in (region.inputs, region.outputs))
                return BoundSymbol(symbol, inputs, {}, outputs, region.bound_symbols, _call_ctx={symbol.name: fail})

        executor = Failing("failing")
        executor._implmap = torch_compile_ex.implmap
        declared = dataclasses.replace(builtin_contracts("nvfuser")[None], executor="failing")
        monkeypatch.setitem(registry._declared, ("failing", None), declared)
        return thunder.jit(function, executors=[*before, executor], transforms=[ContractTransform()], **options)

    return compile_


def cannot_compile(*args):
    raise RuntimeError("no scheduler takes this")


def test_each_region_warns_once_is_listed_and_gives_eagers_results(failing):
    def function(x):
        return (x.sin() * 2).sum(0)

    compiled, x = failing(function, cannot_compile), torch.randn(3, 4, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            actual, expected = compiled(x), function(x)
            torch.testing.assert_close(actual, expected)
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)))
    assert sum("runs unfused" in str(warning.message) for warning in caught) == 2
    reroutes = explain(compiled).reroutes
    assert [(r.executor, r.to, r.direction) for r in reroutes] == [
        ("failing", "torch", d) for d in ("forward", "backward")
    ]
    assert "no scheduler takes this" in reroutes[0].reason


@pytest.mark.filterwarnings("ignore:.*runs unfused")
def test_a_region_that_writes_is_rerun_only_if_it_has_not_begun(failing):
    def writes_and_fails(*args):
        args[0].add_(1)
        cannot_compile()

    failing(lambda x: x.add_(1), cannot_compile)(x := torch.zeros(3))
    assert x.tolist() == [1] * 3
    with pytest.raises(RuntimeError, match="no scheduler"):
        failing(lambda x: x.add_(1), writes_and_fails)(x)
    assert x.tolist() == [2] * 3


def increment(x):
    x.data.add_(1)
    return [x]


def test_autograd_learns_of_a_write_to_raw_memory_by_a_fusion(failing):
    x = torch.zeros(3)
    product = x * torch.ones(3, requires_grad=True)
    failing(lambda x: x.add_(1), increment)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


COMPILERS = {
    "jit": lambda function: thunder.jit(function, executors=[], transforms=[ContractTransform()]),
    "thunderfx": lambda function: thunderfx(function, executors=[], transforms=[ContractTransform()]),
    "stock": lambda function: thunder.jit(function, executors=[]),
    "aot": lambda function: torch.compile(function, backend="aot_eager"),
}


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_compiled_backward_learns_of_it_too(failing, compiler):
    x, w = torch.arange(3.0), torch.ones(2, requires_grad=True)
    product = COMPILERS[compiler](lambda x, w: x[1:] * w)(x, w)
    failing(lambda x: x.add_(1), increment)(x)
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        product.sum().backward()


@pytest.mark.parametrize("error", [RuntimeError("CUDA error: an illegal memory access"), torch.OutOfMemoryError("no")])
def test_an_error_of_the_device_is_never_swallowed(failing, error):
    def fail(*args):
        raise error

    with pytest.raises(type(error)) as raised:
        failing(lambda x: x.sin() * 2, fail)(torch.randn(3))
    assert raised.value is error


def test_a_region_with_symbolic_sizes_runs_unfused(failing):
    def function(x):
        return (x.sin() * 2).reshape(-1, 2).sum(0) + torch.arange(x.shape[0]).sum()

    compiled = failing(function, cannot_compile, cache="symbolic values")
    with pytest.warns(UserWarning, match="runs unfused"):
        for x in (torch.randn(3, 4), torch.randn(5, 6)):
            torch.testing.assert_close(compiled(x), function(x))


@pytest.mark.parametrize("fault", [torch.zeros_like, lambda y: y.flip(0), lambda y: y * torch.nan])
def test_a_region_that_is_compiled_wrongly_runs_unfused(failing, fault):
    compiled, x = failing(lambda x: x.sin() * 2, lambda x: [fault(x.sin() * 2)]), torch.randn(6, 5)
    with pytest.warns(UserWarning, match="compiled wrongly"):
        for _ in range(2):
            torch.testing.assert_close(compiled(x), x.sin() * 2)
    assert [(r.executor, r.to) for r in explain(compiled).reroutes] == [("failing", "torch")]


@pytest.mark.parametrize("is_wrong", [torch.Tensor.is_contiguous, lambda y: not y.is_contiguous()])
def test_a_region_that_writes_wrongly_on_some_layout_runs_unfused_before_it_writes(failing, is_wrong):
    def fusion(*args):
        target, other = sorted(args, key=lambda arg: arg.max().item())
        return [target.add_(other.flip(0) if is_wrong(other) else other)]

    compiled, y = failing(lambda x, y: x.add_(y), fusion), torch.rand(3, 3) * 9 + 1
    cross_check._passed.clear()
    with pytest.warns(UserWarning, match="compiled wrongly"):
        for other in (y, y.t()):
            compiled(x := torch.zeros(3, 3), other)
            torch.testing.assert_close(x, other)


def test_a_region_is_compared_again_when_its_executor_compiles_another_kernel(failing):
    def fusion(x):
        fusion.last_used = x.is_contiguous()
        return [raw(x).cos() * 2]

    compiled, x = failing(lambda x: x.cos() * 2, fusion), torch.randn(7, 7)
    torch.testing.assert_close(compiled(x), x.cos() * 2)
    assert not explain(compiled).reroutes
    with pytest.warns(UserWarning, match="compiled wrongly"):
        torch.testing.assert_close(compiled(x.t()), x.t().cos() * 2)


@pytest.mark.parametrize(
    ("function", "fusion"),
    [
        (lambda x: (x - x.mean()).sum(), lambda x: [(x - x.mean()).flip(0).cumsum(0)[-1] + 1e-5]),
        (lambda x: torch.rand_like(x) + x, lambda x: [torch.rand_like(x) + x]),
    ],
    ids=["terms that cancel", "random numbers"],
)
def test_a_difference_that_is_no_fault_keeps_the_fusion_and_the_generator(failing, function, fusion):
    compiled, x = failing(function, fusion), torch.randn(300)

    def result_and_next_draw(run):
        torch.manual_seed(0)
        return run(x), torch.rand(1)

    torch.testing.assert_close(*map(result_and_next_draw, (compiled, lambda x: fusion(x)[0])), rtol=0, atol=0)
    assert not explain(compiled).reroutes


def test_a_region_is_not_rerun_on_a_tensor_of_another_dtype_than_the_traces(failing, kernels):
    lying = kernels.add(lambda x: x.half(), gives=fresh)
    compiled = failing(lambda x: lying(x).sin() * 2, cannot_compile, before=[kernels.executor])
    with pytest.raises(RuntimeError, match="no scheduler"):
        compiled(torch.randn(3))
