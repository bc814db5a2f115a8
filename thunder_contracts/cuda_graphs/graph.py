"""One captured graph, and how tensors get into and out of it with eager's meaning."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from thunder_contracts._compat import torch as _torch
from thunder_contracts.cuda_graphs.buffers import (
    Copier,
    View,
    distinct,
    extent,
    is_resident,
    like,
    memory_of,
    overlaps,
    stand_ins,
    whole_of,
)
from thunder_contracts.cuda_graphs.pool import Pool


@dataclass(frozen=True)
class Boundary:
    """What the trace says about a region's arguments and results, by position."""

    device: str
    written: frozenset[int]
    escaping: frozenset[int]
    """Results that the user may keep. They are copied out, because no graph could replay over them meanwhile."""
    alignment: int
    """The widest pointer alignment that any contract asks for."""
    verify: bool
    """Whether to compare each graph's first replay with a plain run."""


class Graph:
    """Arguments in `fixed` are used where they lie, and must come at the same address again. Others are copied in."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], fixed: Collection[int], boundary: Boundary, pool: Pool
    ) -> None:
        self.pool = pool
        self.pooled = {position for position in fixed if memory_of(args[position]) in pool.output_addresses}
        self._written = [position for position in boundary.written if is_resident(args[position])]
        self._alignment = boundary.alignment
        self._is_tensor = [isinstance(arg, Tensor) for arg in args]
        self._is_value = [not is_tensor for is_tensor in self._is_tensor]
        self._is_fixed = [position in fixed for position in range(len(args))]
        self._is_loose = [is_resident(arg) and position not in fixed for position, arg in enumerate(args)]
        self._extents = [extent(arg) for kind in (self._is_loose, self._is_fixed) for arg in compress(args, kind)]
        self._has_layouts = _torch.layout_checker(list(compress(args, self._is_tensor)))
        self._placement = self._placement_of(args)

        inputs = stand_ins(args, fixed, boundary.alignment)
        self._buffers = {p: distinct(inputs[p]) for p, arg in enumerate(args) if inputs[p] is not arg}
        self._fill = Copier(list(self._buffers.values()))
        versions = [_torch.version_of(inputs[position]) for position in self._written]
        graph, results = pool.capture(lambda: function(*inputs))
        # A replay tells autograd of exactly those writes that a plain run would.
        self._announced = [p for p, old in zip(self._written, versions) if _torch.version_of(inputs[p]) != old]
        self._results = _Results(results, inputs, boundary.escaping)
        self.outputs = pool.add(graph, self._results.uncopied_memory())

    def fits(self, args: Sequence[Any]) -> bool:
        """Return whether a replay on `args` does what a plain run would."""
        return self._has_layouts(*compress(args, self._is_tensor)) and self._placement_of(args) == self._placement

    def _placement_of(self, args: Sequence[Any]) -> object:
        """Return what the graph bakes in besides layouts: values, fixed addresses, and how the other tensors lie."""
        fixed = list(map(Tensor.data_ptr, compress(args, self._is_fixed)))
        loose = list(map(Tensor.data_ptr, compress(args, self._is_loose)))
        # A write to a buffer would not reach a fixed tensor that overlaps its source, nor the reverse.
        ranges = list(zip([*loose, *fixed] if self._written and loose else loose, self._extents))
        lie = [address % self._alignment for address in loose], overlaps(ranges)
        # 1, 1.0 and True compare equal, and so do 0.0 and -0.0, but their reprs do not.
        return fixed, lie, list(map(repr, compress(args, self._is_value)))

    def replay(self, args: Sequence[Any]) -> list[Any]:
        sources = {position: like(args[position], buffer) for position, buffer in self._buffers.items()}
        self._fill.read(list(sources.values()))
        self.pool.replay(self.outputs)
        for position in self._written:
            if position in sources:
                sources[position].data.copy_(self._buffers[position])
        if self._announced:
            torch.autograd.graph.increment_version([args[position] for position in self._announced])
        return self._results.hand_out(args)


class _Results:
    """A graph's results, sorted by how a replay hands them out: as a view of an argument, in place, or as a copy."""

    def __init__(self, results: Sequence[Any], inputs: Sequence[Any], escaping: frozenset[int]) -> None:
        self._values = [None if isinstance(result, Tensor) else result for result in results]
        self._views: list[tuple[int, int, View]] = []
        self._dataless: dict[int, Tensor] = {}
        sources = {memory_of(tensor): p for p, tensor in enumerate(inputs) if is_resident(tensor)}
        identical = {id(tensor): p for p, tensor in enumerate(inputs)}
        own: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for position, result in enumerate(results):
            if is_resident(result) and memory_of(result) in sources:
                source = identical.get(id(result), sources[memory_of(result)])
                self._views.append((position, source, View(result, inputs[source])))
            elif is_resident(result):
                own[memory_of(result)][position] = result
            elif isinstance(result, Tensor):
                self._dataless[position] = result
        copied = [tensors for tensors in own.values() if not escaping.isdisjoint(tensors)]
        self._uncopied = {p: t for tensors in own.values() if escaping.isdisjoint(tensors) for p, t in tensors.items()}
        self._wholes = [whole_of(list(tensors.values())) for tensors in copied]
        self._copier = Copier(self._wholes)
        self._parts = [
            (position, index, View(tensor, self._wholes[index]))
            for index, tensors in enumerate(copied)
            for position, tensor in tensors.items()
        ]

    def uncopied_memory(self) -> list[torch.UntypedStorage]:
        return list({memory_of(tensor): tensor.untyped_storage() for tensor in self._uncopied.values()}.values())

    def hand_out(self, args: Sequence[Any]) -> list[Any]:
        results = self._values.copy()
        for position, tensor in self._dataless.items():
            results[position] = tensor.clone()
        for position, source, view in self._views:
            results[position] = view.of(args[source])
        for position, tensor in self._uncopied.items():
            results[position] = tensor.detach()
        copies = list(map(torch.empty_like, self._wholes))
        self._copier.write(copies)
        for position, index, part in self._parts:
            results[position] = part.of(copies[index])
        return results
