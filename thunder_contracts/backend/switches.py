"""Move each `sdpa_kernel` context into the attention calls inside it.

The splitter would cut the graph at both its ends, and give those to Inductor, where they switch nothing at run time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts.backend.nodes import inner_graphs
from thunder_contracts.ir.attention import attention_by
from thunder_contracts.ir.fx import name_of


def move_switches_into_calls(module: fx.GraphModule) -> None:
    nodes = list(module.graph.nodes)
    # Thunder traces the function of a checkpoint by a table of its own, and so takes no other call of attention there.
    if any(name_of(node) == "_sdpa_kernel" for node in nodes) and not any(any(inner_graphs(node)) for node in nodes):
        allowed: list[str] | None = None
        for node in nodes:
            if name_of(node) == "_sdpa_kernel":
                allowed = [backend.args[0] for backend in node.args[0]]
                module.graph.erase_node(node)
            elif name_of(node) == "scaled_dot_product_attention" and allowed is not None:
                node.target = _dynamo.kept_in_thunder(_with_backends(allowed))
        for node in nodes:
            if name_of(node) == "_backend_from_string":
                module.graph.erase_node(node)


def _with_backends(allowed: list[str]) -> Callable[..., Any]:
    def attention(*args: Any, **kwargs: Any) -> Any:
        return attention_by(allowed, *args, **kwargs)

    return attention
