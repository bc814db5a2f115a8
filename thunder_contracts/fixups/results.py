"""What runs around a repaired call, so that its effects are those of a call on the original tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from thunder_contracts.contracts.requirements import NOTHING, Requirement
from thunder_contracts.errors import ContractError
from thunder_contracts.fixups.copy import is_copy, layout_of, overlap
from thunder_contracts.ir.strides import transplant
from thunder_contracts.plan.call import Call
from thunder_contracts.report.record import RESULT, Site


def write_back(site: Site, guarded: Site, original: Any, repaired: Any) -> None:
    """Copy a write back to the original tensor, if the guard at `guarded` copied that."""
    site.latest = None
    # Where `writes` is decided at run time, every argument comes here. The guard has refused any write into overlap.
    if is_copy(repaired, original) and not layout_of(original).overlaps_itself() and repaired.shape == original.shape:
        with site.profiled("write_back"):
            original.copy_(repaired)
        copied = guarded.latest or site.fixup(NOTHING, "copy", 0, layout_of(original))  # Another thread may reset it.
        site.tally(replace(copied, kind="write_back", bytes=original.nbytes))


def await_kernel(original: Any, repaired: Any) -> None:
    """Wait for a kernel that may be using a pinned copy. The allocator cannot know, and would hand it out again."""
    if isinstance(repaired, torch.Tensor) and is_copy(repaired, original) and repaired.is_pinned():
        torch.cuda.current_stream().synchronize()


def note_write_back(site: Site, guarded: Site, original: Any) -> None:
    """Record, in audit mode, the write-back that would follow a copy."""
    due = guarded.latest
    site.tally(replace(due, kind="write_back", bytes=original.nbytes) if due and due.bytes else None)


def relink(call: Call, slots: Sequence[int], required: bool, output: Any, *pairs: Any) -> Any:
    """Return `output`, or if it is a view of a copy, the same view of that copy's original.

    `pairs` holds the original and the repaired tensor of each of `slots` in turn.
    """
    for slot, original, copy in zip(slots, pairs[::2], pairs[1::2]):
        if not isinstance(output, torch.Tensor) or not is_copy(copy, original):
            continue
        if output.untyped_storage() is not copy.untyped_storage():
            continue
        if output.dtype == copy.dtype and output.is_set_to(copy) and output.shape == original.shape:
            return original
        offset = output.storage_offset() - copy.storage_offset()
        view = transplant(layout_of(output), offset, layout_of(copy), layout_of(original.expand(copy.shape)))
        if view is not None and copy.dtype == original.dtype:
            return original.view(output.dtype).as_strided(output.shape, view[0], original.storage_offset() + view[1])
        if required:
            raise ContractError(
                f"{call} needed a copy of `{call.labels[slot]}`, which has {layout_of(original)}, and "
                f"returned a view of that copy with {layout_of(output)}. The original has no such view, so a later "
                "write to one would not reach the other. Make the argument contiguous first, or clone the result."
            )
    return output


def snapshot(site: Site, count: int, *tensors: Any) -> list[Any]:
    """Given `count` tensors about to be written, and then saved ones, return the latter, cloned where they overlap."""
    targets = [tensor for tensor in tensors[:count] if isinstance(tensor, torch.Tensor)]
    saved = tensors[count:]

    def clone(tensor: torch.Tensor) -> torch.Tensor:
        with site.profiled("snapshot"):
            return tensor.clone()

    kept = [clone(t) if isinstance(t, torch.Tensor) and any(overlap(t, o) for o in targets) else t for t in saved]
    size = sum(new.nbytes for new, old in zip(kept, saved) if new is not old)
    site.latest = None
    if size:
        site.note(site.fixup(NOTHING, "snapshot", size, layout_of(targets[0])))
    return kept


def unshare(site: Site, tensor: torch.Tensor) -> torch.Tensor:
    site.note(site.fixup(NOTHING, "unshare", tensor.nbytes, layout_of(tensor)))
    with site.profiled("unshare"):
        return tensor.clone()


def choose_saved(*pairs: Any) -> list[Any]:
    """Return what to save for backward, given each saved tensor and its repair in turn.

    Copies replace their originals only if that frees the originals' memory, and they are no larger than it.
    """
    chosen = list(pairs[::2])
    by_storage = defaultdict(list)
    for position, original in enumerate(chosen):
        if isinstance(original, torch.Tensor):
            by_storage[original.untyped_storage()].append(position)
    for storage, positions in by_storage.items():
        copies = {position: pairs[2 * position + 1] for position in positions}
        if (
            all(is_copy(copy, chosen[position]) for position, copy in copies.items())
            and sum(copy.untyped_storage().nbytes() for copy in copies.values()) <= storage.nbytes()
        ):
            for position, copy in copies.items():
                chosen[position] = copy
    return chosen


def restore_device(site: Site, requirement: Requirement, device: str, output: Any) -> Any:
    """Return `output` on the device that the trace gives it, though the operator ran on another."""
    site.latest = None
    if not isinstance(output, torch.Tensor) or output.device == torch.device(device):
        return output
    site.note(replace(site.fixup(requirement, "transfer", output.nbytes, layout_of(output)), argument=RESULT))
    with site.profiled("transfer"):
        return output.to(device)


def restore_dtype(site: Site, requirement: Requirement, dtype: torch.dtype, output: Any) -> Any:
    """Return `output` in the dtype that the trace gives it, though the operator got a cast argument."""
    site.latest = None
    if not isinstance(output, torch.Tensor) or output.dtype == dtype:
        return output
    size = output.numel() * dtype.itemsize
    site.note(replace(site.fixup(requirement, "cast", size, layout_of(output)), argument=RESULT))
    with site.profiled("cast"):
        return output.to(dtype)


def sum_to(gradient: Any, original: Any, expanded: Any) -> Any:
    """Undo, on a gradient, the expansion of the tensor that it belongs to."""
    if gradient is None or original is None or not original.shape != expanded.shape == gradient.shape:
        return gradient
    return gradient.sum_to_size(original.shape)


def announce(*targets: torch.Tensor) -> None:
    torch.autograd.graph.increment_version(targets)


def convert(site: Site, wanted: Requirement, function: Callable[..., Any], tensor: torch.Tensor, *options: Any) -> Any:
    """Run an operator whose first result is a copy of `tensor`, and report that. No layout would spare it."""
    with site.profiled("cast"):
        results = function(tensor, *options)
    copy = results if isinstance(results, torch.Tensor) else results[0]
    site.tally(site.fixup(wanted, "cast", layout_of(copy).distinct_bytes, layout_of(tensor)))
    return results
