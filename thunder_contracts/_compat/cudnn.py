"""The private parts of the cuDNN frontend."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def run_graph(graph: Any, pointers: Mapping[int, int], workspace: int, handle: int) -> None:
    """Do what `execute` does, but for its conversion of each argument to a pointer in Python."""
    graph._execute(pointers, workspace, handle)
