"""Random numbers under replay. Each program's output shows its mask."""

import pytest
import torch
from gpu_support import TOLERANCE, B, D, H, counts, graphed, operators, randn
from support import relative_error
from torch.nn.functional import dropout
from torch.nn.functional import scaled_dot_product_attention as attention

from thunder_contracts import explain

pytestmark = pytest.mark.gpu


def elementwise(x):
    """Its output is 0 or 2 x."""
    return dropout(x, 0.5)


def attended(x):
    """With no scores, every weight is 0 or 2 / D. With the identity for values, the output is those weights."""
    return attention(x.detach() * 0, x.detach() * 0, x, dropout_p=0.5)


def with_a_mask(x):
    return attention(x.detach() * 0, x.detach() * 0, x, x.detach() * 0, dropout_p=0.5)


@pytest.mark.parametrize(
    ("function", "setup", "kernel"),
    [
        pytest.param(elementwise, "default", "nvFusion", marks=pytest.mark.nvfuser),
        (elementwise, "inductor", "Inductor"),
        (elementwise, "torch", "uniform"),
        (attended, "cudnn", "strided_cudnn"),
        (attended, "sdpa", "sdpafx"),
        (with_a_mask, "sdpa", "sdpaex"),
    ],
)
def test_dropout_is_new_on_each_replay_and_follows_the_seed(function, setup, kernel):
    compiled = graphed(function, setup)

    def step():
        identity = torch.eye(D, device="cuda", dtype=torch.bfloat16).repeat(B, H, 1, 1)
        x = (identity + (function is elementwise)).requires_grad_()
        y = compiled(x)
        kept = (y != 0).float()
        expected = kept * grad * 2 if function is elementwise else kept.mT @ grad.float() * 2 / D
        assert relative_error(torch.autograd.grad(y, x, grad)[0], expected) < TOLERANCE
        assert torch.cuda.default_generators[0].get_offset() % 4 == 0
        return kept

    def run():
        torch.manual_seed(7)
        return torch.stack([*(step() for _ in range(5)), (torch.rand(B, H, D, D, device="cuda") < 0.5).float()])

    grad = randn(B, H, D, D)
    masks = run()
    assert torch.equal(masks, run())
    assert (masks.flatten(1).corrcoef() - torch.eye(6, device="cuda")).abs().max() < 0.03
    assert torch.cuda.default_generators[0].get_offset() > 0
    assert kernel in operators(compiled, inside_graphs=True)
    if kernel == "sdpaex":
        assert all("seed" in cut.reason for cut in explain(compiled).cuts)
    else:
        assert counts(compiled) == [(1, 9)] * 2


def test_thunders_cudnn_binding_draws_outside_the_graph():
    compiled, x = graphed(attended, "cudnn, no rebind"), randn(B, H, D, D)
    outputs = [compiled(x) for _ in range(5)]
    assert len({y.float().sum().item() for y in outputs}) == 5
    assert [cut.reason for cut in explain(compiled).cuts] == ["it seeds dropout on the host"]
    assert counts(compiled) == [(1, 4)]
