"""The private parts of the cuDNN frontend.

Its later versions put a graph of their own, in Python, before the one in C++. That may choose kernels other than
cuDNN's, of which no contract speaks, and takes more of the host's time. So the binding uses the C++ one throughout.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cudnn import _pybind_module as _compiled

Graph = getattr(_compiled, "backend_graph", None) or _compiled.pygraph
create_handle = _compiled.create_handle
set_stream = getattr(_compiled, "_raw_set_stream", None) or _compiled.set_stream


def run_graph(graph: Any, pointers: Mapping[int, int], workspace: int, handle: int) -> None:
    """Do what `execute` does, but for its conversion of each argument to a pointer in Python."""
    graph._execute(pointers, workspace, handle)
