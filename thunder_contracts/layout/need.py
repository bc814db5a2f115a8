"""What one tensor of a known rank must look like, and the smallest change that gets it there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Literal

from thunder_contracts.layout.strides import Layout, Order, Shape, Strides, dense_strides, round_up


class UnmeetableError(Exception):
    """No safe repair exists. The message gives the reason; whoever catches it adds the operator and the line."""


@dataclass(frozen=True)
class Repair:
    """A view, or a copy that may change the dtype or the device, and the layout that it yields."""

    kind: Literal["view", "copy", "cast", "transfer"]
    layout: Layout
    device: str | None = None
    dtype: str | None = None

    @property
    def bytes(self) -> int:
        return self.layout.distinct_bytes if self.kind != "view" else 0


@dataclass(frozen=True)
class Need:
    """Requirements with their axes resolved. Each field only gets stricter under `&`; the default asks for nothing."""

    orders: frozenset[Order] = frozenset()
    dense: bool = False
    non_overlapping: bool = False
    unit_axes: frozenset[int] = frozenset()
    sole_unit_stride: bool = False
    distinct_axes: frozenset[int] = frozenset()
    pointer_alignment: int = 1
    stride_alignment: int = 1
    shapes: frozenset[Shape] = frozenset()
    """The shape to expand to. Two of them contradict each other."""
    views: frozenset[Shape] = frozenset()
    """Shapes that `Tensor.view` must accept."""
    devices: frozenset[str] = frozenset()
    """The device to move to. A trace knows every tensor's device, so this is set only where it is the wrong one."""
    dtypes: frozenset[tuple[str, int]] = frozenset()
    """Likewise the dtype to cast to: its name in torch, and the bytes of an element."""

    def __and__(self, other: Need) -> Need:
        pairs = ((getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        return Need(*(a | b if isinstance(a, frozenset) else max(a, b) for a, b in pairs))

    def implies(self, other: Need) -> bool:
        """Return whether every tensor that meets this need meets `other`. False means "not proven"."""
        dense = self.dense or bool(self.orders)
        disjoint = dense or self.non_overlapping
        closure = self & Need(
            dense=dense,
            non_overlapping=disjoint,
            sole_unit_stride=disjoint,
            distinct_axes=other.distinct_axes if disjoint else frozenset(),
        )
        return closure & other == closure

    @property
    def converts(self) -> bool:
        """Whether the tensor must get another device or dtype, whatever its layout."""
        return bool(self.devices or self.dtypes)

    @property
    def reads_unstepped_strides(self) -> bool:
        """Whether a kernel with this need may check the stride of an axis that it never steps along: one of size 1."""
        return bool(
            self.orders or self.unit_axes or self.distinct_axes or self.sole_unit_stride or self.stride_alignment > 1
        )

    def is_met_by(self, layout: Layout) -> bool:
        """Return whether the need holds, leaving aside strides that address nothing."""
        if self.shapes - {layout.shape}:
            return False
        if 0 in layout.shape:
            return True
        strides = {axis: layout.strides[axis] for axis in layout.stepped}
        return (
            layout.alignment >= self.pointer_alignment
            and [s for s in strides.values() if s % self._pitch(layout)] in ([], [1])
            and all(strides.get(axis, 1) == 1 for axis in self.unit_axes)
            and not (self.sole_unit_stride and list(strides.values()).count(1) > 1)
            and all(strides.get(axis, 1) != 0 for axis in self.distinct_axes)
            and all(map(layout.is_dense_in, self.orders))
            and all(map(layout.can_view_as, self.views))
            and (not self.dense or layout.is_dense_in(layout.order))
            and not (self.non_overlapping and layout.overlaps_itself())
        )

    def expand(self, layout: Layout) -> Layout:
        """Return `layout` at the shape that is needed."""
        if not self.shapes:
            return layout
        if len(self.shapes) > 1:
            raise UnmeetableError(f"It cannot have each of the shapes {sorted(self.shapes)}. Correct the contract.")
        (shape,) = self.shapes
        expanded = layout.expand(shape)
        if expanded is None:
            raise UnmeetableError(f"It does not broadcast to {shape}. Pass a tensor that does.")
        return expanded

    def copy_of(self, layout: Layout) -> Layout:
        """Return the layout of the smallest copy that meets the need."""
        for candidate in self._copies(layout):
            if self.is_met_by(candidate):
                return replace(candidate, strides=self.restate(candidate))
        raise UnmeetableError(
            f"These needs contradict each other: no tensor of shape {layout.shape} with {layout.itemsize}-byte "
            "elements meets them all. Correct the contract, or have the executor's checker decline this shape."
        )

    def _copies(self, layout: Layout) -> Iterator[Layout]:
        """Yield layouts to try, from the nearest to `layout` to the farthest."""
        packed = self.dense or self.orders
        axes = tuple(range(len(layout.shape)))
        broadcast = {axis for axis in layout.stepped if not layout.strides[axis]} - self.unit_axes - self.distinct_axes
        for kept in (set[int](),) if packed or self.non_overlapping else (broadcast, set()):
            shape = tuple(1 if axis in kept else size for axis, size in enumerate(layout.shape))
            moved = [(*(a for a in layout.order if a != inner), inner) for inner in reversed(layout.order)]
            for order in sorted(self.orders) or [*moved, axes]:
                strides = dense_strides(shape, order, 1 if packed else self._pitch(layout))
                strides = tuple(0 if axis in kept else stride for axis, stride in enumerate(strides))
                yield Layout(layout.shape, strides, layout.itemsize, self.pointer_alignment)

    def restate(self, layout: Layout) -> Strides:
        """Return strides that address the same elements, and pass even a check of the axes that address nothing."""
        strides = list(layout.strides)
        pitch = self._pitch(layout)
        packed = dense_strides(layout.shape, min(self.orders)) if self.orders else None
        for axis in set(range(len(strides))) - set(layout.stepped):
            if axis in self.unit_axes:
                strides[axis] = 1
                continue
            stride = packed[axis] if packed else strides[axis]
            if stride == 0 and axis in self.distinct_axes:
                stride = max(layout.span, 1)
            if stride == 1 and self.sole_unit_stride:
                stride = max(layout.span, 2)
            strides[axis] = stride if stride == 1 else round_up(stride, pitch)
        return tuple(strides)

    def _pitch(self, layout: Layout) -> int:
        return max(self.stride_alignment // layout.itemsize, 1)


@lru_cache(maxsize=4096)
def cheapest_repair(need: Need, layout: Layout, written: bool = False, later: Sequence[Need] = ()) -> Repair | None:
    """Return what a tensor with `layout` takes to meet `need`, or None if it takes nothing.

    Args:
        need: What the consumer needs.
        layout: What it was given.
        written: Whether the consumer writes to the tensor.
        later: What later consumers of the same values need. A copy is shaped to spare them one of their own.

    Raises:
        UnmeetableError: If no repair is both possible and safe.
    """
    source = need.expand(layout)
    if written and source.overlaps_itself():
        raise UnmeetableError(
            "No fix-up is safe: the operator writes to it, and some of its elements overlap in memory. "
            "Pass a clone, or use an operator that does not write to its input."
        )
    if need.converts:
        if len(need.devices) > 1:
            raise UnmeetableError(f"It cannot be on each of {sorted(need.devices)}. Correct the contract.")
        if len(need.dtypes) > 1:
            raise UnmeetableError(f"It cannot be each of {sorted(dict(need.dtypes))}. Correct the contract.")
        dtype, itemsize = min(need.dtypes, default=(None, source.itemsize))
        converted = need.copy_of(replace(source, itemsize=itemsize))
        return Repair("transfer" if need.devices else "cast", converted, min(need.devices, default=None), dtype)
    if need.is_met_by(source):
        view = replace(source, strides=need.restate(source))
        return None if view == layout else Repair("view", view)
    target = need.copy_of(source)
    for other in later:
        if other.shapes == need.shapes and not other.converts and not other.is_met_by(source):
            try:
                target = (need & other).copy_of(source)
            except UnmeetableError:
                continue
            need &= other
    return Repair("copy", target)
