"""Group the bound symbols of one pass into regions.

A region takes all that is fusible between two calls that are not, so calls keep their order. Its results are what it
computes. A view of one is taken after it by torch, where the planner can follow it, and again in each later region.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts.ir.liveness import needed_for
from thunder_contracts.ir.proxies import static_bytes, tensors_in
from thunder_contracts.kernels.fusion import claims
from thunder_contracts.kernels.fusion.dataflow import Dataflow, is_copy_into
from thunder_contracts.plan import costs

Fuse = Callable[[list[BoundSymbol], list[Proxy]], BoundSymbol]
"""Makes one fusion of a region's bound symbols and results."""


@dataclass
class Run:
    """The bound symbols of a region, and those that wait until it has run: views and writes."""

    body: list[BoundSymbol] = field(default_factory=list)
    after: list[BoundSymbol] = field(default_factory=list)
    repeated: set[str] = field(default_factory=set)
    """What the body computes for itself, though a bound symbol outside it has the same name."""


def runs_of(
    bsyms: Sequence[BoundSymbol], flow: Dataflow, recomputed: Mapping[str, BoundSymbol]
) -> list[Run | BoundSymbol]:
    """Return `bsyms` in runs. `recomputed` has the bound symbols of an earlier pass that a region should repeat."""
    grouping = _Grouping(flow, recomputed)
    for bsym in bsyms:
        grouping.add(bsym)
    return grouping.finished()


class _Grouping:
    def __init__(self, flow: Dataflow, recomputed: Mapping[str, BoundSymbol]) -> None:
        self._flow, self._recomputed = flow, recomputed
        self._items: list[Run | BoundSymbol] = []
        self._free: dict[str, BoundSymbol] = {}
        """The bound symbols that a region repeats rather than read their results."""
        self._begin()

    def _begin(self) -> None:
        self._run = Run()
        self._inside: set[str] = set()
        self._waiting: dict[str, BoundSymbol] = {}
        self._overwritten: set[str] = set()
        """What a write that waits will change."""

    def finished(self) -> list[Run | BoundSymbol]:
        self._items.append(self._run)
        self._begin()
        return self._items

    def add(self, bsym: BoundSymbol) -> None:
        if any(self._flow.root(tensor).name in self._overwritten for tensor in tensors_in(bsym.flat_args)):
            self.finished()
        if can_wait := self._flow.updates_an_input(bsym):
            self._overwritten.update(self._flow.root(tensor).name for tensor in tensors_in((bsym.args[1], bsym.output)))
        is_fusible = self._flow.is_fusible(bsym)
        if is_fusible and claims.is_free(bsym) and self._flow.may_be_repeated(bsym):
            self._free.update((output.name, bsym) for output in bsym.flat_proxy_outs)
        if self._flow.is_view(bsym) or can_wait:
            self._run.after.append(bsym)
            self._waiting.update((output.name, bsym) for output in bsym.flat_proxy_outs)
        elif is_fusible and _is_large_product(bsym):
            self.finished()
            self._take(bsym)
            self.finished()
        elif is_fusible:
            self._take(bsym)
        else:
            self.finished()
            self._items.append(bsym)

    def _take(self, bsym: BoundSymbol) -> None:
        """Add `bsym` to the region, after the earlier bound symbols that it repeats for it."""
        stack = [bsym]
        while stack:
            lacking = (arg.name for arg in stack[-1].flat_proxy_args if arg.name not in self._inside)
            if earlier := next(filter(None, map(self._to_repeat, lacking)), None):
                stack.append(earlier)
                continue
            taken = stack.pop()
            names = {output.name for output in taken.flat_proxy_outs}
            self._inside |= names
            self._run.repeated |= names if stack else set()
            self._run.body.append(taken)

    def _to_repeat(self, name: str) -> BoundSymbol | None:
        return self._waiting.get(name) or self._free.get(name) or self._recomputed.get(name)


def _is_large_product(bsym: BoundSymbol) -> bool:
    """Return whether `bsym` is a product of large tensors, and so gets a region to itself.

    A region holds its arguments, and joins a CUDA graph, as a whole.
    """
    is_large = any(static_bytes(t) >= costs.TOO_LARGE_TO_COPY for t in tensors_in((bsym.flat_args, bsym.output)))
    return is_large and not claims.PRODUCTS.isdisjoint(claims.kinds_of(bsym))


def fused(items: Sequence[Run | BoundSymbol], wanted: set[str], fuse: Fuse) -> list[BoundSymbol]:
    """Return the bound symbols that run `items`. `wanted` names what is read after them, and gains what they read."""

    def backwards() -> Iterator[BoundSymbol]:
        for item in reversed(items):
            for bsym in reversed(item.after) if isinstance(item, Run) else [item]:
                is_pure = isinstance(item, Run) and not is_copy_into(bsym)
                if not is_pure or any(output.name in wanted for output in bsym.flat_proxy_outs):
                    yield bsym
            if isinstance(item, Run):
                made = (output for bsym in item.body for output in bsym.flat_proxy_outs)
                if results := [output for output in made if output.name in wanted and output.name not in item.repeated]:
                    yield fuse(needed_for(item.body, {result.name for result in results}), results)

    bsyms = []
    for bsym in backwards():
        if bsym.sym.id is not PrimIDs.GET_GRAD:  # Its argument says whose gradient is meant, and is not read.
            wanted.update(arg.name for arg in bsym.flat_proxy_args)
        bsyms.append(bsym)
    return bsyms[::-1]
