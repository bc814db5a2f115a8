import os
import subprocess
import sys

import loss_cases
import pytest
import torch
import torch.nn.functional as F


def test_the_loss_in_torch_follows_eager_on_every_layout():
    loss_cases.check_all("cpu")


@pytest.mark.slow
def test_on_tritons_interpreter_the_kernels_follow_eager_on_every_layout():
    pytest.importorskip("triton")
    subprocess.run([sys.executable, loss_cases.__file__, "cpu"], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(9, 5), (2, 3, 37), (17, 50257), (3, 1, 32000)], ids=str)
def test_the_kernels_follow_eager_on_every_layout(shape, dtype):
    loss_cases.check_layouts(shape, dtype, "cuda")
    loss_cases.check_extremes(dtype, "cuda")


@pytest.mark.gpu
def test_more_than_two_to_the_31_logits():
    logits, labels = torch.zeros(16400, 131073, dtype=torch.bfloat16, device="cuda"), torch.arange(16400).cuda()
    last = logits[-2:].normal_().float().requires_grad_()
    expected = F.cross_entropy(last, labels[-2:], reduction="none")
    actual, table = loss_cases.loss.forward(logits, labels, -100, "none", torch.float32)
    found = loss_cases.loss.backward(torch.ones_like(actual), logits, labels, table, "none", 131073)
    torch.testing.assert_close(actual[-2:], expected)
    torch.testing.assert_close(found[-2:], torch.autograd.grad(expected.sum(), last)[0].bfloat16(), rtol=0.01, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("label", [-1, 64])
def test_a_label_that_is_no_class_stops_the_device_as_in_eager(label):
    script = f"""
import torch
from thunder_contracts.kernels.loss.functions import forward
forward(torch.zeros(1, 64).half().cuda(), torch.tensor([{label}]).cuda(), -100, "sum", torch.float32)[0].item()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (result.returncode != 0, "is not the index of a class" in result.stderr + result.stdout) == (True, True)
