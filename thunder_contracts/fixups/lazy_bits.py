"""A conjugate or negative view has other values than its memory does. A kernel that reads memory gets a copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from thunder.core.pytree import tree_flatten, tree_map, tree_unflatten

from thunder_contracts.contracts.requirements import resolved
from thunder_contracts.fixups.copy import allocate, layout_of
from thunder_contracts.fixups.results import relink
from thunder_contracts.fixups.wrapper import Wrapper
from thunder_contracts.plan import messages
from thunder_contracts.report.record import Site

_ALIGNMENT = 256
"""A copy is as well aligned as its original, up to this, so that it meets every need that the original met."""


class Resolving(Wrapper):
    """Runs `kernel` on plain tensors. It has a site for each argument that may have a lazy bit.

    Args:
        kernel: What to run.
        sites: Each site, with the position of its tensor among the leaves of the arguments.
        is_flat: Whether the arguments are their own leaves.
    """

    def __init__(self, kernel: Callable[..., Any], sites: Sequence[tuple[int, Site]], is_flat: bool) -> None:
        super().__init__(kernel)
        self._sites, self._is_flat = sites, is_flat

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves = args if self._is_flat else tree_flatten((args, kwargs))[0]
        is_lazy = False
        for position, site in self._sites:
            site.latest = None
            is_lazy |= _is_lazy(leaves[position])
        return self._resolved(args, kwargs) if is_lazy else self._kernel(*args, **kwargs)

    def _resolved(self, args: Any, kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        copies = {}
        for position, site in self._sites:
            if _is_lazy(original := leaves[position]):
                layout = layout_of(original, _ALIGNMENT)
                if site.slot in site.call.never_copied:
                    reason = "That takes a copy, and the contract lists it in `never_copy`."
                    site.refuse(messages.unmeetable(site.call.arguments, site.slot, resolved, layout, reason), layout)
                elif site.note(site.fixup(resolved, "copy", layout.distinct_bytes, layout)):
                    with site.profiled("copy"):
                        leaves[position] = _plain_copy(original)
                    copies[site] = original, leaves[position]
        args, kwargs = tree_unflatten(leaves, structure)
        result = self._kernel(*args, **kwargs)
        for site, (original, copy) in copies.items():
            if site.slot in site.call.written:
                original.copy_(copy)
            result = tree_map(lambda out: relink(site.call, [site.slot], False, out, original, copy), result)  # noqa: B023
        return result


def _is_lazy(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_neg() or value.is_conj())


def _plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    layout = layout_of(tensor, _ALIGNMENT)
    copy = allocate(layout, tensor)
    copy.as_strided((layout.span,), (1,)).copy_(tensor.as_strided((layout.span,), (1,)))
    return copy
