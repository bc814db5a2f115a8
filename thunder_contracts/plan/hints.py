"""What to change in a model so that a fix-up is no longer needed."""

from __future__ import annotations

from thunder_contracts.contracts.need import Need
from thunder_contracts.ir.strides import Layout

INCOMING_GRADIENT = "incoming gradient"
"""The producer of a tensor that autograd hands to backward."""
SAVED = "saved by forward"


def hint_for(need: Need, found: Layout, kind: str, producer: str, order_hint: str | None) -> str | None:
    """Return advice for a tensor that has `found` and was repaired to meet `need`, or None if there is none."""
    if kind == "transfer":
        return "Create the tensor on the device that needs it, or move it there once."
    if kind == "cast":
        return "Create the tensor in the dtype that the operator needs, or cast it once."
    if kind != "copy":
        return None
    if need.pinned and need.new_memory:
        return "Allocate it with `pin_memory=True`."
    if need.new_memory:
        return None
    strides = {axis: found.strides[axis] for axis in found.stepped}
    if order_hint and need.orders:
        return order_hint
    if any(strides.get(axis, 1) > 1 for axis in need.unit_axes):
        return "Keep that axis innermost: split a projection into blocks, not interleaved channels."
    if 0 in strides.values() and (need.dense or need.orders or need.distinct_axes or need.non_overlapping):
        return "The tensor is broadcast. If it is the same on each call, materialise it once, outside the function."
    if need.orders and not all(map(found.is_dense_in, need.orders)):
        if producer == "input":
            order = min(need.orders)
            plainly = ", as `contiguous()` does" if list(order) == sorted(order) else ""
            return f"Store the input with its axes in the order {order}, and no gaps{plainly}."
        return (
            None
            if producer in (INCOMING_GRADIENT, SAVED)
            else "Permute or slice after the operator rather than before."
        )
    if any(stride != 1 and stride * found.itemsize % need.stride_alignment for stride in strides.values()):
        return f"Make each row a multiple of {need.stride_alignment // found.itemsize} elements."
    if found.alignment < need.pointer_alignment:
        return f"Start the slice at a multiple of {need.pointer_alignment // found.itemsize} elements."
    return None
