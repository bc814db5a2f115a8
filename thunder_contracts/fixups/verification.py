"""Compare what a kernel did with what its contract promises."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_iter

from thunder_contracts.fixups.observation import Seen
from thunder_contracts.ir.strides import Layout
from thunder_contracts.plan.call import Call


def broken_promise(call: Call, results: Sequence[Seen | None], changed: Collection[int]) -> str | None:
    """Return how the contract of `call` is untrue, or None.

    Args:
        call: The call.
        results: One entry for each leaf of what the kernel returned.
        changed: The slots of the arguments whose values changed.
    """
    for slot in sorted(set(changed) - call.changed):
        return f"it changed `{call.labels[slot]}`, which `writes` does not name"
    outputs = [seen for leaf, seen in zip(tree_iter(call.bsym.output), results) if isinstance(leaf, TensorProxy)]
    for index, (promise, seen) in enumerate(zip(call.promises, outputs)):
        if seen is None or 0 in seen.shape:
            continue
        alignment = math.gcd(seen.address, promise.need.widest_alignment)
        layout = Layout(seen.shape, seen.strides, seen.itemsize, alignment)
        lies = f"output {index} is not {promise.given}, as `gives` says:"
        if not promise.given.has("alias_of") and not promise.same_tensor:
            for slot in sorted(set(seen.shares_with) - set(promise.aliases) - call.destroyed):
                return f"{lies} it shares memory with `{call.labels[slot]}`"
        if not set(promise.strides_of) <= set(seen.strides_of):
            return f"{lies} it has {layout}"
        if promise.need.pinned and not seen.is_pinned:
            return f"{lies} it is not pinned"
        if promise.surely_aliases and promise.aliases[0] not in seen.shares_with:
            return f"{lies} it does not share that argument's memory"
        if not promise.need.is_met_by(layout):
            return f"{lies} it has {layout}, at an address that is a multiple of {math.gcd(seen.address, 256)}"
    return None
