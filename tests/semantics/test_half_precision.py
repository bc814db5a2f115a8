"""In half precision, the gradient of a norm or an activation is as accurate as eager's."""

import copy

import pytest
import thunder
import torch
from support import relative_error
from torch import nn

from thunder_contracts import ContractTransform, inductor_ex

LAYERS = {
    "layer norm": lambda: nn.LayerNorm(64),
    "group norm": lambda: nn.GroupNorm(4, 16),
    "batch norm": lambda: nn.BatchNorm1d(16),
    "instance norm": lambda: nn.InstanceNorm1d(16, affine=True, track_running_stats=True),
    "gelu": lambda: nn.GELU("tanh"),
    "silu": nn.SiLU,
    "silu in place": lambda: nn.SiLU(inplace=True),
    "hardswish": nn.Hardswish,
    "hardswish in place": lambda: nn.Hardswish(inplace=True),
}


class Caller(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        y = x * 2
        return self.layer(y), y


def errors(name, dtype, device="cpu", **options):
    """Return the errors against float64 of Thunder and of eager. The incoming gradient is far from zero."""
    model = Caller(LAYERS[name]()).to(device, dtype)
    x = (torch.rand(4, 16, 64, device=device) * 2.8 - 1.4).to(dtype)
    incoming = (torch.randn(4, 16, 64, device=device) + 8).to(dtype)

    def results(model, dtype, run=None):
        leaf = x.to(dtype, copy=True).requires_grad_()
        outputs = (run or model)(leaf)
        return *outputs, *torch.autograd.grad(outputs[0], leaf, incoming.to(dtype))

    twin, wide = copy.deepcopy(model), copy.deepcopy(model).double()
    exact, ours, eager = (
        results(wide, torch.float64),
        results(twin, dtype, thunder.jit(twin, **options)),
        results(model, dtype),
    )
    for found, expected in zip(twin.buffers(), model.buffers()):
        torch.testing.assert_close(found, expected, atol=0.01, rtol=0.02)
    return [max(map(relative_error, each, exact)) for each in (ours, eager)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
def test_the_error_is_eagers(name, dtype):
    ours, eager = errors(name, dtype, executors=[], transforms=[ContractTransform()])
    assert ours < 1.1 * eager


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["layer norm", "batch norm", "hardswish in place", "silu"])
def test_so_it_is_in_a_fused_region(name, device):
    ours, eager = errors(name, torch.bfloat16, device, executors=[inductor_ex], transforms=[ContractTransform()])
    assert ours < 1.1 * eager


@pytest.mark.parametrize("name", ["layer norm", "group norm", "batch norm", "gelu", "silu", "hardswish"])
@pytest.mark.slow
def test_thunder_alone_is_less_accurate(name):
    stock, eager = errors(name, torch.bfloat16, executors=[])
    assert stock > 1.3 * eager
