"""Capture on a stream that no other code has, with cuBLAS workspaces that no other code can be given."""

from __future__ import annotations

import ctypes
import gc
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import torch

from thunder_contracts._compat import torch as _torch

T = TypeVar("T")

_NON_BLOCKING = 1
"""The driver's flag for a stream that does not wait for the default one."""

# CUDA's generator serves one capture at a time.
_lock = threading.RLock()


def record(
    device: torch.device, replay_stream: int, pool: Any, function: Callable[[], T]
) -> tuple[torch.cuda.CUDAGraph, T]:
    """Record `function` without running its kernels. If that raises, CUDA is left as it was found."""
    with _lock, torch.cuda.device(device):
        stream, workspaces = _capture_stream(device, replay_stream)
        current, collecting = torch.cuda.current_stream(), gc.isenabled()
        torch.cuda.empty_cache()  # A capture cannot take over memory that the allocator has cached.
        stream.wait_stream(current)
        gc.disable()  # Destroying another graph would spoil this capture.
        try:
            with torch.cuda.stream(stream):
                _allocate_workspaces(workspaces)
                return _record(device, pool, function)
        finally:
            if collecting:
                gc.enable()
            current.wait_stream(stream)


@cache
def _capture_stream(device: torch.device, replay_stream: int) -> tuple[torch.cuda.Stream, torch.cuda.MemPool]:
    """Return a stream, and the memory for its workspaces. Both last as long as the process.

    `torch.cuda.Stream` hands out 32 streams in turn, so another thread may have the same one, and its work would be
    captured. Graphs that replay on different streams may run at once, so they cannot share a workspace.
    """
    torch.cuda.current_stream().synchronize()  # This gives the thread the device's context.
    handle = ctypes.c_void_p()
    if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        raise RuntimeError(f"CUDA's driver could not create a stream (error {status})")
    return torch.cuda.ExternalStream(handle.value, device), torch.cuda.MemPool()


def _allocate_workspaces(workspaces: torch.cuda.MemPool) -> None:
    """Have cuBLAS and cuBLASLt take their workspaces for this thread and stream from `workspaces`.

    A graph bakes in their addresses, and torch frees every workspace whenever Inductor captures. Freed into this pool,
    that memory can only become a workspace again.
    """
    with torch.cuda.use_mem_pool(workspaces):
        square = torch.zeros(16, 16, device="cuda", dtype=torch.float16)
        torch.addmm(square[0], square @ square, square)


def _record(device: torch.device, pool: Any, function: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
    graph = torch.cuda.CUDAGraph()
    try:
        _begin(graph, pool)
        result = function()
        graph.capture_end()
    except BaseException:
        _abandon(device, pool, graph)
        raise
    return graph, result


def _begin(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    # Before torch 2.11, a generator's state that is made in inference mode fails every later capture outside it.
    with torch.inference_mode(False):
        # Other threads, such as NCCL's watchdog or a data loader, may go on using CUDA.
        graph.capture_begin(pool, capture_error_mode="thread_local")


def _abandon(device: torch.device, pool: Any, graph: torch.cuda.CUDAGraph) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the graph is empty is no news.
            graph.capture_end()
    except RuntimeError:
        with suppress(RuntimeError):
            _torch.abandon_pool(device, pool)
        # The generator stays in capture mode until some capture ends well.
        scratch, blank = torch.empty(1, device=device), torch.cuda.CUDAGraph()
        _begin(blank, None)
        scratch.zero_()
        blank.capture_end()
