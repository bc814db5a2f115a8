"""The loss's kernels against eager, on every layout.

To run them: python tests/kernels/loss/loss_cases.py DEVICE. The CPU needs TRITON_INTERPRET=1.
"""

import itertools
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).parents[2]))
from support import embed, layouts

from thunder_contracts.kernels.loss import functions as loss


def check(logits, labels, reduction, padding, ignored=-100, case=""):
    classes, wide = logits.shape[-1], logits.detach().double().requires_grad_()
    expected = F.cross_entropy(wide.reshape(-1, classes), labels, ignore_index=ignored, reduction=reduction)
    incoming = torch.rand_like(expected).float()
    wanted = F.pad(torch.autograd.grad(expected, wide, incoming.double())[0], (0, padding))
    actual, table = loss.forward(logits, labels, ignored, reduction, torch.float32)
    found = loss.backward(embed(incoming, step=2), logits, labels, table, reduction, classes + padding)
    options = {"equal_nan": True, "check_dtype": False, "msg": lambda message: f"{case}: {message}"}
    torch.testing.assert_close(actual, expected.detach(), rtol=1e-5, atol=1e-5, **options)
    torch.testing.assert_close(found, wanted, rtol=torch.finfo(logits.dtype).eps, atol=2e-7, **options)
    assert (found.dtype, found.is_contiguous()) == (logits.dtype, True)


def check_layouts(shape, dtype, device):
    torch.manual_seed(0)
    logits = torch.randn(shape, dtype=dtype, device=device) * 3
    labels = torch.randint(shape[-1], (logits.numel() // shape[-1],), device=device)
    labels[:3] = torch.tensor([-100, 0, shape[-1] - 1])
    options = itertools.cycle(itertools.product(("mean", "sum", "none"), (0, -shape[-1] % 8, -shape[-1] % 64)))
    gaps = ("rows of whole vectors", embed(logits, gap=-shape[-1] % 8))
    for (name, laid), (reduction, padding) in zip([gaps, gaps, *layouts(logits)], options):
        check(laid, embed(labels, step=2), reduction, padding, case=name)


def check_extremes(dtype, device):
    torch.manual_seed(0)
    logits, labels = torch.randn(8, 4201, dtype=dtype, device=device), torch.full((8,), 4200, device=device)
    logits[0, :4150] = logits[1] = logits[2, -1] = -torch.inf
    logits[3, 7], logits[4, 4100], logits[5] = torch.nan, torch.inf, logits[5] * 100 + 30000
    check(logits, labels, "none", 7)
    check(logits, labels, "mean", 0, ignored=4200)
    check(logits[5:], torch.arange(3, device=device), "mean", 0, ignored=1)


def check_all(device):
    # Triton's interpreter truncates to bfloat16, where a GPU rounds.
    for dtype in (torch.float16, torch.bfloat16)[: 1 + (device == "cuda")]:
        for shape in [(9, 5), (2, 3, 37), (3, 4099), (3, 1, 64)]:
            check_layouts(shape, dtype, device)
        check_extremes(dtype, device)


if __name__ == "__main__":
    loss._suits_kernels = lambda *tensors: True
    check_all(sys.argv[1])
