"""Find on the device where each sequence's padding starts, so that cuDNN can skip those keys."""

# Triton reads the annotations of a kernel's parameters, and takes none but its own.
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

_BLOCK = tl.constexpr(2048)
_HIDDEN = tl.constexpr(-3e38)
"""Below this lie minus infinity and the lowest bfloat16, which models use for it. Softmax gives both exactly 0."""


@triton.jit(do_not_specialize=["stride", "rows", "columns", "pitch"])
def _lengths_kernel(bias, lengths, stride: tl.int64, rows, columns, pitch):
    sequence = tl.program_id(0)
    ends = tl.zeros((_BLOCK,), tl.int32)
    for start in range(0, columns, _BLOCK):
        column = start + tl.arange(0, _BLOCK)
        values = tl.load(bias + sequence * stride + column, column < columns).to(tl.float32)
        ends = tl.where((values < _HIDDEN) | (column >= columns), ends, column + 1)
    end = tl.max(ends)
    tl.store(lengths + sequence, rows)
    tl.store(lengths + pitch + sequence, tl.where(end > 0, end, columns))  # With no key left, the bias decides.


def lengths_of(bias: torch.Tensor, batch: int, rows: int) -> torch.Tensor:
    """Return two aligned rows: each sequence's number of queries, and of keys up to the last that `bias` shows."""
    lengths = bias.new_empty((2, (batch + 3) // 4 * 4), dtype=torch.int32)
    stride = bias.stride(0) if bias.ndim == 4 and bias.shape[0] > 1 else 0
    device, numbers = bias.get_device(), (stride, rows, bias.shape[-1], lengths.shape[1])
    with torch.cuda.device(device):
        _launcher(device, bias.dtype, batch)(bias.data_ptr(), lengths.data_ptr(), *numbers)
    return lengths


@lru_cache(maxsize=256)
def _launcher(device: int, dtype: torch.dtype, batch: int) -> Callable[..., Any]:
    """Return the kernel, compiled for aligned pointers. Triton's own dispatch takes longer than cuDNN's launch."""
    grid = batch, 1, 1
    return _lengths_kernel.warmup(dtype, torch.int32, 0, 0, 0, 0, grid=grid)[grid]
