"""Clocks."""

import statistics
import timeit
from collections.abc import Callable

import torch


def gpu_milliseconds(function: Callable[[], object], calls: int) -> float:
    """Return the mean time of back-to-back calls. It includes the host's time wherever the GPU has to wait for it."""
    function()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(calls):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def host_milliseconds(function: Callable[[], object], calls: int) -> float:
    """Return the median time that the host takes to queue a call's work on an idle GPU."""
    return statistics.median(timeit.repeat(function, torch.cuda.synchronize, number=1, repeat=calls)) * 1000


def host_microseconds(function: Callable[[], object], calls: int = 5000) -> float:
    return statistics.median(timeit.repeat(function, number=calls, repeat=7)) / calls * 1e6
