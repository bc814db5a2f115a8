"""Decide, call by call, whether a region of a trace runs plainly, is captured, or is replayed.

Every call runs the region's kernels exactly once. The first call with new layouts or numbers runs plainly and is the
warm-up; the next is captured, which runs nothing, and then replayed.
"""

from __future__ import annotations

import traceback
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import execution as _execution
from thunder_contracts._compat import torch as _torch
from thunder_contracts.errors import ContractError
from thunder_contracts.fixups.copy import ALLOCATOR_ALIGNMENT, is_ordinary
from thunder_contracts.fixups.observation import are_close
from thunder_contracts.graphs.buffers import distinct, extent, is_resident, memory_of, stand_ins
from thunder_contracts.graphs.graph import Boundary, Graph
from thunder_contracts.graphs.layers import Layers
from thunder_contracts.graphs.pool import Pool, Pools, StreamPools
from thunder_contracts.graphs.sharing import GraphOutputs
from thunder_contracts.ir.sources import source_of
from thunder_contracts.plan.plan import Direction
from thunder_contracts.report.record import Fixup, GraphCounts, Site

GRAPHS_PER_REGION = 8
"""For each layer that shares the function. So are the other bounds."""
COPIES_PER_GRAPH = 2
"""How many graphs may differ only in where they put their results, for forwards that wait for their backward."""
REPLACEMENTS = 4
"""How often a graph is captured again to spare later ones. Functions that take turns in two orders would never stop."""
REMEMBERED_CASES = 16

_PLAIN_VALUES = (bool, int, float, complex, type(None))


@dataclass
class _Case:
    """What is known about calls with one signature."""

    pools: StreamPools
    seen: dict[int, tuple[weakref.ref[Any], int]]
    """The memory and address of each argument, at the latest call that no graph fitted."""
    graphs: weakref.WeakSet[Graph] = field(default_factory=weakref.WeakSet)
    missed_last: bool = False
    replacements: int = 0


class Region:
    """The function behind one `contract_graph` symbol."""

    def __init__(
        self,
        name: str,
        direction: Direction,
        body: Sequence[BoundSymbol],
        inputs: Sequence[Proxy],
        outputs: Sequence[Proxy],
        boundary: Boundary,
        sites: Sequence[Sequence[Site]],
        pools: Pools,
        layers: Layers,
        allows_capture: Callable[[int], bool],
    ) -> None:
        self.counts = GraphCounts(name, direction, len(body))
        self._failed = False
        self._body = body
        self._function, self._lines = _execution.compile_bsyms(name, body, inputs, outputs)
        self._boundary = boundary
        self._device = torch.device(boundary.device)
        self._sites = sites
        self._pools, self._layers, self._allows_capture = pools, layers, allows_capture
        self._plain_runs = self._earlier_replays = 0
        self._cases: dict[object, _Case] = {}
        self._graphs: dict[object, list[tuple[_Case, Graph]]] = {}
        """By the stream on which they replay, the settings under which they were captured, and the layer."""
        self._fixups: weakref.WeakKeyDictionary[Graph, list[tuple[Site, Fixup | None]]] = weakref.WeakKeyDictionary()
        """What the report shows after a replay of each graph."""

    def __call__(self, args: list[Any]) -> Any:
        """Run on `args`. Nothing else in the trace holds one that it reads for the last time."""
        # Inside the caller's own capture, plain kernels are what gets recorded.
        if torch.cuda.is_current_stream_capturing():
            return self._function([_taken(args)])
        stream = _torch.current_stream(self._device.index)
        parameter: Any = None if self._boundary.parameter is None else args[self._boundary.parameter]
        is_kept = self._boundary.reuses_saved and _torch.keeps_saved_tensors()
        context = stream, _torch.kernel_settings(), is_kept, is_ordinary(parameter) and parameter.data_ptr()
        fitting = 0
        for case, graph in self._graphs.get(context, ()):
            if graph.fits(args):
                with case.pools.lock:
                    if graph.may_replay(args):
                        for site, fixup in self._fixups[graph]:
                            site.tally(fixup)
                        return self._replay(case, graph, args)
                    case.replacements += case.replacements < REPLACEMENTS and graph.give_way()
                fitting += not graph.is_obsolete
        if is_ordinary(parameter) and self._layers.is_new(f"{self.counts.direction} {self.counts.name}", parameter):
            self._plain_runs -= 1  # Its warm-up is no sign that the calls fit no graph.
        layers = self._layers.count
        copies = COPIES_PER_GRAPH * (layers if parameter is None else 1)
        has_room = self._forget_obsolete() < GRAPHS_PER_REGION * layers and fitting < copies
        if has_room and not self._failed and (key := _key(context, args)):
            if (known := self._cases.get(key)) is None:
                first = _Case(self._pools.get(self._device, stream), _identities(args))
                results = self._run_plainly(args)
                self._remember(key, first)
                return results
            with known.pools.lock:
                if new := self._graph_for(known, args, is_copy=fitting > 0):
                    expected = self._rehearse(args) if self._boundary.verify else None
                    results = self._replay(known, new, args)
                    if expected is not None:
                        self._compare([*results, *args], expected)
                    self._graphs.setdefault(context, []).append((known, new))
                    return results
        return self._run_plainly(args)

    def latest_runs(self) -> tuple[int, int]:
        """Return how often it has been replayed, and how often run plainly, since this was last asked."""
        runs = self.counts.replays - self._earlier_replays, self._plain_runs
        self._earlier_replays, self._plain_runs = self.counts.replays, 0
        return runs

    def release(self) -> None:
        self._cases, self._graphs = {}, {}

    def _run_plainly(self, args: list[Any]) -> list[Any]:
        """Run without a graph, and move results on the CPU to the GPU.

        Some kernels leave state on the host that a capture puts on the GPU. Checkpointing compares the two runs.
        """
        self._plain_runs += 1
        results = self._function([_taken(args)])
        return [r.to(self._device, non_blocking=True) if getattr(r, "is_cpu", False) else r for r in results]

    def _forget_obsolete(self) -> int:
        """Return how many graphs are left."""
        for context, entries in list(self._graphs.items()):
            if any(graph.is_obsolete for _, graph in entries):
                self._graphs[context] = [(case, graph) for case, graph in entries if not graph.is_obsolete]
        return sum(map(len, list(self._graphs.values())))

    def _replay(self, case: _Case, graph: Graph, args: Sequence[Any]) -> list[Any]:
        case.missed_last = False
        self.counts.replays += 1
        return graph.replay(args)

    def _rehearse(self, args: Sequence[Any]) -> list[Any]:
        """Return the results and arguments after a plain run on copies. The generator is left as it was."""
        copies = stand_ins(args, (), self._boundary.alignment)
        for copy, arg in zip(copies, args):
            if copy is not arg:
                distinct(copy).copy_(distinct(arg))
        with torch.random.fork_rng([self._device]):
            return [*self._function([copies]), *copies]

    def _compare(self, actual: Sequence[Any], expected: Sequence[Any]) -> None:
        for position, (found, wanted) in enumerate(zip(actual, expected)):
            # Integers that stay inside the trace may be generator state, which a graph keeps in its own way.
            matters = is_resident(found) and (found.is_floating_point() or position in self._boundary.escaping)
            if matters and not are_close(found, wanted):
                self._fail(f"{self._operators()} (a replay differed from a plain run)")
                raise ContractError(
                    f"The first replay of a CUDA graph differs from a plain run, so {self._operators()} is wrongly "
                    "declared `capturable`. Test each with `thunder_contracts.testing.check_contract`."
                )

    def _fail(self, failure: str) -> None:
        self._failed, self.counts.failure = True, failure

    def _operators(self) -> str:
        return f"one of {', '.join(dict.fromkeys(bsym.sym.name for bsym in self._body))}"

    def _remember(self, key: object, case: _Case) -> None:
        if len(self._cases) >= REMEMBERED_CASES * self._layers.count:
            self._cases = {key: case for key, case in list(self._cases.items()) if case.graphs}
        self._cases[key] = case

    def _graph_for(self, case: _Case, args: list[Any], is_copy: bool) -> Graph | None:
        """Capture a graph for a case that has been warmed up, if one is worth having."""
        before, case.seen = case.seen, _identities(args)
        missed_before, case.missed_last = case.missed_last, True
        if case.pools.is_full:
            return None
        in_use = case.pools.results_in_use()
        pooled = {p: in_use[storage] for p in case.seen if (storage := args[p].untyped_storage()) in in_use}
        # A forward that ran plainly for once is not worth a backward graph that copies in all that it saved.
        if not missed_before and any(graph.pooled - pooled.keys() for graph in case.graphs):
            return None
        moved = {
            memory_of(args[p]) for p, now in case.seen.items() if p not in pooled and not _same(before.get(p), now)
        }
        # A buffer keeps its tensor's strides, so a thin slice of something huge would need as much again.
        if any(extent(args[p]) > 8 * args[p].nbytes + 2**24 for p in case.seen if memory_of(args[p]) in moved):
            return None
        fixed = [position for position in case.seen if memory_of(args[position]) not in moved]
        if not self._allows_capture(sum(args[position].nbytes for position in case.seen.keys() - fixed)):
            return None
        pool = case.pools.apart() if is_copy else case.pools.choose(pool for pool, _ in pooled.values())
        return self._capture(case, args, fixed, {p: outputs for p, (_, outputs) in pooled.items()}, pool)

    def _capture(
        self, case: _Case, args: list[Any], fixed: list[int], pooled: dict[int, GraphOutputs], pool: Pool
    ) -> Graph | None:
        try:
            graph = Graph(self._function, args, fixed, pooled, self._boundary, pool)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            failure = f"{self._culprit(error)} ({cause})"
        else:
            graph.kept.update(_execution.evictable_kernels(self._body))
            self.counts.captures += 1
            self._fixups[graph] = [(site, site.latest) for sites in self._sites for site in sites]
            case.graphs.add(graph)
            return graph
        self._fail(failure)
        torch.cuda.empty_cache()
        warnings.warn(
            f"A CUDA graph capture failed at {failure}. Its {len(self._body)} operators are not "
            "captured again. If the operator can never be captured, declare it `not_capturable`.",
            stacklevel=2,
        )
        return None

    def _culprit(self, error: Exception) -> str:
        for frame, number in traceback.walk_tb(error.__traceback__):
            if frame.f_code is self._function.__code__:
                for bsym in self._body:
                    if self._lines[number - 1].strip() in bsym.python(indent=0):
                        return " in ".join(filter(None, (bsym.sym.name, source_of(bsym))))
        return self._operators()


def _taken(args: list[Any]) -> tuple[Any, ...]:
    taken = tuple(args)
    args.clear()
    return taken


def _key(context: object, args: Sequence[Any]) -> object | None:
    """Return what a warm-up must share with a capture, or None if some argument cannot go into a graph."""
    key: list[object] = [context, torch.is_inference_mode_enabled()]
    for arg in args:
        if is_ordinary(arg) and not (arg.is_conj() or arg.is_neg()):
            key.append((arg.shape, arg.stride(), arg.data_ptr() % ALLOCATOR_ALIGNMENT))
        elif isinstance(arg, _PLAIN_VALUES):
            key.append(repr(arg))
        else:
            return None
    return tuple(key)


def _identities(args: Sequence[Any]) -> dict[int, tuple[weakref.ref[Any], int]]:
    return {p: (weakref.ref(arg.untyped_storage()), arg.data_ptr()) for p, arg in enumerate(args) if is_resident(arg)}


def _same(before: tuple[weakref.ref[Any], int] | None, now: tuple[weakref.ref[Any], int]) -> bool:
    """Return whether an argument is the very memory that it was, and not new memory at a recycled address."""
    return before is not None and before[0]() is now[0]() and before[1] == now[1]
