"""One captured graph, and how tensors get into and out of it with eager's meaning."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from thunder_contracts._compat import torch as _torch
from thunder_contracts.fixups.keep_alive import kept_alive
from thunder_contracts.graphs.buffers import (
    Copier,
    distinct,
    extent,
    is_resident,
    like,
    memory_of,
    moved_to,
    overlaps,
    stand_ins,
    unowned,
)
from thunder_contracts.graphs.pool import Pool
from thunder_contracts.graphs.results import Results, Sources
from thunder_contracts.graphs.sharing import GraphOutputs


@dataclass(frozen=True)
class Boundary:
    """What the trace says about a region's arguments and results, by position."""

    device: str
    parameter: int | None
    """The first argument that is a parameter. Its address tells apart the layers that share one compiled function."""
    written: frozenset[int]
    escaping: frozenset[int]
    """Results that the user may keep. They are copied out, because no graph could replay over them meanwhile."""
    alignment: int
    """The widest pointer alignment that any contract asks for."""
    verify: bool
    """Whether to compare each graph's first replay with a plain run."""
    reuses_saved: bool
    """Whether a call writes over a saved tensor unless autograd keeps that. A graph bakes in which it was."""


class Graph:
    """One capture of a region.

    Args:
        function: Runs the region. It takes its arguments out of a list, so that it can free them as it goes.
        args: Those of the call that is captured.
        fixed: The positions of arguments that are used where they lie, and must come at the same address again. Others
            are copied in.
        pooled: For each fixed argument that another graph left in its pool, that graph's results.
        boundary: What the trace says about the arguments and results.
        pool: Where the graph's memory comes from.
    """

    def __init__(
        self,
        function: Callable[[list[Any]], Any],
        args: list[Any],
        fixed: Collection[int],
        pooled: Mapping[int, GraphOutputs],
        boundary: Boundary,
        pool: Pool,
    ) -> None:
        self.pool = pool
        self.pooled, self._read = set(pooled), set(pooled.values())
        self._written = [position for position in boundary.written if is_resident(args[position])]
        self._alignment = boundary.alignment
        self._is_tensor = [isinstance(arg, Tensor) for arg in args]
        self._is_value = [not is_tensor for is_tensor in self._is_tensor]
        self._is_fixed = [position in fixed for position in range(len(args))]
        self._is_loose = [is_resident(arg) and position not in fixed for position, arg in enumerate(args)]
        self._extents = [extent(arg) for kind in (self._is_loose, self._is_fixed) for arg in compress(args, kind)]
        self._has_layouts = _torch.layout_checker(list(compress(args, self._is_tensor)))
        self._placement = self._placement_of(args)

        # What backward alone still holds is donated: the graph reuses that memory once it has read it.
        # A comparison would read the arguments again.
        masks = {outputs: [pooled.get(p) is outputs for p in range(len(args))] for outputs in set(pooled.values())}
        self._donated = {o: masks[o] for o in pool.usage.in_use() if o in masks and not boundary.verify}
        given_up = self._given_up(args)
        self._donated = {o: mask for o, mask in self._donated.items() if o.users() == given_up.get(o)}

        with kept_alive() as self.kept:
            self._graph, (results, sources), spared = pool.capture(lambda: self._run(function, args, fixed))
        self._spared = spared - self._donated.keys()
        self._fill = Copier(list(self._buffers.values()))
        self._results = Results(results, sources, boundary.escaping, pool.holds, self._graph)
        pool.usage.add(self._results.outputs)

    def _run(
        self, function: Callable[[list[Any]], Any], args: Sequence[Any], fixed: Collection[int]
    ) -> tuple[Sequence[Any], Sources]:
        """Run the region inside the capture. Buffers are the pool's memory too, and are free again once read."""
        box = [self._inputs(args, fixed)]
        sources = Sources(box[0])
        written = {position: box[0][position] for position in self._written}
        versions = [_torch.version_of(tensor) for tensor in written.values()]
        results = function(box)
        # A replay tells autograd of exactly those writes that a plain run would.
        self._announced = [p for p, old in zip(written, versions) if _torch.version_of(written[p]) != old]
        return results, sources

    def _inputs(self, args: Sequence[Any], fixed: Collection[int]) -> list[Any]:
        inputs = stand_ins(args, fixed, self._alignment)
        self._buffers = {p: distinct(unowned(inputs[p])) for p, arg in enumerate(args) if inputs[p] is not arg}
        for outputs, mask in self._donated.items():
            owners, outputs.owners = outputs.owners, None
            assert owners is not None
            for position in compress(range(len(args)), mask):
                inputs[position] = moved_to(owners[memory_of(args[position])], args[position])
        return inputs

    def _given_up(self, args: list[Any]) -> dict[GraphOutputs, int]:
        """Count the arguments in each donated memory, unless autograd keeps them for another backward.

        Each is first exchanged for an alias. A saved tensor that the user has kept then counts as one more.
        """
        if not self._donated or _torch.keeps_saved_tensors():
            return {}
        for position in self.pooled:
            args[position] = args[position].detach()
        return {outputs: sum(mask) for outputs, mask in self._donated.items()}

    def may_replay(self, args: list[Any]) -> bool:
        """Return whether a replay now would overwrite nothing that is still wanted."""
        self.pool.retire_if_wasteful()
        return not self.pool.is_retired and self.pool.usage.allows(self._spared, self._given_up(args))

    def give_way(self) -> bool:
        """If another capture would do better than this graph, which may not replay, mark it as replaced."""
        self._results.outputs.is_replaced = self.pool.usage.outdates(self._results.outputs, self._spared | self._read)
        return self._results.outputs.is_replaced

    @property
    def is_obsolete(self) -> bool:
        return self.pool.is_retired or any(outputs.is_replaced for outputs in (self._results.outputs, *self._read))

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
        self.pool.usage.hand_out(self._results.outputs)
        self._graph.replay()
        for position in self._written:
            if position in sources:
                sources[position].data.copy_(self._buffers[position])
        if self._announced:
            torch.autograd.graph.increment_version([args[position] for position in self._announced])
        return self._results.hand_out(args)
