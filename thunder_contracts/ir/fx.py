"""What a node of Dynamo's graph does."""

from __future__ import annotations

from collections.abc import Iterator
from keyword import iskeyword
from operator import attrgetter
from typing import Any

import torch
from torch import fx

CALLS = ("call_function", "call_method")
_IN_PLACE_OPERATORS = frozenset("iadd iand ifloordiv imod imul ior ipow isub itruediv ixor setitem".split())  # noqa: SIM905


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)) if node.op in CALLS else ""


def is_in_place(node: fx.Node) -> bool:
    name = name_of(node).partition(".")[0]  # An ATen overload is named like `mul_.Tensor`.
    is_suffixed = name.endswith("_") and not name.endswith("__") and not iskeyword(name[:-1])  # Not `operator.and_`.
    return is_suffixed or name in _IN_PLACE_OPERATORS or bool(node.kwargs.get("inplace"))


def example(node: fx.Node) -> Any:
    """Return what Dynamo got for `node` from fake tensors."""
    return node.meta.get("example_value")


def held_tensors(module: fx.GraphModule) -> dict[fx.Node, torch.Tensor]:
    """Return the tensors that a graph reads from its module, as it does an optimizer's state."""
    values = {node: attrgetter(node.target)(module) for node in module.graph.find_nodes(op="get_attr")}
    return {node: value for node, value in values.items() if isinstance(value, torch.Tensor)}


def inputs_of(module: fx.GraphModule) -> list[fx.Node]:
    return [*module.graph.find_nodes(op="placeholder"), *held_tensors(module)]


def nodes_at_any_depth(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Yield the nodes of a graph, and those of the graphs that its higher-order operators take."""
    for inner in module.modules():
        yield from inner.graph.nodes if isinstance(inner, fx.GraphModule) else ()
