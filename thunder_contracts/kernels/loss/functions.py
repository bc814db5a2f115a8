"""Cross-entropy over half-precision logits, computed in float32 without a float32 tensor of their size on a GPU.

The logits have one or two axes before the classes, and `labels` one entry for each row. For each row, the *table* holds
its loss, whether that counts, its highest logit, and the logarithm of the sum of exponentials below that.
"""

from __future__ import annotations

import math
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from thunder_contracts._compat import torch as _torch
from thunder_contracts.fixups.copy import is_ordinary
from thunder_contracts.ir.strides import Shape, dense_strides


def forward(logits: Tensor, labels: Tensor, ignored: int, reduction: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the loss and the table."""
    tabulate = _kernels().tabulate if _suits_kernels(logits, labels) else _tabulate
    table = tabulate(_with_three_axes(logits), labels, ignored)
    if reduction == "none":
        return table[:, 0].to(dtype, copy=True), table
    total, count, *_ = table.sum(0).unbind()
    return (total / count if reduction == "mean" else total.clone()).to(dtype), table


def backward(
    gradient: Tensor, logits: Tensor, labels: Tensor, table: Tensor, reduction: str, width: int, owns: bool = False
) -> Tensor:
    """Return the gradient of the logits, with zeros after each row up to `width` columns.

    If it `owns` the logits, the last backward writes the gradient over them.
    """
    shape = *logits.shape[:-1], width
    result = _over(logits, shape) if owns and not _torch.keeps_saved_tensors() else None
    result = logits.new_empty(shape) if result is None else result
    scales = (gradient / table[:, 1].sum() if reduction == "mean" else gradient).expand(len(labels))
    differentiate = _kernels().differentiate if _suits_kernels(logits, labels, table, scales) else _differentiate
    differentiate(_with_three_axes(logits), labels, table, scales, _with_three_axes(result))
    return result


def _over(logits: Tensor, shape: Shape) -> Tensor | None:
    """Return a row-major tensor that fills the logits' memory, if each logit has its own place in it."""
    strides, size = dense_strides(shape), math.prod(shape) * logits.itemsize
    if not is_ordinary(logits) or logits.is_neg() or logits.storage_offset() or logits.stride() != strides:
        return None
    return logits.as_strided(shape, strides) if logits.untyped_storage().nbytes() == size else None


def _with_three_axes(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 3 else tensor[None]


def _suits_kernels(*tensors: Tensor) -> bool:
    return all(is_ordinary(tensor) and tensor.is_cuda and not tensor.is_neg() for tensor in tensors)


@cache
def _kernels() -> ModuleType:
    return import_module("thunder_contracts.kernels.loss.triton_kernels")  # Only CUDA builds of torch bring Triton.


def _tabulate(logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
    rows = logits.flatten(0, 1).float()
    losses, peaks = cross_entropy(rows, labels, ignore_index=ignored, reduction="none"), rows.amax(1)
    return torch.stack([losses, labels != ignored, peaks, (rows - peaks[:, None]).logsumexp(1)], 1)


def _differentiate(logits: Tensor, labels: Tensor, table: Tensor, scales: Tensor, result: Tensor) -> None:
    _, counts, peaks, logarithms = table.split(1, 1)
    chances = (logits.flatten(0, 1) - peaks - logarithms).exp()
    picked = torch.arange(logits.shape[2], device=labels.device) == labels[:, None]
    rows = (chances - picked.float()) * torch.where(counts != 0, scales[:, None], 0)
    result.copy_(pad(rows, (0, result.shape[2] - logits.shape[2])).unflatten(0, logits.shape[:2]))
