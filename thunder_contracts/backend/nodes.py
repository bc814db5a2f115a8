"""Edit Dynamo's graphs. Each node there has an example value, a fake tensor, by which Thunder's splitter judges it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts._compat import torch as _torch


def example(value: Any) -> Any:
    """Return `value` with each node in it replaced by its example."""
    return fx.node.map_arg(value, lambda node: node.meta.get("example_value"))


def run(node: fx.Node) -> Any:
    """Return what a call makes of its arguments' examples, without autocast."""
    args, kwargs = example((node.args, node.kwargs))
    with _dynamo.fake_mode_of(node.graph), _torch.autocast({}), _torch.python_dispatcher():
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)


def traced_before(node: fx.Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Put what `function` does to these nodes and values ahead of `node`, on its source line. Return the result."""
    tracer, previous = fx.proxy.GraphAppendingTracer(node.graph), node.prev
    args, kwargs = fx.node.map_arg((args, kwargs), lambda arg: fx.Proxy(arg, tracer))  # type: ignore[arg-type, return-value]
    with node.graph.inserting_before(node):
        result = function(*args, **kwargs).node
    while (previous := previous.next) is not node:
        previous.meta.update(stack_trace=node.stack_trace, example_value=run(previous))
    return result


def inner_graphs(node: fx.Node) -> Iterator[fx.GraphModule]:
    """Yield the functions that a higher-order node, such as a checkpoint, is given."""
    for arg in node.all_input_nodes:
        if arg.op == "get_attr" and isinstance(
            module := getattr(node.graph.owning_module, str(arg.target), None), fx.GraphModule
        ):
            yield module


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    value = node.meta.get("example_value")
    return [
        leaf for leaf in (value if isinstance(value, (tuple, list)) else (value,)) if isinstance(leaf, torch.Tensor)
    ]
