"""Operators at the values where Thunder's own formula differs from torch's."""

from functools import partial

import operator_sweep
import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.dynamo import ThunderCompiler

from thunder_contracts import ContractsBackend, ContractTransform, explain

VALUES = [[-200.0, -3, 0, 0.5], [1, 1, 3, 200], [0, 0, 0, 0], [2, 0, 2, -1]]


def labels_for(x, *values):
    return (x.detach().flatten()[: len(values)] * 0).long() + torch.tensor(values, device=x.device)


def in_place(function):
    def run(x):
        function(y := x * 1)
        return y

    return run


CASES = {
    "sigmoid": torch.sigmoid,
    "elu": lambda x: F.elu(x, 0.5),
    "elu in place": in_place(lambda y: F.elu(y, inplace=True)),
    "celu": lambda x: F.celu(x, 2.0),
    "selu": F.selu,
    "mish": F.mish,
    "clamp": lambda x: x.clamp(0, 1) + x.clamp(min=2) + x.clamp(max=-1),
    "clamp_": in_place(lambda y: y.clamp_(0, 1)),
    "clamp to tensors": lambda x: x.clamp(x[2], x[1]),
    "power of 0": lambda x: x**0 + x,
    "powers": lambda x: x[2:].abs() ** (x[3] + 1),
    "prod": lambda x: x.prod(1) + x[2:].prod(0) + x[3].prod(),
    "normalize": lambda x: F.normalize(x, eps=0.01),
    "max": lambda x: x.max(1)[0] + x.max(0, keepdim=True)[0] + x.max(-1)[1],
    "minimum": lambda x: torch.minimum(x, x[3]),
    "lerp": lambda x: torch.lerp(x, x[3], 0.25) + torch.lerp(x, x * 2, x[0] / 200),
    "index_put": lambda x: x.index_put((labels_for(x, 2, 0),), x[1] * 2),
    "index_put_": lambda x: (x * 1).index_put_((labels_for(x, 2, 2), labels_for(x, 1, 1)), x[1, :2], True),
    "embedding": lambda x: F.embedding(labels_for(x, 3, 0, 3), x, padding_idx=-1),
    "smoothing": lambda x: F.cross_entropy(x, labels_for(x, 0, -100, 3, 1), label_smoothing=0.1),
    "weighted smoothing": lambda x: F.cross_entropy(
        x, labels_for(x, 0, -100, 3, 1), x.detach()[1], label_smoothing=0.1
    ),
    "loss by pixel": lambda x: F.cross_entropy(x[None], labels_for(x, 0, -100, 3, 1)[None], reduction="none"),
    "likelihood": lambda x: F.nll_loss(x, labels_for(x, 0, -100, 3, 1)),
    "likelihood by pixel": lambda x: F.nll_loss(x[None], labels_for(x, 0, 2, 3, 1)[None], reduction="none"),
    "bilinear": lambda x: F.interpolate(x[None, None, :3], scale_factor=(1.5, 0.7), mode="bilinear"),
    "nearest": lambda x: F.interpolate(x.view(1, 1, 16)[..., :11], size=4),
    "nearest by scale": lambda x: F.interpolate(x[None, None], scale_factor=(0.6, 1.7)),
    "nearest-exact": lambda x: F.interpolate(x.view(1, 1, 2, 2, 4), scale_factor=0.5, mode="nearest-exact"),
    # 22 * (15 / 22) is less than 15.
    "a size that rounds": lambda x: F.interpolate(x.repeat(1, 1, 1, 6)[..., :22], size=(8, 15)).flatten(2),
    "a bilinear size that rounds": lambda x: F.interpolate(x.repeat(1, 1, 1, 6)[..., :22], (3, 15), mode="bilinear"),
    "nearest by 41": lambda x: F.interpolate(x[None], scale_factor=41.0),
    "nearest to 47 times the size": lambda x: F.interpolate(x[None], size=4 * 47),
    "dropout of everything": lambda x: F.dropout(x, 1.0),
    "max_pool3d with no stride": lambda x: F.max_pool3d(x.view(1, 2, 2, 4), 2),
    "max_pool1d": lambda x: F.max_pool1d(x, 3, 1, 1),
    "max_pool1d at a tie": lambda x: F.max_pool1d(x[None], (2,), dilation=[2]),
    "loss by position": lambda x: F.cross_entropy(x[None].transpose(1, 2), labels_for(x, 0, -100, 3, 1)[None]),
    "smoothed loss by voxel": lambda x: F.cross_entropy(
        x.view(1, 4, 2, 1, 2), labels_for(x, 0, -100, 3, 1).view(1, 2, 1, 2), label_smoothing=0.1
    ),
    "summed likelihood by position": lambda x: F.nll_loss(x[None], labels_for(x, 0, 2, 3, 1)[None], reduction="sum"),
}
UNCHANGED = {
    "relu6 in place": in_place(lambda y: F.relu6(y, inplace=True)),
    "a 0-dim exponent": lambda x: (x[1] / 100) ** x[3, 0],
    "an angle with a 0-dim side": lambda x: torch.atan2(x[1], x[3, 0]) + torch.atan2(x[3, 3], x[1]),
    "an angle of 0-dim sides": lambda x: torch.atan2(x[1, 0], x[3, 0]),
    "dropout in evaluation": lambda x: F.dropout(x, 1.0, training=False) * 2,
    "normalize without eps": lambda x: F.normalize(x[:2], eps=0.0),
    "hardtanh": lambda x: F.hardtanh(x, 0, 1),
}


def results(function, device="cpu", dtype=torch.float32):
    x = torch.tensor(VALUES, device=device, dtype=dtype, requires_grad=True)
    y = function(x)
    return y, *torch.autograd.grad(y, x, torch.linspace(1, 2, y.numel()).view(y.shape).to(y))


def jit(function, *transforms, **options):
    return thunder.jit(lambda x: function(x), transforms=list(transforms), **options)


@pytest.mark.parametrize("name", [*CASES, *UNCHANGED])
def test_values_and_gradients_are_eagers(name):
    function = (CASES | UNCHANGED)[name]
    torch.testing.assert_close(results(jit(function, ContractTransform(), executors=[])), results(function))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_so_they_are_in_fusions_and_graphs(name):
    compiled = jit(CASES[name], ContractTransform(cuda_graphs=True))
    for _ in range(3):
        actual = results(compiled, "cuda", torch.bfloat16)
        torch.testing.assert_close(actual, results(CASES[name], "cuda", torch.bfloat16), rtol=0.03, atol=0.02)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_thunder_alone_still_differs_or_raises(name):
    if name in ("clamp", "clamp_") and torch.__version__ >= "2.13":
        pytest.skip("on later versions, torch's gradient at a bound is as Thunder's")
    with pytest.raises((AssertionError, RuntimeError, ValueError)):
        torch.testing.assert_close(results(jit(CASES[name], executors=[])), results(CASES[name]))


@pytest.mark.parametrize("name", ["smoothing", "bilinear", "nearest", "a size that rounds", "smoothed loss by voxel"])
def test_a_wrong_value_is_cured_without_gradients_too(name):
    x = torch.tensor(VALUES)
    torch.testing.assert_close(jit(CASES[name], ContractTransform())(x), CASES[name](x))


def test_a_product_with_a_zero_is_zero_though_the_rest_overflows():
    x = torch.tensor([[0, 300, 300], [0, torch.inf, 1], [2, 300, 300]], dtype=torch.float16, requires_grad=True)
    torch.testing.assert_close(jit(lambda x: x.prod(1), ContractTransform())(x), x.prod(1), equal_nan=True)


def test_the_gradient_of_an_angle_at_the_origin_is_zero():
    def angle(x):
        return torch.atan2(x[2:], x[3])

    torch.testing.assert_close(results(jit(angle, ContractTransform())), results(angle))
    assert results(jit(angle, executors=[]))[1].isnan().any()


def test_the_backend_runs_what_thunder_cannot_trace_or_differentiate():
    def function(x):
        y = (x.round() * x + (x / 2).trunc() + x % 2 + torch.remainder(x, 3))[None, None]
        return F.interpolate(y, scale_factor=2) + F.interpolate(y, (8, 8), mode="bilinear", align_corners=False)

    torch.testing.assert_close(results(torch.compile(function, backend=ContractsBackend())), results(function))


@pytest.mark.parametrize("step", [torch.add, torch.sub, lambda a, b, alpha: a.clone().sub_(b, alpha=alpha)])
def test_an_alpha_that_varies_under_dynamo_is_not_taken_for_one(step):
    def function(x, rate):
        return step(x, x * x, alpha=rate)

    torch._dynamo.reset()
    compiled = torch.compile(function, backend=ThunderCompiler(transforms=[ContractTransform()]))
    for rate in (0.25, 0.5, 0.75):
        torch.testing.assert_close(results(partial(compiled, rate=rate)), results(partial(function, rate=rate)))


@pytest.mark.parametrize(
    "options",
    [{"scale_factor": 2.0}, {"scale_factor": 0.5, "mode": "nearest-exact"}, {"size": (5, 15), "mode": "bilinear"}],
    ids=str,
)
@pytest.mark.slow
def test_interpolate_follows_symbolic_sizes(options):
    def function(x):
        return F.interpolate(x.sin(), **options).flatten(2)

    compiled = jit(function, ContractTransform(), cache="symbolic values")
    for size in ((8, 8), (4, 4), (7, 11), (8, 8)):
        x = torch.randn(2, 3, *size, requires_grad=True)
        torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in (compiled(x), function(x))))
    assert thunder.cache_misses(compiled) == 1


def test_interpolate_refuses_a_size_with_too_many_axes():
    with pytest.raises(RuntimeError, match="of length 2"):
        jit(lambda x: F.interpolate(x, (5, 15, 4)), ContractTransform())(torch.randn(2, 3, 7, 11))


def test_lerp_computes_its_weight_in_float32():
    def function(x):
        return torch.lerp(x[0], x[1], x[2])

    x = torch.tensor([[100], [100.5], [300]], dtype=torch.bfloat16, requires_grad=True)
    torch.testing.assert_close(jit(function, ContractTransform())(x), function(x))


@pytest.mark.parametrize(("name", "named"), [("embedding", ["embedding"]), ("sigmoid", [])])
def test_an_audit_names_only_the_faults_that_no_values_escape(name, named):
    results(compiled := jit(CASES[name], ContractTransform(mode="audit")))
    assert [workaround.op for workaround in explain(compiled).workarounds] == named


def test_bool_tensors():
    def outcomes(function):
        tensors = [torch.tensor([[True, False], [False, False]])]
        return [
            operator_sweep.outcome(function, tensors, False, entry).partition(":")[0] for entry in ("jit", "backend")
        ]

    assert outcomes(lambda x: x.max(0)) == ["equal", "equal"]
    assert outcomes(lambda x: x.masked_fill(~x, 10)) == ["raises ContractError", "equal"]


def test_a_gradient_that_arrives_by_a_write_is_torchs_too():
    def function(x):
        y = torch.zeros_like(x)
        y[:2] = x[2:]
        return y.clamp(0, 2)

    torch.testing.assert_close(results(jit(function, ContractTransform())), results(function))
