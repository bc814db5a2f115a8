"""Thunder as a backend of `torch.compile`: its subgraphs, and the source lines behind their generated code."""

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


CALLERS = "thunder_contracts_callers"
"""A key in the `meta` of a graph from Dynamo: the code of each function that was running when it was compiled."""
FOLLOWERS = "thunder_contracts_followers"
"""A key in that `meta`: the graphs that ran next in the same call, even if compiled for another function."""
KEYWORDS = "thunder_contracts_keywords"
"""A key in that `meta`: the `mode` and `options` that `torch.compile` was given."""


def graphs_of(compiled: Any, backend: ThunderCompiler) -> list[Any]:
    """Return those of a backend's graphs that belong to `compiled`, as far as that can be told."""
    keywords, codes = _dynamo.keywords_of(compiled), _users_code(compiled)
    modules = [(info, info.original_graph_module) for info in backend.subgraph_infos]
    modules = [(info, module) for info, module in modules if module.meta.get(KEYWORDS, keywords) == keywords]

    def belongs(module: torch.fx.GraphModule) -> bool:
        # What Dynamo makes of a function begins at the same line.
        callers = {(caller.co_filename, caller.co_firstlineno) for caller in module.meta.get(CALLERS, ())}
        if not codes:
            return not any(map(source_of_node, module.graph.nodes))
        return any((code.co_filename, code.co_firstlineno) in callers or _traced_in(module, code) for code in codes)

    own = [module for _, module in modules if belongs(module)]
    for module in own:
        own += [other for other in list(module.meta.get(FOLLOWERS, ())) if other not in own]
    return [info for info, module in modules if module in own] or [info for info, _ in modules]


def begins_outside(compiled: Any, graphs: Sequence[Any]) -> str | None:
    """Return the first line of the user's function, if Dynamo made no graph of that function's beginning."""
    code = _code_of(_dynamo.function_behind(compiled))
    if code and graphs and not any(code.co_name in _traced_in(info.original_graph_module, code) for info in graphs):
        return f"{code.co_filename}:{code.co_firstlineno}"
    return None


def _users_code(compiled: Any) -> list[CodeType]:
    """Return the compiled function's code. For one of torch's containers, that of the modules inside it."""
    function = _dynamo.function_behind(compiled)
    owner = getattr(function, "__self__", None)
    inside = (module.forward for module in owner.modules()) if isinstance(owner, torch.nn.Module) else ()
    return [code] if (code := _code_of(function)) else list(filter(None, map(_code_of, inside)))


def _code_of(function: Any) -> CodeType | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code if code and not code.co_filename.startswith(_TORCH) else None


def _traced_in(module: torch.fx.GraphModule, code: CodeType) -> set[str]:
    """Return the function names under which a graph has source lines of `code`. A graph break changes the name."""
    lines = {str(line) for _, _, line in code.co_lines()}
    frames = (frame for node in module.graph.nodes for frame in _frames(node))
    return {name for file, line, name in frames if file == code.co_filename and line in lines}


def is_inlined(function: Any, module: torch.fx.GraphModule) -> bool:
    """Return whether Dynamo has traced into the user's `function`, so that its graph has no call of that."""
    return bool((code := _code_of(function)) and _traced_in(module, code))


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
    return source_of_node(node) if (node := _dynamo.node_at(file, number)) else None


def source_of_node(node: torch.fx.Node) -> str | None:
    return next((f"{file}:{line}" for file, line, _ in reversed(_frames(node)) if not file.startswith(_TORCH)), None)


def _frames(node: torch.fx.Node) -> list[tuple[str, str, str]]:
    return re.findall(r'(?m)^ *File "(.*)", line (\d+), in (.*)$', node.stack_trace or "")


def feeds_a_reader_of_strides() -> bool:
    """Return whether a result of the subgraph being compiled goes to an operator whose answer depends on strides."""
    return any(map(_reads_strides, _dynamo.calls_fed_by_current_subgraph()))


def _reads_strides(node: torch.fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    overload = getattr(node.target, "default", node.target)
    tags = {tag.name for tag in getattr(overload, "tags", ())}
    is_custom = getattr(overload, "namespace", "aten") != "aten"
    tagged = is_custom and not tags.isdisjoint(("needs_exact_strides", "needs_fixed_stride_order"))
    return tagged or name.startswith(("as_strided", "triton_kernel_wrapper"))
