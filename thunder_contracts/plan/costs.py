"""Where a copy that only buys speed pays. The rates are those of an H100 in half precision."""

from __future__ import annotations

from thunder_contracts.contracts.need import Need, Repair, UnmeetableError, cheapest_repair
from thunder_contracts.ir.strides import Layout

SECONDS_A_BYTE = 0.5e-12
SMALLEST_COPY = 4 << 20
"""A kernel is through fewer bytes, in any layout, in about the time that it takes to launch a copy."""
TOO_LARGE_TO_COPY = 128 << 20
"""The host launches a call in about the time that these bytes take into or out of a CUDA graph."""
LARGE_CACHED_COPY = 128 << 20
"""After a one-off copy of this many bytes, emptying the allocator's cache is worth its time."""


def repair_for_speed(need: Need, layout: Layout) -> Repair | None:
    """Return the repair that meets a preference, unless the tensor is small or a broadcast would be written out."""
    if layout.distinct_bytes < SMALLEST_COPY:
        return None
    try:
        repair = cheapest_repair(need, layout)
    except UnmeetableError:
        return None
    return repair if repair and repair.bytes <= layout.distinct_bytes else None
