"""A user's Triton kernel is one line of the trace. It gets eager's strides, which Dynamo has baked into its call."""

import pytest
import torch
from programs_through_dynamo import assert_as_eager, trained
from torch.utils.checkpoint import checkpoint

from thunder_contracts import ContractsBackend, explain

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.gpu


@triton.jit
def scale_rows(source, target, stride, factor, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(target + row * WIDTH + columns, tl.load(source + row * stride + columns) * factor)


def scaled(x, factor, out=None):
    out = torch.empty(x.shape, device=x.device) if out is None else out
    scale_rows[(len(x),)](x, out, x.stride(0), factor, x.shape[1])
    return out


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return scaled(x, 2.0)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.contiguous()
        return scaled(gradient, 2.0, gradient)


FUNCTIONS = {
    "two buffers": lambda x: x * scaled(x.detach(), 2.0) + scaled(x.detach(), 3.0),
    "a slice": lambda x: x[:, :4] * scaled(x.detach().sin()[::1, 4:], 2.0),
    "a function": lambda x: Scale.apply(x.sin()).t().cos(),
    "a checkpoint": lambda x: checkpoint(lambda x: Scale.apply(x.sin()).cos(), x, use_reentrant=False),
}


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_gives_eagers_results(name, graphs):
    backend = assert_as_eager(
        FUNCTIONS[name], trained(8, 8, device="cuda"), backend=ContractsBackend(cuda_graphs=graphs)
    )
    assert not any(graph.failure for graph in explain(backend).graphs)
