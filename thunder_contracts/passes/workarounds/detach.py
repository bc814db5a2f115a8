"""Thunder passes a gradient of zeros through `detach`. So does autograd, if Thunder's splitter has cut before it.

A weight then gets zeros where eager gives it None, an infinite slope before the `detach` turns them into NaN, and a
CPU tensor with no axes makes backward fail to compile.
"""

from __future__ import annotations

import operator
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core.proxies import ProxyTag
from thunder.core.trace import TraceCtx
from torch import fx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.ir.fx import CALLS, is_in_place, name_of
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.symbols import renamed, with_lines
from thunder_contracts.passes.state import TraceState

_DETACHES = ("detach", "_get_data_attr")


def stop_gradients_at_detach(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Mark as constant what a `detach` returns, and what is computed from that and other constants alone.

    One inside another line is left alone: it may be the result of an `autograd.Function`, which has a gradient.
    """
    marked: set[str] = set()
    for bsym in trace.bound_symbols:
        inputs = list(filter(_thunder.is_inexact, tensors_in((bsym.args, bsym.kwargs))))
        are_constant = all(ProxyTag.DETACHED_AUTOGRAD_GRAPH in tensor.tags for tensor in inputs)
        follows = bsym.sym.executor is None and are_constant and any(tensor.name in marked for tensor in inputs)
        if follows or bsym.sym.id == "torch.detach":
            for output in tensors_in(bsym.output):
                output.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
                marked.add(output.name)
    return trace


def detach_before_the_cut(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Detach each result of a subgraph that later subgraphs use only on the way to a `detach`."""
    call = _dynamo.call_of_current_subgraph() if _compilation.inputs_with_grad(trace) else None
    if call is None or state.epilogue is None:
        return trace
    (results,) = state.epilogue.bound_symbols[-1].args
    wanted = {tensor.name for tensor in tensors_in(_results_reached(call, results, _reached_after(call)))}
    unwanted = {tensor.name for tensor in tensors_in(results)} - wanted
    *body, ending = trace.bound_symbols
    outputs = ending.args[0]["output"]
    with _thunder.recording(trace) as lines:
        detached = {tensor.name: ltorch.detach(tensor) for tensor in tensors_in(outputs) if tensor.name in unwanted}
    if not detached:
        return trace
    ending = ending.from_bsym(args=({**ending.args[0], "output": renamed(outputs, detached)},))
    return with_lines(trace, [*body, *lines, ending])


def _reached_after(call: fx.Node) -> set[Any]:
    """Return the nodes of a split graph to which a gradient may flow back from what follows `call`."""
    reached: set[Any] = set()
    for node in reversed(call.graph.nodes):
        if node is call:
            break
        if part := _dynamo.graph_called_by(node):
            (results,) = part.find_nodes(op="output")[0].args
            inside = _reached_in(part, _results_reached(node, results, reached))
            reached.update(arg for arg, name in zip(node.args, part.find_nodes(op="placeholder")) if name in inside)
        elif node.target is not operator.getitem:
            reached.update(node.all_input_nodes)
    return reached


def _results_reached(call: fx.Node, results: Any, reached: set[Any]) -> list[Any]:
    """The split graph uses a subgraph's only result as it is, and takes several apart by `getitem`."""
    if call in reached:
        return [results]
    return [results[user.args[1]] for user in call.users if user.target is operator.getitem and user in reached]


def _reached_in(graph: fx.Graph, results: Any) -> set[fx.Node]:
    """A call that may write, or whose result is unused, may hand a gradient to any of its arguments."""
    reached: set[fx.Node] = set()
    fx.node.map_arg(results, reached.add)
    for node in reversed(graph.nodes):
        may_write = is_in_place(node) or any(map(_is_written, node.all_input_nodes))
        has_effect = node.op in CALLS and (may_write or not node.users)
        if (node in reached or has_effect) and name_of(node) not in _DETACHES:
            reached.update(node.all_input_nodes)
    return reached


def _is_written(node: fx.Node) -> bool:
    """Dynamo has done the graph's writes to its examples, also those whose operator's name does not say so."""
    example = node.meta.get("example_value")
    return isinstance(example, torch.Tensor) and _torch.version_of(example) > 0
