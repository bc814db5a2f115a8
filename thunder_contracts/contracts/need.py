"""What one tensor of a known rank must look like, and the smallest change that gets it there."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache, reduce
from itertools import product
from operator import and_
from typing import Literal

from thunder_contracts.ir.sizes import varies
from thunder_contracts.ir.strides import Layout, Order, Shape, Strides, dense_strides, round_up


class UnmeetableError(Exception):
    """No safe repair exists. The message gives the reason; whoever catches it adds the operator and the line."""


@dataclass(frozen=True)
class Repair:
    """A view, or a copy that may change the dtype or the device, and the layout that it yields."""

    kind: Literal["view", "copy", "cast", "transfer"]
    layout: Layout
    device: str | None = None
    dtype: str | None = None
    pinned: bool = False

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
    runs: frozenset[tuple[int, int]] = frozenset()
    """The first and last of some axes that must be evenly spaced."""
    offset_limits: frozenset[int] = frozenset()
    strides: frozenset[Strides] = frozenset()
    choices: frozenset[tuple[Need, ...]] = frozenset()
    """Of each of these, one need must hold."""
    pinned: bool = False
    """A layout does not show this. Whoever has the tensor asks for `new_memory` if it is not so."""
    new_memory: bool = False
    """Whether the tensor must be copied, whatever its layout."""
    never_copy: bool = False
    devices: frozenset[str] = frozenset()
    """The device to move to. A trace knows every tensor's device, so this is set only where it is the wrong one."""
    dtypes: frozenset[tuple[str, int]] = frozenset()
    """Likewise the dtype to cast to: its name in torch, and the bytes of an element."""

    def __and__(self, other: Need) -> Need:
        pairs = ((getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        return Need(*(a | b if isinstance(a, frozenset) else max(a, b) for a, b in pairs))

    def implies(self, other: Need) -> bool:
        """Return whether every tensor that meets this need meets `other`. False means "not proven"."""
        if self.choices or other.choices:
            return all(any(map(mine.implies, other.options())) for mine in self.options())
        dense = self.dense or bool(self.orders)
        disjoint = dense or self.non_overlapping
        closure = self & Need(
            dense=dense,
            non_overlapping=disjoint,
            sole_unit_stride=disjoint,
            distinct_axes=other.distinct_axes if disjoint else frozenset(),
            never_copy=other.never_copy,
        )
        return closure & other == closure

    def options(self) -> list[Need]:
        """Return needs without choices, of which any one will do."""
        common = replace(self, choices=frozenset())
        return [reduce(and_, chosen, common) for chosen in product(*sorted(self.choices, key=repr))]

    @property
    def widest_alignment(self) -> int:
        """An address matters only up to this."""
        return max([self.pointer_alignment, *(need.pointer_alignment for choice in self.choices for need in choice)])

    @property
    def names_a_size(self) -> bool:
        """Whether it holds a size that varies, and so is another need at run time."""
        return any(varies([*need.shapes, *need.views, *need.strides, *need.offset_limits]) for need in self.options())

    @property
    def converts(self) -> bool:
        """Whether the tensor must get another device or dtype, whatever its layout."""
        return bool(self.devices or self.dtypes)

    @property
    def reads_unstepped_strides(self) -> bool:
        """Whether a kernel with this need may check the stride of an axis that it never steps along: one of size 1."""
        named = self.orders or self.unit_axes or self.distinct_axes or self.runs or self.strides
        chosen = (need.reads_unstepped_strides for choice in self.choices for need in choice)
        return bool(named or self.sole_unit_stride or self.stride_alignment > 1 or any(chosen))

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
            and all(layout.is_evenly_spaced(*run) for run in self.runs)
            and all(layout.span - 1 <= limit for limit in self.offset_limits)
            and all(wanted[axis] == stride for wanted in self.strides for axis, stride in strides.items())
            and all(any(need.is_met_by(layout) for need in choice) for choice in self.choices)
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
        copies = (
            next((_restrided(need, c) for c in need._copies(layout) if need.is_met_by(c)), None)
            for need in self.options()
        )
        if found := min(filter(None, copies), key=lambda copy: (copy.distinct_bytes, copy.span), default=None):
            return found
        if self.offset_limits and math.prod(layout.shape) - 1 > min(self.offset_limits):
            raise UnmeetableError(
                f"No copy helps: it has {math.prod(layout.shape):,} elements, and the kernel's offsets end at "
                f"{min(self.offset_limits):,}. Split the tensor, or use wider offsets in the kernel."
            )
        raise UnmeetableError(
            f"These needs contradict each other: no tensor of shape {layout.shape} with {layout.itemsize}-byte "
            "elements meets them all. Correct the contract, or have the executor's checker decline this shape."
        )

    def _copies(self, layout: Layout) -> Iterator[Layout]:
        """Yield layouts to try, from the nearest to `layout` to the farthest."""
        for wanted in self.strides:
            # Given strides may broadcast only where the values do, and must not overlap otherwise.
            copy = Layout(layout.shape, wanted, layout.itemsize, self.pointer_alignment)
            keeps_values = all(wanted[axis] or not layout.strides[axis] for axis in layout.stepped)
            if keeps_values and not replace(copy, shape=copy.distinct_shape).overlaps_itself():
                yield copy
        packed = self.dense or self.orders
        axes = tuple(range(len(layout.shape)))
        broadcast = {axis for axis in layout.stepped if not layout.strides[axis]} - self.unit_axes - self.distinct_axes
        for kept in (set[int](),) if packed or self.non_overlapping else (broadcast, set()):
            shape = tuple(1 if axis in kept else size for axis, size in enumerate(layout.shape))
            moved = [(*(a for a in layout.order if a != inner), inner) for inner in reversed(layout.order)]
            rotated = [(*axes[start:], *axes[:start]) for start in range(len(axes) or 1)]
            for order in () if self.strides else sorted(self.orders) or [*moved, *rotated]:
                strides = dense_strides(shape, order, 1 if packed else self._pitch(layout))
                strides = tuple(0 if axis in kept else stride for axis, stride in enumerate(strides))
                yield Layout(layout.shape, strides, layout.itemsize, self.pointer_alignment)

    def restride(self, layout: Layout) -> Strides:
        """Return strides that address the same elements, and pass even a check of the axes that address nothing."""
        if self.strides:
            return min(self.strides)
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
        for first, last in sorted(self.runs):  # A kernel may take any of a run's strides for that of the whole.
            if stepped := [axis for axis in layout.stepped if first <= axis <= last]:
                for axis in set(range(first, last + 1)) - self.unit_axes:
                    strides[axis] = layout.strides[stepped[-1]] * math.prod(layout.shape[axis + 1 : last + 1])
        return tuple(strides)

    def _pitch(self, layout: Layout) -> int:
        return max(self.stride_alignment // layout.itemsize, 1)


def _restrided(need: Need, layout: Layout) -> Layout:
    return replace(layout, strides=need.restride(layout))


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
    if not (need.converts or need.new_memory):
        views = [_restrided(option, source) for option in need.options() if option.is_met_by(source)]
        if views:
            return None if layout in views else Repair("view", views[0])
    if need.never_copy:
        raise UnmeetableError(
            "That takes a copy, and the contract lists it in `never_copy`. Allocate it in the form that is needed."
        )
    if need.converts:
        if len(need.devices) > 1:
            raise UnmeetableError(f"It cannot be on each of {sorted(need.devices)}. Correct the contract.")
        if len(need.dtypes) > 1:
            raise UnmeetableError(f"It cannot be each of {sorted(dict(need.dtypes))}. Correct the contract.")
        dtype, itemsize = min(need.dtypes, default=(None, source.itemsize))
        converted = need.copy_of(replace(source, itemsize=itemsize))
        return Repair(
            "transfer" if need.devices else "cast", converted, min(need.devices, default=None), dtype, need.pinned
        )
    target = need.copy_of(source)
    for other in later:
        if other.shapes == need.shapes and not other.converts and not other.is_met_by(source):
            try:
                target = (need & other).copy_of(source)
            except UnmeetableError:
                continue
            need &= other
    return Repair("copy", target, pinned=need.pinned)
