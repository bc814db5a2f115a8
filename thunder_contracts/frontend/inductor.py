"""What goes to Inductor with AOTAutograd: a graph that no trace can hold, and flex attention."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from thunder_contracts._compat import fakes as _fakes
from thunder_contracts._compat import inductor as _inductor
from thunder_contracts._compat import shapes as _shapes
from thunder_contracts._compat import torch as _torch
from thunder_contracts._compat.compilation import FOR_INDUCTOR
from thunder_contracts.contracts.registry import library_operators
from thunder_contracts.fixups.dispatch import Enforcer
from thunder_contracts.frontend.rehearsal import DATA_DEPENDENT
from thunder_contracts.frontend.values import leaves_of, mapped, tensors_of
from thunder_contracts.ir.fx import example, nodes_at_any_depth
from thunder_contracts.progress import Stage
from thunder_contracts.report.record import Record


def reason_to_leave(module: fx.GraphModule, inputs: Sequence[Any]) -> tuple[str, fx.Node | None] | None:
    """Return why a graph cannot become a trace, and the node that shows it, if that is plain before tracing."""
    for tensor in tensors_of(inputs):
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and not _fakes.is_fake(tensor):
            return _subclass(tensor), None
    for node in nodes_at_any_depth(module):
        if _torch.belongs_to_func(node.target):
            return "it uses torch.func, or takes gradients itself; do that in a function of its own", node
        for tensor in tensors_of(example(node)):
            if not _fakes.is_fake(tensor) and type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                return _subclass(tensor), node
            if _fakes.is_fake(tensor) and _shapes.depends_on_values(tensor):
                return DATA_DEPENDENT, node
    return None


def _subclass(tensor: torch.Tensor) -> str:
    return f"it has a {type(tensor).__name__}, a subclass of Tensor; pass plain tensors"


def compile_whole(
    module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any], record: Record
) -> Callable[..., Any]:
    """Return Inductor's function for a graph. Its `torch.library` operators keep their contracts, in both passes."""

    def enforcing(operators: set[Any], is_backward: bool) -> Any:
        is_due = not operators.isdisjoint(library_operators())
        return Enforcer(record, "backward" if is_backward else "forward", "Inductor").mode if is_due else None

    with Stage("compiling a whole graph with Inductor"):
        settings = options.get(FOR_INDUCTOR, {})
        return _inductor.compile_graph(module, inputs, settings, enforcing if library_operators() else None)


def graph_of(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[fx.GraphModule, list[Any]]:
    """Return a graph that makes the call of `node` alone, and its operands: the tensors and symbols among `args`."""
    graph, root, operands = fx.Graph(), torch.nn.Module(), list[Any]()
    nodes: dict[int, fx.Node] = {}
    for leaf in leaves_of((args, kwargs)):
        if isinstance(leaf, (torch.Tensor, *_shapes.SYMBOLIC)) and id(leaf) not in nodes:
            nodes[id(leaf)] = graph.placeholder(f"operand{len(nodes)}")
            operands.append(leaf)
    for leaf in leaves_of((args, kwargs)):
        if isinstance(leaf, fx.GraphModule):
            root.add_module(name := f"graph{len(nodes)}", leaf)
            nodes[id(leaf)] = graph.get_attr(name)
    args, kwargs = mapped(lambda leaf: nodes.get(id(leaf), leaf), (args, kwargs))
    result: Any = fx.Proxy(graph.call_function(node.target, tuple(args), kwargs))  # type: ignore[arg-type]
    graph.output(tuple(result[index].node for index in range(len(example(node)))))
    return fx.GraphModule(root, graph), operands
