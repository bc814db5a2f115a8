"""`inductor_ex` compiles and runs, on the CPU and on a GPU."""

import os
import subprocess
import sys
import warnings
import weakref

import pytest
import thunder
import torch
import torch.nn.functional as F
from support import embed, inserted, layouts, relative_error
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from thunder_contracts import ContractError, ContractTransform, contiguous, dense_in, explain, inductor_ex
from thunder_contracts._compat import inductor as _inductor
from thunder_contracts.fixups import specialized

pytestmark = pytest.mark.slow
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def fused(function, *executors, cache=None, **options):
    transforms = [ContractTransform(**options)]
    return thunder.jit(function, executors=[*executors, inductor_ex], transforms=transforms, cache=cache)


def regions(compiled, backward=False):
    trace = (thunder.last_backward_traces if backward else thunder.last_traces)(compiled)[-1]
    return [bsym for bsym in trace.bound_symbols if bsym.sym.is_fusion]


def with_gradients(function, *inputs):
    result = function(*inputs)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return [result, *torch.autograd.grad(result, leaves, torch.ones_like(result).cumsum(-1).cos())]


@pytest.fixture(autouse=True)
def no_region_runs_unfused():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".* runs unfused")
        yield


@pytest.fixture
def compilations(monkeypatch):
    seen, compile_function = [], _inductor.compile_function
    monkeypatch.setattr(_inductor, "compile_function", lambda *args: seen.append(1) or compile_function(*args))
    return seen


@pytest.mark.versions
@on_each_device
def test_equal_layers_compile_once_and_without_dynamo(kernels, compilations, device):
    between = kernels.differentiable_doubler()

    def model(x, *weights):
        for weight in weights:
            x = between(F.gelu(F.layer_norm(x, (8,)) @ weight))
        return x

    inputs = [torch.randn(8, 8, device=device, requires_grad=True) for _ in range(5)]
    compiled, frames = fused(model, kernels.executor), counters["frames"]["total"]
    torch.testing.assert_close(with_gradients(compiled, *inputs), with_gradients(model, *inputs), rtol=1e-3, atol=1e-3)
    assert (len(regions(compiled)), len(regions(compiled, backward=True))) == (4, 4)
    assert len(compilations) <= 3
    assert counters["frames"]["total"] == frames
    assert (explain(compiled).uncontracted, explain(compiled).bytes_copied) == ([], 0)


def test_a_second_process_finds_the_kernels_in_inductors_cache(tmp_path):
    program = """
import torch
from thunder_contracts import inductor_ex
import thunder
x = torch.randn(8, 8)
torch.testing.assert_close(thunder.jit(lambda x: x.sin() + 1, executors=[inductor_ex])(x), x.sin() + 1)
counts = torch._dynamo.utils.counters["inductor"]
print(counts["fxgraph_cache_miss"], counts["fxgraph_cache_hit"])
"""
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    runs = [subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) for _ in range(2)]
    assert [run.split()[-2:] for run in runs] == [["1", "0"], ["0", "1"]]


@on_each_device
@pytest.mark.parametrize("need", [contiguous, dense_in(1, 2, 0)], ids=repr)
def test_a_region_writes_the_order_that_its_consumer_needs(kernels, need, device):
    consumer = kernels.add(lambda x: x + 1, needs={"x": need})

    def function(x):
        return consumer(x.exp().transpose(0, 1))

    compiled, x = fused(function, kernels.executor, verify=True), torch.randn(3, 4, 5, device=device).mT
    torch.testing.assert_close(compiled(x), function(x))
    assert [edge.verdict for edge in explain(compiled).edges if edge.op == consumer.symbol.name] == ["proven"]
    assert inserted(compiled) == []


def test_a_product_in_another_order_is_a_reported_copy(kernels):
    consumer = kernels.add(lambda x: x + 1, needs={"x": dense_in(1, 0)})
    compiled, x = fused(lambda x: consumer(x @ x), kernels.executor), torch.randn(4, 4)
    torch.testing.assert_close(compiled(x), x @ x + 1)
    assert explain(compiled).bytes_copied == x.nbytes


@on_each_device
def test_every_layout_is_read_rightly_with_few_compilations(compilations, device):
    def function(x):
        return (x * 3).sum(1)

    compiled, copied = fused(function), []
    for name, x in layouts(torch.randn(3, 4, 6, device=device)):
        torch.testing.assert_close(compiled(x), function(x), msg=name)
        copied.append(explain(compiled).bytes_copied)
    assert copied[: specialized.LAYOUTS] == [0] * specialized.LAYOUTS
    assert copied[-1] == x.numel() * x.itemsize
    assert (len(compilations), thunder.cache_misses(compiled)) == (specialized.LAYOUTS, 1)
    compiled(x.contiguous())
    assert explain(compiled).fixups == []


@on_each_device
def test_an_odd_address_and_a_negative_view_are_noticed(device):
    def function(x):
        return x.float() * 5

    x = torch.randn(64, 64, device=device, dtype=torch.bfloat16)
    compiled, strict = fused(function), fused(function, mode="strict")
    for given in (x, x, embed(x, offset=1), torch._neg_view(x), x):
        torch.testing.assert_close(compiled(given), function(given))
    assert [(total.requirement, total.count) for total in explain(compiled).totals] == [("resolved", 1)]
    strict(embed(x, offset=1))
    with pytest.raises(ContractError, match="strict mode"):
        strict(torch._neg_view(x))


@pytest.mark.versions
@on_each_device
def test_one_compilation_serves_symbolic_sizes(compilations, device):
    def function(x, w):
        batch, length, width = x.shape
        return F.softmax((x @ w).reshape(batch * length, width) * length, -1).reshape(batch, length, width)

    compiled, w = fused(function, cache="symbolic values"), torch.randn(6, 6, device=device, requires_grad=True)
    counts = []
    for length in (4, 7, 9, 2):
        x = (torch.randn(3, length, 6, device=device) / 8).requires_grad_()
        torch.testing.assert_close(with_gradients(compiled, x, w), with_gradients(function, x, w), rtol=1e-3, atol=1e-3)
        counts.append(len(compilations))
    assert counts[-1] == counts[0] >= 2
    assert thunder.cache_misses(compiled) == 1


def test_a_region_that_does_not_compile_runs_unfused_with_one_warning(kernels, monkeypatch):
    def fail(*args):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(_inductor, "compile_function", fail)
    double = kernels.doubler()

    def function(x):
        return double(double(x.tanh()).tanh())

    compiled, x = fused(function, kernels.executor), torch.randn(3, 7).T
    with pytest.warns(UserWarning, match="runs unfused.*no compiler") as caught:
        results = [compiled(x), compiled(x.contiguous())]
    torch.testing.assert_close(results, [(x.tanh() * 2).tanh() * 2] * 2)
    assert sum("unfused" in str(warning.message) for warning in caught) == 1
    assert [(entry.executor, entry.to) for entry in explain(compiled).reroutes] == [("inductor", "torch")] * 2


UNARY = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor isfinite isnan log log10 log1p log2
    neg reciprocal relu round rsqrt sigmoid sin sinh sqrt tan tanh trunc
    """
BINARY = "add atan2 div eq ge gt le lt maximum minimum mul ne pow sub"
ON_INTEGERS = "add bitwise_and bitwise_or bitwise_xor eq floor_divide ge lt maximum minimum mul remainder sub"


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int32, torch.uint8], ids=str)
def test_special_values_give_what_they_give_in_eager(dtype, device):
    values = [0, 1, 2, 3, 7, 100, 255]
    if dtype.is_floating_point:
        values += [-0.0, -1, 0.5, -0.5, 1.5, 2.5, 1e-3, -100, 1e20, torch.inf, -torch.inf, torch.nan]
    unary = [getattr(torch, name) for name in (UNARY if dtype.is_floating_point else "abs neg bitwise_not").split()]
    binary = [getattr(torch, name) for name in (BINARY if dtype.is_floating_point else ON_INTEGERS).split()]
    reductions = [torch.amax, torch.amin, torch.sum]

    def function(a, b):
        return [*(f(a) for f in unary), *(f(a, b) for f in binary), *(f(torch.stack([a, b]), 0) for f in reductions)]

    a, b = torch.cartesian_prod(*[torch.tensor(values, dtype=dtype, device=device)] * 2).T.contiguous()
    b = b if dtype.is_floating_point else b.clamp(min=1)
    tolerance = 0.01 if dtype is torch.bfloat16 else 1e-5
    wrong = {}
    for f, actual, expected in zip([*unary, *binary, *reductions], fused(function)(a, b), function(a, b), strict=True):
        assert actual.dtype == expected.dtype
        if not (close := actual.double().isclose(expected.double(), tolerance, 1e-6, equal_nan=True)).all():
            wrong[f.__name__] = [t[~close][0].item() for t in (a, b, actual, expected)]
    assert not wrong, str(wrong)


@on_each_device
def test_a_rounding_is_never_skipped(device):
    def function(x):
        return (x * 3).bfloat16().amax(1).float() * 2 + (x.half().float() - x).sum(1) * 1000

    x = torch.randn(16, 64, device=device, requires_grad=True)
    torch.testing.assert_close(with_gradients(fused(function), x), with_gradients(function, x), rtol=0.02, atol=1e-4)


@on_each_device
def test_dropout_follows_the_seed_with_gradients_and_without(device):
    def function(x):
        return F.dropout(x, 0.25) + F.dropout(x, 0.25) * 2

    compiled, x = fused(function), torch.ones(256, 256, device=device, requires_grad=True)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    shares = (first * 0.75).round().long().flatten().bincount() / x.numel()
    torch.testing.assert_close(shares.cpu(), torch.tensor([1, 3, 3, 9]) / 16, rtol=0, atol=0.01)
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    again = checkpoint(compiled, x, use_reentrant=True)
    again.sum().backward()
    torch.testing.assert_close([again, x.grad], [first, first])


@on_each_device
def test_a_convolutional_block_trains_and_updates_its_statistics(device):
    def make():
        torch.manual_seed(0)
        layers = [torch.nn.Conv2d(4, 8, 3, 2, 1, bias=False), torch.nn.BatchNorm2d(8), torch.nn.ReLU()]
        return torch.nn.Sequential(*layers, torch.nn.Conv2d(8, 8, 3, groups=2)).to(device)

    x, models, found = torch.randn(2, 4, 11, 11, device=device, requires_grad=True), [make(), make()], []
    for model, run in zip(models, (fused(models[0]), models[1])):
        y = run(x)
        gradients = torch.autograd.grad(y.view(2, -1).square().sum(), [x, *model.parameters()])
        found.append([y, *gradients, *model.buffers()])
    assert max(map(relative_error, *found)) < 5e-3


@on_each_device
def test_equal_results_are_separate_tensors_and_views_stay_views(device):
    def function(x):
        y = x + 1
        return y, x + 1, y.T, x.float()[1:], torch.cat([x])

    x = torch.randn(4, 4, device=device)
    expected = function(x)
    memories = [t.untyped_storage().data_ptr() for t in (x, *expected)]
    results = fused(function)(x)
    found = [t.untyped_storage().data_ptr() for t in (x, *results)]
    assert list(map(found.index, found)) == list(map(memories.index, memories))
    torch.testing.assert_close(results, function(x))


@on_each_device
def test_a_region_compiles_under_inference_mode_and_serves_other_modes(compilations, device):
    compiled, x = fused(lambda x: x.cos() * 7), torch.randn(5, device=device)
    with torch.inference_mode():
        first = compiled(x.clone())
    with torch.autocast(device, torch.bfloat16):
        second = compiled(x)
    torch.testing.assert_close([first, second], [x.cos() * 7] * 2)
    assert (second.is_inference(), len(compilations)) == (False, 1)


@on_each_device
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2, "scale_grad_by_freq": True}], ids=str)
def test_the_gradient_of_an_embedding_is_fused(options, device):
    def function(indices, table):
        return F.embedding(indices, table, **options).sin()

    inputs = torch.randint(6, (4, 9), device=device), torch.randn(7, 8, device=device, requires_grad=True)
    compiled = fused(function)
    torch.testing.assert_close(with_gradients(compiled, *inputs), with_gradients(function, *inputs))
    assert "embedding_backward" in str(regions(compiled, backward=True)[-1].subsymbols[-1].sym.name)


def test_a_region_alone_holds_what_it_reads_last(kernels, monkeypatch):
    def compile_function(function, *more):
        def run(args):
            argument, results = weakref.ref(args[0]), function(*args)
            args.clear()
            freed.append(argument() is None)
            return results

        return run, lambda args: True

    monkeypatch.setattr(_inductor, "compile_function", compile_function)
    double, freed, x = kernels.doubler(), [], torch.randn(3)
    compiled = fused(lambda x: double(x).erfc(), kernels.executor)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), (x * 2).erfc())
    assert freed == [True, True]


def test_without_the_transform_reads_stay_on_their_side_of_a_write():
    def function(x, y):
        view, wide = y.T, y.float()
        before = view * 2
        y.add_(1)
        return wide * x + before + view * 3

    x, y = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4).bfloat16()
    compiled = thunder.jit(function, executors=[inductor_ex])
    torch.testing.assert_close(with_gradients(compiled, x, y.clone()), with_gradients(function, x, y.clone()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("length", [3, 64])
def test_every_rounding_to_half_precision_happens(dtype, length):
    def function(x, y):
        return x + y * 3, x.to(dtype).float() - x, (y * 1.7).amax(1)

    x, y = torch.randn(4, length), torch.randn(4, length, dtype=dtype, requires_grad=True)
    compiled = thunder.jit(function, executors=[inductor_ex], transforms=[ContractTransform()])
    torch.testing.assert_close(compiled(x, y), function(x, y), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.skipif(torch.__version__ >= "2.12", reason="a later torch may have a direct path of its own")
def test_only_a_kernels_first_launch_goes_through_inductors_tuner(monkeypatch):
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    compiled, x = fused(lambda x: x.cos().sum(0) * 7, cuda_graphs=False), torch.randn(300, 70, device="cuda")
    compiled(x)
    monkeypatch.setattr(CachingAutotuner, "run", None)
    x.normal_()
    torch.testing.assert_close(compiled(x), x.cos().sum(0) * 7, rtol=1e-4, atol=1e-3)
