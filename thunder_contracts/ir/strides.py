"""Where a tensor's elements lie in memory. Nothing here touches a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

Shape = tuple[int, ...]
Strides = tuple[int, ...]
Order = tuple[int, ...]
"""Axes from the outermost to the innermost."""


@dataclass(frozen=True)
class Layout:
    """Sizes and strides in elements, and a power of two that divides the first element's address."""

    shape: Shape
    strides: Strides
    itemsize: int
    alignment: int = 1

    def __str__(self) -> str:
        return f"shape {self.shape} and strides {self.strides}"

    @property
    def stepped(self) -> Order:
        """The axes whose stride can move a read: none in an empty tensor, and never one of size 1."""
        return () if 0 in self.shape else tuple(axis for axis, size in enumerate(self.shape) if size > 1)

    @property
    def order(self) -> Order:
        """All axes by falling stride. Those that address nothing, such as broadcast axes, keep their place."""
        placed = [axis for axis in self.stepped if self.strides[axis]]
        ranked = iter(sorted(placed, key=lambda axis: -self.strides[axis]))
        return tuple(next(ranked) if axis in placed else axis for axis in range(len(self.shape)))

    @cached_property
    def distinct_shape(self) -> Shape:
        """The shape with each broadcast axis sliced to one element."""
        return tuple(size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides))

    @property
    def distinct_bytes(self) -> int:
        """The bytes that a copy writes if it keeps the broadcasts."""
        return math.prod(self.distinct_shape) * self.itemsize

    @cached_property
    def span(self) -> int:
        """The number of elements from the first address to the last, gaps included."""
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))

    def is_dense_in(self, order: Order) -> bool:
        wanted = dense_strides(self.shape, order)
        return all(self.strides[axis] == wanted[axis] for axis in self.stepped)

    def overlaps_itself(self) -> bool:
        """Return whether two indices share an address. The answer is exact, also for interleaved axes."""
        steps = sorted((self.strides[axis], self.shape[axis]) for axis in self.stepped)
        if steps and steps[0][0] == 0:
            return True
        # An axis that strides past everything inside it cannot cause a collision.
        while steps and steps[-1][0] > sum(stride * (size - 1) for stride, size in steps[:-1]):
            steps.pop()
        return _addresses(steps).bit_count() < math.prod(size for _, size in steps)

    def expand(self, shape: Shape) -> Layout | None:
        """Return the stride-0 view of that shape, or None if this one does not broadcast to it."""
        added = len(shape) - len(self.shape)
        if added < 0 or any(old not in (1, new) for old, new in zip(self.shape, shape[added:])):
            return None
        strides = [stride if old == new else 0 for old, new, stride in zip(self.shape, shape[added:], self.strides)]
        for size in reversed(shape[:added]):
            strides.insert(0, 0 if size > 1 else max(self.span, 1))
        return Layout(shape, tuple(strides), self.itemsize, self.alignment)

    def is_evenly_spaced(self, first: int, last: int) -> bool:
        """Return whether the axes from `first` to `last` can be viewed as one."""
        run = [axis for axis in self.stepped if first <= axis <= last]
        return all(self.strides[outer] == self.strides[inner] * self.shape[inner] for outer, inner in pairwise(run))

    def can_view_as(self, shape: Shape) -> bool:
        """Return whether `Tensor.view` accepts `shape`: each run of axes that it joins must be evenly spaced."""
        boundaries = {math.prod(shape[axis:]) for axis in range(len(shape))}
        stepped = self.stepped
        return all(
            self.strides[outer] == self.strides[inner] * self.shape[inner]
            or math.prod(self.shape[inner:]) in boundaries
            for outer, inner in pairwise(stepped)
        )


def dense_strides(shape: Shape, order: Order | None = None, pitch: int = 1) -> Strides:
    """Return strides that pack `shape` in `order`, or row-major, with rows padded to a multiple of `pitch` elements."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        if shape[axis] > 1:
            step = round_up(step * shape[axis], pitch)
    return tuple(strides)


def always_views_as(shape: Shape, new: Shape) -> bool:
    """Return whether `Tensor.view` takes any tensor of `shape` to `new`. It then joins no axes."""
    gapped = dense_strides(tuple(size + 1 for size in shape))
    return Layout(shape, gapped, 1).can_view_as(new)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@lru_cache(maxsize=256)
def share_an_element(first: Layout, second: Layout, distance: int) -> bool:
    """Return whether two tensors share a byte, given how many bytes `second` starts after `first`."""
    if distance < 0:
        return share_an_element(second, first, -distance)
    if distance >= first.span * first.itemsize or not second.span:
        return False
    # Where both repeat at the same outermost stride, with no part reaching the next, one repetition decides.
    if first.stepped and second.stepped and first.itemsize == second.itemsize:
        (stride, inner), (other_stride, other_inner) = _peel(first), _peel(second)
        reach = max(inner.span, other_inner.span + -(-distance // first.itemsize))
        if stride == other_stride >= reach:
            return share_an_element(inner, other_inner, distance)
    unit = math.gcd(first.itemsize, second.itemsize, distance)

    def covered(layout: Layout) -> int:
        width = layout.itemsize // unit
        return _addresses([(1, width), *((layout.strides[a] * width, layout.shape[a]) for a in layout.stepped)])

    return bool(covered(first) >> (distance // unit) & covered(second))


def _peel(layout: Layout) -> tuple[int, Layout]:
    """Return the largest stride, and the layout of one step along that axis."""
    outer = max(layout.stepped, key=layout.strides.__getitem__)
    shape = tuple(1 if axis == outer else size for axis, size in enumerate(layout.shape))
    return layout.strides[outer], Layout(shape, layout.strides, layout.itemsize)


def _addresses(steps: Iterable[tuple[int, int]]) -> int:
    """Return the offsets that (stride, size) pairs reach, as the set bits of an integer."""
    bits = 1
    for stride, size in steps:
        done = 1
        while done < size:
            more = min(done, size - done)
            bits |= bits << (stride * more)
            done += more
    return bits


def transplant(view: Layout, offset: int, copy: Layout, original: Layout) -> tuple[Strides, int] | None:
    """Rewrite a view of `copy` as the same view of `original`, or return None if no strides can express it.

    Args:
        view: A view into the copy's memory.
        offset: How many elements after the copy's first the view starts.
        copy: A layout that overlaps itself by broadcasting at most.
        original: The layout that was copied, with the copy's shape.

    Returns:
        The strides, and the offset from the original's first element.
    """
    if view.itemsize != copy.itemsize:
        return None
    runs: list[tuple[int, int, int]] = []  # (size, stride in the copy, stride in the original), outermost first
    for axis in copy.order:
        size, here, there = copy.shape[axis], copy.strides[axis], original.strides[axis]
        if size > 1 and here:
            if runs and runs[-1][1:] == (here * size, there * size):
                size *= runs.pop()[0]
            runs.append((size, here, there))

    def index_of(address: int) -> list[int]:
        """One index for each run, then whatever falls between elements."""
        index = []
        for _, stride, _ in runs:
            position, address = divmod(address, stride)
            index.append(position)
        return [*index, address]

    def address_of(index: Sequence[int]) -> int:
        return sum(position * stride for position, (_, _, stride) in zip(index, runs))

    start = index_of(offset)
    moves = [index_of(stride) for stride in view.strides]
    limits = [*(size for size, _, _ in runs), 1]
    for run, limit in enumerate(limits):
        if start[run] + sum(moves[axis][run] * (view.shape[axis] - 1) for axis in view.stepped) >= limit:
            return None
    return tuple(map(address_of, moves)), address_of(start)
