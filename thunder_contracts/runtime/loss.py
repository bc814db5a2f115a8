"""Cross-entropy over half-precision logits, computed in float32 without a float32 tensor of their size on a GPU.

The logits have one or two axes before the classes, and `labels` one entry for each row. For each row, the *table* holds
its loss, whether that counts, its highest logit, and the logarithm of the sum of exponentials below that.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from thunder_contracts.runtime.copy import is_ordinary


def forward(logits: Tensor, labels: Tensor, ignored: int, reduction: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the loss and the table."""
    tabulate = _kernels().tabulate if _suits_kernels(logits, labels) else _tabulate
    table = tabulate(logits if logits.ndim == 3 else logits[None], labels, ignored)
    if reduction == "none":
        return table[:, 0].to(dtype, copy=True), table
    total, count, *_ = table.sum(0).unbind()
    return (total / count if reduction == "mean" else total.clone()).to(dtype), table


def backward(gradient: Tensor, logits: Tensor, labels: Tensor, table: Tensor, reduction: str, width: int) -> Tensor:
    """Return the gradient of the logits, with zeros after each row up to `width` columns."""
    scales = (gradient / table[:, 1].sum() if reduction == "mean" else gradient).expand(len(labels))
    differentiate = _kernels().differentiate if _suits_kernels(logits, labels, table, scales) else _differentiate
    result = differentiate(logits if logits.ndim == 3 else logits[None], labels, table, scales, width)
    return result if logits.ndim == 3 else result.squeeze_(0)


def _suits_kernels(*tensors: Tensor) -> bool:
    return all(is_ordinary(tensor) and tensor.is_cuda and not tensor.is_neg() for tensor in tensors)


@cache
def _kernels() -> ModuleType:
    return import_module("thunder_contracts.runtime.triton_loss")  # Only CUDA builds of torch bring Triton.


def _tabulate(logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
    rows = logits.flatten(0, 1).float()
    losses, peaks = cross_entropy(rows, labels, ignore_index=ignored, reduction="none"), rows.amax(1)
    return torch.stack([losses, labels != ignored, peaks, (rows - peaks[:, None]).logsumexp(1)], 1)


def _differentiate(logits: Tensor, labels: Tensor, table: Tensor, scales: Tensor, width: int) -> Tensor:
    _, counts, peaks, logarithms = table.split(1, 1)
    chances = (logits.flatten(0, 1) - peaks - logarithms).exp()
    picked = torch.arange(logits.shape[2], device=labels.device) == labels[:, None]
    rows = ((chances - picked.float()) * torch.where(counts != 0, scales[:, None], 0)).to(logits.dtype)
    return pad(rows, (0, width - logits.shape[2])).contiguous().unflatten(0, logits.shape[:2])
