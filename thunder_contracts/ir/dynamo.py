"""Thunder as a backend of `torch.compile`: its subgraphs, and the user's lines behind their generated code."""

from __future__ import annotations

import inspect
import os
import re
from typing import Any

import thunder
import torch
from thunder.dynamo import ThunderCompiler

from thunder_contracts._compat import dynamo as _dynamo

_TORCH = os.path.dirname(torch.__file__) + os.sep


def latest_subgraphs(compiled: Any, backend: ThunderCompiler) -> list[Any]:
    """Return the jitted functions that ran in the latest call of `compiled`.

    Where the start of that call cannot be told, as for a bare backend, each frame's latest compilation stands for it.
    """
    runs = [
        (started, info)
        for info in backend.subgraph_infos
        if (started := max(map(_started, info.thunder_compiled_fns), default=-1)) > 0
    ]
    latest = {_dynamo.frame_of(info.original_graph_module): info for _, info in sorted(runs, key=lambda run: run[0])}
    entry = next((info for _, info in sorted(latest.items()) if _is_entry(compiled, info.original_graph_module)), None)
    if entry is None:
        infos = [info for _, info in sorted(latest.items())]
    else:
        infos = [info for started, info in runs if started >= _started(entry.thunder_compiled_fns[0])]
    return [function for info in infos for function in info.thunder_compiled_fns if _started(function) > 0]


def _started(function: Any) -> int:
    return thunder.compile_stats(function).last_trace_host_start


def _is_entry(compiled: Any, module: torch.fx.GraphModule) -> bool:
    """Return whether `module` was traced from the start of the function that the user compiled."""
    code = getattr(inspect.unwrap(_dynamo.function_behind(compiled)), "__code__", None)
    outermost = (frame for node in module.graph.nodes for frame in _frames(node)[:1])
    return code is not None and any((file, name) == (code.co_filename, code.co_name) for file, _, name in outermost)


def users_line(file: str, number: int) -> str | None:
    """Return the `file:line` behind a line that FX generated for the function being compiled."""
    frames = _frames(node) if (node := _dynamo.node_at(file, number)) else []
    return next((f"{file}:{line}" for file, line, _ in reversed(frames) if not file.startswith(_TORCH)), None)


def _frames(node: torch.fx.Node) -> list[tuple[str, str, str]]:
    return re.findall(r'(?m)^ *File "(.*)", line (\d+), in (.*)$', node.stack_trace or "")
