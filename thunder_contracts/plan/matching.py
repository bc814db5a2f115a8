"""Find the strides that several tensors can share at the least cost."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import and_

from thunder_contracts.contracts.need import Need, UnmeetableError, cheapest_repair
from thunder_contracts.ir.strides import Layout, Strides


def common_strides(needs: Sequence[Need], layouts: Sequence[Layout]) -> Strides:
    """Return the strides that take the fewest bytes of copies. Of equals, the earlier tensor keeps its own.

    Raises:
        UnmeetableError: If no strides suit them all.
    """
    layouts = [need.expand(layout) for need, layout in zip(needs, layouts)]
    if len({len(layout.shape) for layout in layouts}) > 1:
        raise UnmeetableError(f"The shapes {[layout.shape for layout in layouts]} cannot have the same strides.")
    candidates = [(repair.layout if (repair := cheapest_repair(*pair)) else pair[1]) for pair in zip(needs, layouts)]
    with suppress(UnmeetableError):  # If none of theirs will do, all go into a layout that holds the largest sizes.
        everything = replace(reduce(and_, needs), non_overlapping=True)
        largest = tuple(map(max, zip(*(layout.shape for layout in layouts))))
        candidates.append(replace(everything, shapes=frozenset()).copy_of(replace(layouts[0], shape=largest)))
    costs, failure = {}, UnmeetableError()
    for strides in (candidate.strides for candidate in candidates):
        try:
            repairs = [
                cheapest_repair(need & Need(strides=frozenset({strides})), it) for need, it in zip(needs, layouts)
            ]
        except UnmeetableError as reason:
            failure = reason
        else:
            costs[strides] = sum(repair.bytes for repair in repairs if repair)
    if not costs:
        raise failure
    return min(costs, key=costs.__getitem__)
