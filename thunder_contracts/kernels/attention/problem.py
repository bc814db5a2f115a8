"""What cuDNN is told about one attention call. This is pure, and needs no cuDNN."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from thunder_contracts.ir.strides import Layout, Order, Shape, Strides, dense_strides, round_up

SCORES_WORTH_SKIPPING = 1 << 28
"""In a smaller attention, looking for the padding takes about as long as computing it."""
KEYS_WORTH_SKIPPING = 1 << 22
"""The same for the elements of the keys, where a single query makes reading them all of the work."""
SCORES_WORTH_A_BLOCK_MASK = 1 << 25
"""A smaller attention takes less time on the GPU than the host needs to launch it."""
ABSORBING_FILL = -(2.0**40)
"""What `levelling` gives the keys of a row that count equally. A power of two stays exact in base 2."""
BLOCK = 64
WIDEST_FOR_OWN_KERNELS = 128
ARCHITECTURES_FOR_OWN_KERNELS = (9,)
"""The major compute capabilities on which this package's own kernels are tuned and tested."""


class Window(NamedTuple):
    """A strided view, and how many elements it starts after the tensor that it looks into."""

    shape: Shape
    strides: Strides
    offset: int = 0


class Buffer(NamedTuple):
    """A tensor to allocate."""

    shape: Shape
    strides: Strides
    dtype: torch.dtype


class Problem(NamedTuple):
    """Everything that a plan depends on. It is built on every call, so it holds what tensors report, unprocessed."""

    device: int
    dtype: torch.dtype
    operands: tuple[tuple[Shape, Strides, int], ...]
    """Query, key and value; in backward also the output and its gradient."""
    packed: Shape | None
    """The shape of the tensor that query, key and value tile, if they do. Their gradients then tile one like it."""
    bias: tuple[Shape, Strides, torch.dtype] | None
    dropout_p: float
    is_causal: bool
    scale: float | None
    orders: tuple[Order | None, ...]
    """The axis order wanted of each result, or None for that of the operand that it belongs to."""
    extra: bool
    """Whether to compute the statistics in forward, and the bias's gradient in backward."""
    deterministic: bool = False

    def operand(self, index: int) -> Window:
        shape, strides, offset = self.operands[index]
        return Window(tuple(shape), _tidy(shape, strides), offset)

    def softmax_scale(self) -> float:
        return self.operands[0][0][3] ** -0.5 if self.scale is None else float(self.scale)

    def output(self) -> Window:
        return self._result(0, (*self.operand(0).shape[:3], self.operand(2).shape[3]))

    def statistics(self) -> Window:
        return row_major((*self.operand(0).shape[:3], 1))

    def gradient(self, index: int) -> Window:
        return self.operand(index) if self.packed else self._result(index, self.operand(index).shape)

    def forward_results(self) -> tuple[Buffer | None, ...]:
        """Return the output and, if wanted, the statistics."""
        return _buffer(self.output(), self.dtype), _buffer(self.statistics(), torch.float32) if self.extra else None

    def backward_results(self) -> tuple[Buffer | None, ...]:
        """Return the gradients of query, key, value and bias. If the first three are packed, the first holds them."""
        bias = _buffer(row_major(tuple(self.bias[0])), self.bias[2]) if self.bias and self.extra else None
        if self.packed:
            return _buffer(row_major(tuple(self.packed)), self.dtype), None, None, bias
        return *(_buffer(self.gradient(index), self.dtype) for index in range(3)), bias

    def lengths(self) -> Window:
        """Return two aligned rows of int32: each sequence's number of queries, and of keys up to its last shown."""
        return row_major((2, round_up(self.operand(0).shape[0], 4)))

    def described_bias(self, with_gradient: bool) -> Window:
        """Return the bias with four axes, broadcast in the way that cuDNN gets right."""
        assert self.bias is not None
        added = 4 - len(self.bias[0])
        shape, strides = [1] * added + list(self.bias[0]), [0] * added + list(self.bias[1])
        if not with_gradient:
            shape[:2] = (size if stride else 1 for size, stride in zip(shape[:2], strides))
        # Backward misreads a single row that broadcasts by size, but not one of stride 0.
        if shape[2] == 1:
            shape[2], strides[2] = self.operand(0).shape[2], 0
        return Window(tuple(shape), _tidy(shape, strides))

    def skips_padding(self, with_bias_gradient: bool) -> bool:
        """Return whether cuDNN is also told where the hidden keys at the end of each sequence start."""
        if self.bias is None or with_bias_gradient or self.dropout_p or self.is_causal or self.packed:
            return False
        bias, query, key, value = self.described_bias(False), *(self.operand(index).shape for index in range(3))
        one_row = bias.shape[1] == 1 and bias.strides[2] == 0
        if query[2] == 1 and len(self.operands) == 3 and not self.extra:  # Decoding, with no backward to follow.
            return bias.shape[1] == 1 and math.prod(key) >= KEYS_WORTH_SKIPPING
        return one_row and query[1] == key[1] == value[1] and math.prod(query[:3]) * key[2] >= SCORES_WORTH_SKIPPING

    def needs_lengths(self) -> bool:
        """Return whether backward must be told each sequence's length, though it is the full one.

        It would score the rest of its last tile of 128 keys as 0, which overflows where a row's scores are all very
        low. One query has a like fault. Before cuDNN 9.15.1, a replay could also read past that tile.
        """
        return self.operand(1).shape[2] % 128 != 0 or self.operand(0).shape[2] == 1

    def _result(self, index: int, shape: Shape) -> Window:
        return Window(shape, result_strides(shape, self.operand(index).strides, self.orders[index]))


@lru_cache(maxsize=1024)
def result_strides(shape: Shape, like: Strides, order: Order | None) -> Strides:
    """Return dense strides with the features last, and the other axes in `order` or else as `like` has them."""
    order = order or Layout(shape, like, 1).order
    return dense_strides(shape, (*(axis for axis in order if axis != 3), 3))


def block_mask_shapes(mask: Shape) -> tuple[Shape, Shape]:
    """Return the shapes of a mask's entries and of its bits."""
    batch, (of_queries, of_keys) = math.prod(mask[:-2]), (round_up(size, BLOCK) // BLOCK for size in mask[-2:])
    return (batch, of_queries + of_keys, 4), (batch, 1, of_keys, mask[-2])


def roomy_pitch(columns: int) -> int:
    """Return a pitch that aligns rows and leaves room after each. A kernel then reads them alike at every length."""
    return round_up(columns + 1, 8)


def row_major(shape: Shape) -> Window:
    return Window(shape, dense_strides(shape))


def _buffer(window: Window, dtype: torch.dtype) -> Buffer:
    return Buffer(window.shape, window.strides, dtype)


def _tidy(shape: Shape | list[int], strides: Strides | list[int]) -> Strides:
    """Give each size-1 axis a stride that steps over the whole tensor. cuDNN checks strides that it never uses."""
    beyond = max(size * stride for size, stride in zip((*shape, shape[-1]), (*strides, 1)) if size > 1 or stride == 1)
    return (*(stride if size > 1 else beyond for size, stride in zip(shape[:-1], strides)), 1)
