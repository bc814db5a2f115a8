"""Memory that graphs share, and the one rule that makes sharing safe.

A graph's scratch memory goes back to the pool when its capture ends, and a graph captured later may put its results
there. Results are handed out without a copy. So a graph may replay only while no result of its own, or of a later
graph, is still in use.
"""

from __future__ import annotations

import gc
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch

from thunder_contracts._compat import torch as _torch

T = TypeVar("T")

GRAPHS_PER_POOL = 512

# CUDA's generator serves one capture at a time.
_capture_lock = threading.RLock()


class GraphOutputs:
    """The memory in which one graph leaves its results."""

    def __init__(self, rank: int, graph: torch.cuda.CUDAGraph, storages: Iterable[torch.UntypedStorage]) -> None:
        self.rank = rank
        self.graph = graph
        self._storages = [(storage, _torch.users_of(storage)) for storage in storages]

    def is_unused(self) -> bool:
        return all(_torch.users_of(storage) <= owners for storage, owners in self._storages)


class Pool:
    """The graphs that replay on one stream. Hold `lock` from choosing a graph until its results are taken."""

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.RLock()
        self.output_addresses: set[int] = set()
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._id = torch.cuda.graph_pool_handle()
        self._outputs: list[GraphOutputs] = []
        self._in_use: set[GraphOutputs] = set()

    @property
    def is_full(self) -> bool:
        return len(self._outputs) >= GRAPHS_PER_POOL

    def add(self, graph: torch.cuda.CUDAGraph, storages: Iterable[torch.UntypedStorage]) -> GraphOutputs:
        storages = list(storages)
        self.output_addresses.update(storage.data_ptr() for storage in storages)
        self._outputs.append(GraphOutputs(len(self._outputs), graph, storages))
        return self._outputs[-1]

    def may_replay(self, outputs: GraphOutputs) -> bool:
        for other in [other for other in self._in_use if other.rank >= outputs.rank]:
            if not other.is_unused():
                return False
            self._in_use.remove(other)
        return True

    def replay(self, outputs: GraphOutputs) -> None:
        self._in_use.add(outputs)
        outputs.graph.replay()

    def capture(self, function: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """Record `function` without running its kernels. If that raises, CUDA is left as it was found."""
        with _capture_lock, torch.cuda.device(self._device):
            current, collecting = torch.cuda.current_stream(), gc.isenabled()
            torch.cuda.empty_cache()  # A capture cannot take over memory that the allocator has cached.
            self._stream.wait_stream(current)
            gc.disable()  # Destroying another graph would spoil this capture.
            try:
                with torch.cuda.stream(self._stream):
                    return self._record(function)
            finally:
                if collecting:
                    gc.enable()
                current.wait_stream(self._stream)

    def _record(self, function: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        graph = torch.cuda.CUDAGraph()
        try:
            # Other threads, such as NCCL's watchdog or a data loader, may go on using CUDA.
            graph.capture_begin(self._id, capture_error_mode="thread_local")
            result = function()
            graph.capture_end()
        except BaseException:
            self._abandon(graph)
            raise
        return graph, result

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        spoiled, self._id = self._id, torch.cuda.graph_pool_handle()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That the graph is empty is no news.
                graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):
                _torch.abandon_pool(self._device, spoiled)
            # The generator stays in capture mode until some capture ends well.
            scratch, blank = torch.empty(1, device=self._device), torch.cuda.CUDAGraph()
            blank.capture_begin(capture_error_mode="thread_local")
            scratch.zero_()
            blank.capture_end()


class Pools:
    """A pool for each device and stream, kept for as long as some region uses it."""

    def __init__(self) -> None:
        self._pools: WeakValueDictionary[Any, Pool] = WeakValueDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of a transform starts with no graphs."""
        return Pools, ()

    def get(self, device: torch.device, stream: int) -> Pool:
        with _capture_lock:
            return self._pools.get((device, stream)) or self._pools.setdefault((device, stream), Pool(device))
