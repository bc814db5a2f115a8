"""The private parts of Python's threads and of autograd's: what each thread is doing."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from concurrent.futures import thread as pools
from itertools import takewhile
from traceback import walk_stack
from types import FrameType

import torch


def busy_threads(caller: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each other thread that is at work or may wake by itself, with the modules on its stack.

    Left out are a pool's workers with nothing to do, and `caller` while it waits for a backward pass.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # A frame that holds itself keeps its callers' tensors until the next collection.
    for thread, frame in frames.items():
        waits = thread == caller and frame.f_code is torch.autograd.graph._engine_run_backward.__code__
        if not waits and not _is_idle_worker(frame):
            # Jupyter and Sentry wrap the start of every thread.
            own = takewhile(lambda each: each.f_code.co_qualname != "Thread.run", (f for f, _ in walk_stack(frame)))
            yield thread, list(map(_module_of, own))


def _module_of(frame: FrameType) -> str:
    """Return the name of a frame's module. A timer counts as `__main__`, since it may call anything."""
    return "__main__" if frame.f_code.co_qualname == "Timer.run" else frame.f_globals.get("__name__", "")


def _is_idle_worker(frame: FrameType) -> bool:
    return frame.f_code is pools._worker.__code__ and frame.f_locals["work_queue"].empty()
