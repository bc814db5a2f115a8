"""What a kernel needs for as long as a CUDA graph that captured it may replay, such as a plan from a bounded cache."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_capture = threading.local()
_for_graphs_of_others: set[object] = set()


def keep_alive(value: object) -> None:
    """Tie `value` to the graph that this thread is capturing, or to the process if that graph is the caller's own."""
    getattr(_capture, "kept", _for_graphs_of_others).add(value)


@contextmanager
def kept_alive() -> Iterator[set[object]]:
    """Collect what kernels hand to `keep_alive` in this context."""
    _capture.kept = set()
    try:
        yield _capture.kept
    finally:
        del _capture.kept
