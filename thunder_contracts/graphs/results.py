"""A graph's results, sorted by how a replay hands them out: as a view of an argument, in place, or as a copy."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from thunder_contracts._compat import torch as _torch
from thunder_contracts.graphs.buffers import Copier, View, extent, is_resident, moved_to, whole_of
from thunder_contracts.graphs.sharing import GraphOutputs


class Sources:
    """The inputs of a capture, noted without a hold on them. A result may get the address of one that was freed."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._tensors: weakref.WeakKeyDictionary[torch.UntypedStorage, list[tuple[int, weakref.ref[Tensor], range]]]
        self._tensors = weakref.WeakKeyDictionary()
        for position, tensor in enumerate(inputs):
            if is_resident(tensor):
                addresses = range(tensor.data_ptr(), tensor.data_ptr() + extent(tensor))
                self._tensors.setdefault(tensor.untyped_storage(), []).append(
                    (position, weakref.ref(tensor), addresses)
                )

    def find(self, result: Tensor) -> tuple[int, View | None] | None:
        """Return the position of the input that `result` is a view of, and that view unless it is the input itself."""
        if not (candidates := self._tensors.get(result.untyped_storage())):
            return None
        position, tensor, addresses = max(candidates, key=lambda c: (c[1]() is result, result.data_ptr() in c[2]))
        return position, None if tensor() is result else View(result, addresses.start)


class Results:
    """What a replay returns.

    Args:
        results: What the capture returned.
        sources: Its inputs.
        escaping: The positions of results that are copied out.
        is_pooled: Whether an address is in the graph's pool. A kernel may also return a tensor that it had before.
        graph: It keeps the pool reserved, so each result that is handed out keeps it alive.
    """

    def __init__(
        self,
        results: Sequence[Any],
        sources: Sources,
        escaping: frozenset[int],
        is_pooled: Callable[[int], bool],
        graph: object,
    ) -> None:
        self._values = [None if isinstance(result, Tensor) else result for result in results]
        self._views: list[tuple[int, int, View | None]] = []
        self._dataless: dict[int, Tensor] = {}
        self._uncopied: dict[int, Tensor] = {}
        self._wholes: list[Tensor] = []
        self._copy_views: list[tuple[int, int, View | None]] = []
        own: dict[torch.UntypedStorage, dict[int, Tensor]] = defaultdict(dict)
        for position, result in enumerate(results):
            if is_resident(result) and (source := sources.find(result)):
                self._views.append((position, *source))
            elif is_resident(result):
                own[result.untyped_storage()][position] = result
            elif isinstance(result, Tensor):
                self._dataless[position] = torch.empty_like(result) if result.is_cuda else result
        storages, owners = [], {}
        for owner, tensors in own.items():
            storage = _torch.unowned(owner, keeping=graph if is_pooled(owner.data_ptr()) else owner)
            if escaping.isdisjoint(tensors):
                self._add_uncopied(storage, tensors)
                storages.append(storage)
                owners[owner.data_ptr()] = owner
            else:
                self._add_copied(storage, tensors)
        self._copier = Copier(self._wholes)
        self._blanks = [(tuple(whole.shape), whole.stride(), whole.dtype) for whole in self._wholes]
        self._device = self._wholes[0].get_device() if self._wholes else -1
        self.outputs = GraphOutputs(storages, owners)

    def _add_uncopied(self, storage: torch.UntypedStorage, tensors: dict[int, Tensor]) -> None:
        base = moved_to(storage, next(iter(tensors.values())))
        self._uncopied.update((p, View(tensor, base.data_ptr()).of(base)) for p, tensor in tensors.items())

    def _add_copied(self, storage: torch.UntypedStorage, tensors: dict[int, Tensor]) -> None:
        whole = whole_of(list(tensors.values()))
        for position, tensor in tensors.items():
            self._copy_views.append(
                (position, len(self._wholes), None if tensor is whole else View(tensor, whole.data_ptr()))
            )
        self._wholes.append(moved_to(storage, whole))

    def hand_out(self, args: Sequence[Any]) -> list[Any]:
        results = self._values.copy()
        for position, tensor in self._dataless.items():
            results[position] = tensor.clone()
        for position, tensor in self._uncopied.items():
            results[position] = tensor.detach()
        with _torch.device_guard(self._device):
            copies = list(starmap(_torch.empty_on_current_gpu, self._blanks))
        self._copier.write(copies)
        for bases, views in ((args, self._views), (copies, self._copy_views)):
            for position, index, view in views:
                results[position] = view.of(bases[index]) if view else bases[index]
        return results
