"""Say what a long compilation or check is doing, and log how long each stage of a compilation takes."""

from __future__ import annotations

import logging
import math
import sys
import threading
from collections.abc import Callable
from time import monotonic

logger = logging.getLogger("thunder_contracts")

PATIENCE = 3.0
"""How many seconds a compilation may last in silence."""
_PAUSE = 2.0
"""A stage that begins within this many seconds of the last one's end belongs to the same compilation."""
_BETWEEN_LINES = 10.0
"""The seconds between the lines of a check, where they go to a log."""
_CLEAR_LINE = "\r\x1b[K"


class Stage:
    """One stage of a compilation. It begins when it is made, and ends with `end` or with its context.

    Args:
        name: What is being done, such as "tracing".
        is_running: For a stage that an error may leave with no end, says whether it still goes on.
    """

    _compilation_began = _last_ended = -math.inf

    def __init__(self, name: str, is_running: Callable[[], bool] = lambda: True) -> None:
        self._name, self._is_running, self._began = name, is_running, monotonic()
        self._ended = threading.Event()
        self._watcher: threading.Thread | None = None
        if self._began - Stage._last_ended > _PAUSE:
            Stage._compilation_began = self._began
        Stage._last_ended = self._began
        if sys.stderr and sys.stderr.isatty():
            self._watcher = threading.Thread(target=self._show, daemon=True)
            self._watcher.start()

    def end(self) -> None:
        if not self._ended.is_set():
            self._ended.set()
            if self._watcher:
                self._watcher.join()
            Stage._last_ended = monotonic()
            logger.info("%.2f s for %s", Stage._last_ended - self._began, self._name)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.end()

    def _show(self) -> None:
        wait, is_shown = max(0.1, Stage._compilation_began + PATIENCE - monotonic()), False
        while not self._ended.wait(wait) and self._is_running():
            Stage._last_ended = monotonic()
            seconds = monotonic() - Stage._compilation_began
            _write(f"{_CLEAR_LINE}thunder-contracts has compiled for {seconds:.0f} s: {self._name}\r")
            wait, is_shown = 1.0, True
        if is_shown:
            _write(_CLEAR_LINE)


class Tally:
    """Says how far a long job is, whenever that calls `show`. It has no thread, so the job may fork."""

    def __init__(self, job: str) -> None:
        self._job = self._doing = job
        self._began, self._is_terminal, self._is_shown = monotonic(), sys.stderr.isatty(), False
        self._next = self._began + (PATIENCE if self._is_terminal else _BETWEEN_LINES)

    def begin(self, part: str) -> None:
        self._doing = f"{self._job} on {part}"

    def show(self) -> None:
        if (now := monotonic()) >= self._next:
            line = f"{self._doing} ({now - self._began:.0f} s so far)"
            _write(f"{_CLEAR_LINE}{line}\r" if self._is_terminal else f"{line}\n")
            self._next, self._is_shown = now + (1 if self._is_terminal else _BETWEEN_LINES), self._is_terminal

    def clear(self) -> None:
        if self._is_shown:
            _write(_CLEAR_LINE)


def _write(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
