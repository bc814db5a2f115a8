"""Where `cuda_graphs="auto"` captures. These rules need no GPU."""

from __future__ import annotations

import sys
from collections import Counter, deque
from collections.abc import Hashable, Sequence

from thunder_contracts._compat import threads as _threads
from thunder_contracts.plan.costs import SECONDS_A_BYTE

SECONDS_A_REPLAY = 100e-6
"""About what the host spends on checking a graph's arguments, launching it and copying its results out."""
HOSTS_SHARE = 0.6
"""The host has other work in a step, so it is the limit well before it takes as long as the kernels."""
HEADROOM = 6
"""Graphs are captured only while the memory that nothing uses is this many times what they would hold."""
OVERHEAD = 128 << 20
"""The bytes of cuBLAS's workspaces for the capturing stream, and of a pool's rounding to segments."""

WINDOW = 64
FEW_SIZES = 8
SIGHTINGS = 4

SERVICES = (
    *("debugpy", "execnet", "IPython", "ipykernel", "sentry_sdk", "tensorboard", "tornado", "tqdm", "wandb", "zmq"),
    *("concurrent.futures.process", "logging", "multiprocessing.queues", "multiprocessing.resource_sharer"),
    *("torch._inductor.compile_worker", "torch.utils.data._utils.pin_memory"),
)
"""The threads of these neither draw random numbers nor wait for the device."""


def pays(host_seconds: float, gpu_seconds: float, copied_bytes: int) -> bool:
    """Return whether graphs would shorten a step, given its time on each side and what they would copy in and out."""
    return host_seconds > max(SECONDS_A_REPLAY, HOSTS_SHARE * gpu_seconds) and is_cheap(copied_bytes, host_seconds)


class RecentSizes:
    """The sizes of the latest calls of a trace that serves many."""

    def __init__(self) -> None:
        self._calls: deque[Hashable] = deque(maxlen=WINDOW)

    def repeating_after(self, sizes: Hashable) -> list[Hashable]:
        """Note a call. Return the sizes that are worth graphs: those that recur, if a few make up most calls."""
        self._calls.append(sizes)
        if self._calls.count(sizes) < SIGHTINGS:
            return []
        common = Counter(self._calls).most_common(FEW_SIZES)
        are_most = 4 * sum(count for _, count in common) >= 3 * len(self._calls)
        return [each for each, count in common if count >= SIGHTINGS and are_most]


def is_cheap(copied_bytes: int, host_seconds: float) -> bool:
    return copied_bytes * SECONDS_A_BYTE < host_seconds / 4


def has_headroom(held: int, unused: int) -> bool:
    """Return whether graphs may hold `held` bytes. Eager code can take back cached memory, but not a pool's."""
    return (held + OVERHEAD) * HEADROOM <= unused


def is_harmless(modules: Sequence[str]) -> bool:
    """Return whether the modules on a thread's stack are a service's and the standard library's, and no others."""
    others = [module for module in modules if not f"{module}.".startswith(tuple(f"{name}." for name in SERVICES))]
    return len(others) < len(modules) and all(module.partition(".")[0] in sys.stdlib_module_names for module in others)


def threads_at_risk(caller: int) -> list[int]:
    """Return the threads that a capture could harm: CUDA would fail their wait for the device, and torch their draw.

    `caller` is the thread that ran forward.
    """
    return [thread for thread, modules in _threads.busy_threads(caller) if not is_harmless(modules)]
