"""The backwards of compiled functions that are still to run, and what a fusion's write means for them.

Thunder and torch.compile have one backward for all of a function's results, and autograd refuses it if any saved tensor
has changed. So it would refuse programs that eager runs, where it was saved for a gradient that nobody asks for.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_contracts._compat import torch as _torch
from thunder_contracts.record import Site
from thunder_contracts.requirements import NOTHING
from thunder_contracts.runtime.copy import is_ordinary, layout_of

_nodes: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""Autograd checks no version of what hooks have packed, so such a node need not be here."""

_torch.on_compiled_backward(lambda node: _nodes.__setitem__(id(node), node))


def announce_write(sites: Sequence[Site], *targets: Tensor) -> None:
    """Tell autograd that `targets` change, as an in-place operator does. A pending backward gets a copy."""
    sizes = dict.fromkeys(sites, 0)
    if _nodes:
        written = {target.untyped_storage(): site for site, target in zip(sites, targets) if is_ordinary(target)}
        for node, position, tensor in _saved_tensors():
            if site := written.get(tensor.untyped_storage()):
                with site.profiled("snapshot"):
                    # A backward may have been compiled for these strides.
                    memory = tensor.detach().as_strided([layout_of(tensor).span], [1]).clone()
                    _torch.replace_saved(node, position, memory.as_strided(tensor.shape, tensor.stride()))
                sizes[site] += memory.nbytes
    for (site, size), target in zip(sizes.items(), targets):
        site.tally(site.fixup(NOTHING, "snapshot", size, layout_of(target)) if size else None)
    torch.autograd.graph.increment_version(targets)


def _saved_tensors() -> Iterator[tuple[Any, int, Tensor]]:
    for node in filter(None, (reference() for reference in _nodes.valuerefs())):
        try:
            saved = node.saved_tensors
        except RuntimeError:  # It has run, or an earlier write has changed what it saved and it will say so.
            _nodes.pop(id(node), None)
        else:
            yield from ((node, position, tensor) for position, tensor in enumerate(saved) if is_ordinary(tensor))
