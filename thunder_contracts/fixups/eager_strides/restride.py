"""Copy the tensors that do not lie as they would in eager."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from thunder_contracts.contracts.requirements import as_in_eager
from thunder_contracts.fixups.copy import ALLOCATOR_ALIGNMENT, allocate, fill, layout_of
from thunder_contracts.fixups.eager_strides.prediction import Expected
from thunder_contracts.ir.strides import Layout, dense_strides, round_up
from thunder_contracts.report.record import Site


def restride(
    sites: Sequence[Site], tensors: Sequence[Any], expected: Sequence[Expected | None], exact: bool
) -> list[Any]:
    """Return `tensors`, with the `exact` strides that are expected, or else with strides that allow the same views.

    Tensors that share memory in eager are copied together, so that they share it here too.
    """
    results = list(tensors)
    for site in sites:
        site.latest = None
    known = {i: e for i, e in enumerate(expected) if e and isinstance(tensors[i], torch.Tensor)}
    for index, wanted in known.items():
        alone = exact or wanted.memory is None
        group = {index: wanted} if alone else {i: e for i, e in known.items() if e.memory == wanted.memory}
        is_shared = all(tensors[i].untyped_storage() is tensors[index].untyped_storage() for i in group)
        if results[index] is not tensors[index] or (is_shared and _will_do(tensors[index], wanted.layout, exact)):
            continue
        layouts = {i: e.layout if exact or len(group) > 1 else _without_gaps(e.layout) for i, e in group.items()}
        due = (sites[i].fixup(as_in_eager, "copy", layouts[i].distinct_bytes, layout_of(tensors[i])) for i in group)
        if all([sites[i].note(fixup) for i, fixup in zip(group, due)]):  # noqa: C419
            copies = _sharing(group, tensors) if len(group) > 1 else [allocate(layouts[index], tensors[index])]
            for i, copy in zip(group, copies):
                with sites[i].profiled("copy"):
                    fill(copy, layouts[i], tensors[i])
                results[i] = copy
    return results


def _will_do(tensor: torch.Tensor, wanted: Layout, exact: bool) -> bool:
    if tensor.stride() == wanted.strides or tensor.shape != wanted.shape:
        return True
    found = layout_of(tensor)
    same = all(found.strides[axis] == wanted.strides[axis] for axis in found.stepped)
    return same or (not exact and found.is_dense_in(wanted.order))


def _without_gaps(layout: Layout) -> Layout:
    strides = dense_strides(layout.distinct_shape, layout.order)
    return replace(layout, strides=tuple(new if old else 0 for new, old in zip(strides, layout.strides)))


def _sharing(group: dict[int, Expected], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    start = min(e.offset for e in group.values()) // ALLOCATOR_ALIGNMENT * ALLOCATOR_ALIGNMENT
    end = max(e.offset + e.layout.span * e.layout.itemsize for e in group.values())
    first = tensors[min(group)]
    base = first.new_empty(round_up(end - start, ALLOCATOR_ALIGNMENT) // first.itemsize)
    # As views, they keep autograd's checks on in-place updates.
    bases = (base if tensors[i].dtype == base.dtype else base.view(tensors[i].dtype) for i in group)
    return [
        typed.as_strided(layout.shape, layout.strides, (offset - start) // layout.itemsize)
        for typed, (layout, _, offset) in zip(bases, group.values())
    ]
