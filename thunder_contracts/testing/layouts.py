"""The layouts on which a kernel is tried."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator

from thunder_contracts.ir.strides import Layout, Order, Shape, dense_strides, round_up
from thunder_contracts.testing.memory import BASE_ALIGNMENT, Placement

MISALIGNMENTS = (2, 4, 8, 16, 32, 64)
"""Bytes by which a pointer or a stride is moved, besides by one element."""


def as_layout(placement: Placement, itemsize: int) -> Layout:
    return Layout(placement.shape, placement.strides, itemsize, math.gcd(placement.offset * itemsize, BASE_ALIGNMENT))


def variations(shape: Shape, order: Order, itemsize: int) -> Iterator[Placement]:
    """Yield layouts that each differ in one way from the dense one in `order`."""
    dense = dense_strides(shape, order)
    moves = sorted({1, *(size // itemsize for size in MISALIGNMENTS if size >= itemsize)})
    wide = 256 // itemsize

    def with_stride(axis: int, stride: int) -> Placement:
        return Placement(shape, (*dense[:axis], stride, *dense[axis + 1 :]))

    for position, axis in enumerate(order):
        others = (*order[:position], *order[position + 1 :])
        if shape[axis] == 1:
            yield from (with_stride(axis, stride) for stride in (0, 3))
            continue
        for place in range(len(order)):
            yield Placement(shape, dense_strides(shape, (*others[:place], axis, *others[place:])))
        inner = position == len(order) - 1
        for gap in (1,) if inner else (*moves, wide):
            yield Placement(shape, _strides(shape, order, {axis: gap}))
        yield with_stride(axis, 0)
        if dense[axis] > 1:  # Windows that overlap by half, and windows that move by one element.
            yield from (with_stride(axis, stride) for stride in (dense[axis] // 2, 1))
    yield Placement(shape, dense_strides(shape, order[::-1]))
    yield from (Placement(shape, dense, offset) for offset in (*moves, wide))


def random_placement(rng: random.Random, shape: Shape, itemsize: int) -> Placement:
    axes = list(range(len(shape)))
    order = tuple(
        rng.sample(axes, len(axes)) if rng.random() < 0.5 else [*rng.sample(axes[:-1], len(axes[:-1])), *axes[-1:]]
    )
    steps = [0, 0, 1, 3, max(16 // itemsize, 1), 256 // itemsize]
    gaps = {axis: rng.choice(steps[:3] if axis == order[-1] else steps) for axis in order}
    strides = [0 if rng.random() < 0.15 else stride for stride in _strides(shape, order, gaps)]
    return Placement(shape, tuple(strides), rng.choice(steps))


def _strides(shape: Shape, order: Order, gaps: dict[int, int]) -> tuple[int, ...]:
    """Return strides in `order`, with each axis's steps longer than they need be by its gap."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step + gaps.get(axis, 0)
        step = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def far_apart(placement: Placement, itemsize: int) -> Placement | None:
    """Return `placement` with its outermost axis spread past 2**31 elements, by a stride that itself fits 32 bits."""
    layout = as_layout(placement, itemsize)
    axis = next((axis for axis in layout.order if layout.shape[axis] > 2), None)
    if axis is None:
        return None
    stride = round_up(2**31 // (layout.shape[axis] - 1) + 1, 256)
    return Placement(layout.shape, tuple(stride if a == axis else old for a, old in enumerate(layout.strides)))
