"""Thunder as a backend of `torch.compile`: its subgraphs, and the user's lines behind their generated code."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Sequence
from types import CodeType
from typing import Any

import thunder
import torch
from thunder.dynamo import ThunderCompiler

from thunder_contracts._compat import dynamo as _dynamo

_TORCH = os.path.dirname(torch.__file__) + os.sep

NEEDS_EAGER_STRIDES = "thunder_contracts_needs_eager_strides"
"""A key in the `meta` of a node whose result, if it leaves its subgraph, must lie as in eager."""


CALLERS = "thunder_contracts_callers"
"""A key in the `meta` of a graph from Dynamo: the `place_of` each function that was running when it was compiled."""


def place_of(code: CodeType) -> tuple[str, int]:
    """Return what a function has in common with the code that Dynamo makes of it."""
    return code.co_filename, code.co_firstlineno


def graphs_of(compiled: Any, backend: ThunderCompiler) -> list[Any]:
    """Return those of a backend's graphs that belong to `compiled`, as far as that can be told."""
    code = getattr(inspect.unwrap(_dynamo.function_behind(compiled)), "__code__", None)
    if code is None or code.co_filename.startswith(_TORCH):
        return list(backend.subgraph_infos)
    lines = {str(line) for _, _, line in code.co_lines()}

    def belongs(module: torch.fx.GraphModule) -> bool:
        frames = (frame for node in module.graph.nodes for frame in _frames(node))
        is_inside = (file == code.co_filename and line in lines for file, line, _ in frames)
        return place_of(code) in module.meta.get(CALLERS, ()) or any(is_inside)

    return [info for info in backend.subgraph_infos if belongs(info.original_graph_module)] or list(
        backend.subgraph_infos
    )


def latest_subgraphs(compiled: Any, graphs: Sequence[Any]) -> list[Any]:
    """Return the jitted functions that ran in the latest call of `compiled`.

    Where the start of that call cannot be told, as for a bare backend, each frame's latest compilation stands for it.
    """
    runs = [
        (started, info) for info in graphs if (started := max(map(_started, info.thunder_compiled_fns), default=-1)) > 0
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
    return line_of_node(node) if (node := _dynamo.node_at(file, number)) else None


def line_of_node(node: torch.fx.Node) -> str | None:
    return next((f"{file}:{line}" for file, line, _ in reversed(_frames(node)) if not file.startswith(_TORCH)), None)


def _frames(node: torch.fx.Node) -> list[tuple[str, str, str]]:
    return re.findall(r'(?m)^ *File "(.*)", line (\d+), in (.*)$', node.stack_trace or "")


def feeds_a_reader_of_strides() -> bool:
    """Return whether a result of the subgraph being compiled goes to an operator whose answer depends on strides."""
    if (subgraph := _dynamo.current_subgraph()) is None:
        return False
    results = list(subgraph.graph.nodes)[-1].all_input_nodes
    marked = any(node.meta.get(NEEDS_EAGER_STRIDES) for node in results)
    return marked or any(map(_reads_strides, _dynamo.calls_fed_by_current_subgraph()))


def _reads_strides(node: torch.fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    overload = getattr(node.target, "default", node.target)
    tags = {tag.name for tag in getattr(overload, "tags", ())}
    is_custom = getattr(overload, "namespace", "aten") != "aten"
    tagged = is_custom and not tags.isdisjoint(("needs_exact_strides", "needs_fixed_stride_order"))
    return tagged or name.startswith(("as_strided", "triton_kernel_wrapper"))
