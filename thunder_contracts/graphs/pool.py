"""The pools of memory that graphs share, and which of them a capture goes into."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any, TypeVar
from weakref import WeakSet, WeakValueDictionary

import torch

from thunder_contracts.graphs.sharing import GraphOutputs, Growth, Usage
from thunder_contracts.graphs.streams import record

T = TypeVar("T")

GRAPHS_PER_STREAM = 512

_lock = threading.Lock()


class Pool:
    """One of the allocator's private pools. It lives as long as one of its graphs."""

    def __init__(self, pools: StreamPools, is_shared: bool, reserve: int = 0) -> None:
        self.usage = Usage()
        self.is_shared = is_shared
        self.is_retired = False
        self.graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._pools, self._reserve = pools, reserve
        self._id = torch.cuda.graph_pool_handle()
        self._first: torch.cuda.CUDAGraph | None = None
        """The allocator takes no capture into a pool whose graphs have all gone."""
        self._segments: list[range] = []
        self._growth = Growth()
        self._takes_captures, self._is_wasteful = True, False

    def is_open(self) -> bool:
        return self._takes_captures and self.usage.can_spare()

    def holds(self, address: int) -> bool:
        return any(address in segment for segment in self._segments)

    def capture(self, function: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T, frozenset[GraphOutputs]]:
        """Return the graph of `function`, its result, and the results of other graphs that it spares."""
        device, spared = self._pools.device, self.usage.free_unused()

        def with_reserve() -> T:
            torch.UntypedStorage(0 if self._first else self._reserve, device=device)
            return function()

        self._takes_captures = False  # A failure leaves the allocator's view of the pool unknown.
        graph, result = record(device, self._pools.stream, self._id, with_reserve)
        self._takes_captures, self._first = True, self._first or graph
        self.graphs.add(graph)
        segments = (s for s in torch.cuda.memory_snapshot() if tuple(s["segment_pool_id"]) == self._id)
        self._segments = [range(s["address"], s["address"] + s["total_size"]) for s in segments]
        self._growth.note(sum(map(len, self._segments)), begins_step=not spared)
        # One large segment is no use to an allocator that has been told not to split it.
        self._is_wasteful = self._growth.is_wasteful and torch.cuda.memory_stats(device)["max_split_size"] < 0
        return graph, result, spared

    def retire_if_wasteful(self) -> None:
        """Destroy every graph, between two steps. Those that are still wanted are captured again, in a new pool."""
        if self._is_wasteful and not self.usage.free_unused():
            self.is_retired, self._takes_captures, self._is_wasteful = True, False, False
            self._pools.reserve = self._growth.enough
            torch.cuda.current_stream(self._pools.device).synchronize()
            for graph in self.graphs:
                graph.reset()
            self.graphs.clear()
            torch.cuda.empty_cache()


class StreamPools:
    """The pools whose graphs replay on one stream. Hold `lock` from choosing a graph until its results are taken."""

    def __init__(self, device: torch.device, stream: int) -> None:
        self.lock = threading.RLock()
        self.device, self.stream = device, stream
        self.reserve = 0
        """The bytes with which the next shared pool begins."""
        self._pools: WeakValueDictionary[int, Pool] = WeakValueDictionary()
        self._numbers = count()

    @property
    def is_full(self) -> bool:
        return sum(len(pool.graphs) for pool in self._pools.values()) >= GRAPHS_PER_STREAM

    def results_in_use(self) -> dict[torch.UntypedStorage, tuple[Pool, GraphOutputs]]:
        found = ((pool, outputs) for pool in self._pools.values() for outputs in pool.usage.in_use())
        return {storage: (pool, outputs) for pool, outputs in found for storage in outputs.storages}

    def choose(self, preferred: Iterable[Pool]) -> Pool:
        """Return one of `preferred` that takes a capture now, or else a shared pool."""
        for pool in (*preferred, *(pool for pool in self._pools.values() if pool.is_shared)):
            pool.retire_if_wasteful()
            if pool.is_open():
                return pool
        reserve, self.reserve = self.reserve, 0
        return self._add(Pool(self, is_shared=True, reserve=reserve))

    def apart(self) -> Pool:
        """Return a new pool, for a graph that must replay while its twin's results are in use, and the reverse."""
        return self._add(Pool(self, is_shared=False))

    def _add(self, pool: Pool) -> Pool:
        self._pools[next(self._numbers)] = pool
        return pool


class Pools:
    """The pools of each device and stream, kept for as long as some region uses them."""

    def __init__(self) -> None:
        self._pools: WeakValueDictionary[Any, StreamPools] = WeakValueDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of a transform starts with no graphs."""
        return Pools, ()

    def get(self, device: torch.device, stream: int) -> StreamPools:
        with _lock:
            return self._pools.setdefault((device, stream), StreamPools(device, stream))
