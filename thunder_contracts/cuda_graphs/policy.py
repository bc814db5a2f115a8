"""Where `cuda_graphs="auto"` captures. These rules need no GPU."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from traceback import walk_stack

from thunder_contracts._compat import torch as _torch
from thunder_contracts.layout.costs import SECONDS_A_BYTE

SECONDS_A_REPLAY = 100e-6
"""About what the host spends on checking a graph's arguments, launching it and copying its results out."""
HOSTS_SHARE = 0.6
"""The host has other work in a step, so it is the limit well before it takes as long as the kernels."""
HEADROOM = 6
"""Graphs are captured only while the memory that nothing uses is this many times what they would hold."""
OVERHEAD = 128 << 20
"""The bytes of cuBLAS's workspaces for the capturing stream, and of a pool's rounding to segments."""

SERVICES = (
    *("debugpy", "execnet", "IPython", "ipykernel", "sentry_sdk", "tensorboard", "tqdm", "wandb", "zmq"),
    *("torch._inductor.compile_worker", "torch.utils.data._utils.pin_memory"),
)
"""A thread that one of these packages started for itself neither draws random numbers nor waits for the device."""
IDLE = ("concurrent.futures", "logging", "multiprocessing", "queue", "selectors", "threading")
"""Nor does one that is only in these: it waits for work, which another thread would have to give it."""


def pays(host_seconds: float, gpu_seconds: float, copied_bytes: int) -> bool:
    """Return whether graphs would shorten a step, given its time on each side and what they would copy in and out."""
    return host_seconds > max(SECONDS_A_REPLAY, HOSTS_SHARE * gpu_seconds) and is_cheap(copied_bytes, host_seconds)


def is_cheap(copied_bytes: int, host_seconds: float) -> bool:
    return copied_bytes * SECONDS_A_BYTE < host_seconds / 4


def has_headroom(held: int, unused: int) -> bool:
    """Eager code cannot take memory back from a graph's pool, as it can from the allocator's cache."""
    return (held + OVERHEAD) * HEADROOM <= unused


def is_harmless(modules: Sequence[str]) -> bool:
    """Return whether a thread can be left running beside a capture, given the modules on its stack, outermost first."""
    own = [module for module in modules if module != "threading"]  # A timer has no other, and may call anything.
    return bool(own) and (_is_in(own[0], SERVICES) or all(_is_in(module, IDLE) for module in own))


def _is_in(module: str, packages: Sequence[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def threads_at_risk(caller: int) -> Iterator[int]:
    """Yield the threads that a capture could harm: CUDA would fail their wait for the device, and torch their draw.

    `caller` is the thread that ran forward. It is safe while it waits for the backward that is being captured.
    """
    for thread, frame in _torch.frames_of_threads().items():
        modules = [each.f_globals.get("__name__", "") for each, _ in walk_stack(frame)][::-1]
        waits = thread == caller and _torch.waits_for_backward(frame)
        if thread != threading.get_ident() and not waits and not is_harmless(modules):
            yield thread
