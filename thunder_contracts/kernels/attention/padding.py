"""Find on the device where each sequence's padding starts, so that cuDNN can skip those keys."""

# Triton reads the annotations of a kernel's parameters, and takes none but its own.
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from thunder_contracts._compat import triton as _triton
from thunder_contracts.kernels.attention.block_kernels import VECTOR
from thunder_contracts.kernels.attention.block_mask import HIDDEN
from thunder_contracts.kernels.attention.problem import Problem

_BLOCK = tl.constexpr(2048)
_KEYS = tl.constexpr(128)
"""The keys whose gradients one program clears."""
_SIZES = ["stride", "rows", "columns", "pitch"]


@triton.jit
def _store_lengths(row, lengths, rows, columns, pitch):
    ends = tl.zeros((_BLOCK,), tl.int32)
    for start in range(0, columns, _BLOCK):
        column = start + tl.arange(0, _BLOCK)
        values = tl.load(row + column, column < columns).to(tl.float32)
        ends = tl.where((values < HIDDEN) | (column >= columns), ends, column + 1)
    end = tl.max(ends)
    tl.store(lengths, rows)
    tl.store(lengths + pitch, tl.where(end > 0, end, columns))  # With no key left, the bias decides.


@triton.jit
def _clear(gradient, starts, hidden, WIDTH: tl.constexpr, TILE: tl.constexpr):
    feature = tl.arange(0, TILE)[None, :]
    tl.store(gradient + starts[:, None] * VECTOR + feature, 0.0, hidden[:, None] & (feature < WIDTH))


@triton.jit(do_not_specialize=_SIZES)
def _forward_kernel(bias, lengths, stride: tl.int64, rows, columns, pitch):
    sequence = tl.program_id(0)
    _store_lengths(bias + sequence * stride, lengths + sequence, rows, columns, pitch)


@triton.jit(do_not_specialize=[*_SIZES, "heads", "key0", "key1", "key2", "value0", "value1", "value2"])
def _backward_kernel(
    bias,
    lengths,
    grad_key,
    grad_value,
    stride: tl.int64,
    rows,
    columns,
    pitch,
    heads,
    key0: tl.int64,
    key1: tl.int64,
    key2: tl.int64,
    value0: tl.int64,
    value1: tl.int64,
    value2: tl.int64,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):
    program, blocks = tl.program_id(0), tl.cdiv(columns, _KEYS)
    sequence, head, block = program // blocks // heads, program // blocks % heads, program % blocks
    row, column = bias + sequence * stride, block * _KEYS + tl.arange(0, _KEYS)
    if head + block == 0:
        _store_lengths(row, lengths + sequence, rows, columns, pitch)
    hidden = tl.load(row + column, column < columns, 0.0).to(tl.float32) < HIDDEN
    _clear(grad_key, sequence * key0 + head * key1 + column * key2, hidden, KEY_WIDTH, TILE)
    _clear(grad_value, sequence * value0 + head * value1 + column * value2, hidden, VALUE_WIDTH, TILE)


def forward_launcher(problem: Problem) -> Callable[..., None]:
    """Return a function of a stream and the addresses of the bias and of `problem.lengths()`, which it fills."""
    return _launcher(_forward_kernel, problem, problem.operand(0).shape[0], (), ())


def backward_launcher(problem: Problem) -> Callable[..., None]:
    """Return a launcher as in forward, which also takes the key and value gradients and zeroes those of hidden keys.

    cuDNN does not promise to write the gradients of the keys that it skips.
    """
    key, value = problem.gradient(1), problem.gradient(2)
    batch, heads, columns, _ = key.shape
    strides = (stride // VECTOR.value for stride in (*key.strides[:3], *value.strides[:3]))
    widths = key.shape[3], value.shape[3]
    numbers = heads, *strides, *widths, triton.next_power_of_2(max(widths))
    programs = batch * heads * triton.cdiv(columns, _KEYS.value)
    return _launcher(_backward_kernel, problem, programs, (problem.dtype,) * 2, numbers)


def _launcher(
    kernel: Any, problem: Problem, programs: int, gradients: tuple[torch.dtype, ...], more: tuple[int, ...]
) -> Callable[..., None]:
    """Return a launcher of `kernel`, compiled for aligned pointers on the current device."""
    assert problem.bias is not None
    bias = problem.described_bias(False)
    assert bias.shape[3] == problem.operand(1).shape[2], "The contract gives the bias a column for each key."
    numbers = (bias.strides[0] if bias.shape[0] > 1 else 0, *bias.shape[2:], problem.lengths().strides[0], *more)
    compiled = kernel.warmup(problem.bias[2], torch.int32, *gradients, *numbers, grid=(programs,))
    return _triton.launcher(compiled, programs, numbers)
