"""Move each `sdpa_kernel` context into the attention calls inside it.

The splitter would cut the graph at both its ends, and give those to Inductor, where they switch nothing at run time,
or switch the whole process for good.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts.backend.nodes import inner_graphs
from thunder_contracts.ir.attention import attention_by
from thunder_contracts.ir.fx import name_of


def move_switches_into_calls(module: fx.GraphModule, allowed: list[str] | None = None) -> None:
    nodes = list(module.graph.nodes)
    switches = {node: [each.args[0] for each in node.args[0]] for node in nodes if name_of(node) == "_sdpa_kernel"}
    callers = next(reversed(switches.values()), None) if allowed is None else None  # The last one restores these.
    for node in nodes:
        if node in switches:
            allowed = switches[node]
            module.graph.erase_node(node)
        elif name_of(node) == "scaled_dot_product_attention" and allowed is not None:
            node.target = _dynamo.kept_in_thunder(_with_backends(allowed))
        else:
            for function in inner_graphs(node):
                # Thunder gives up a checkpoint that has such a call, so one outside every context keeps its own.
                move_switches_into_calls(function, None if allowed == callers else allowed)
                function.recompile()
    for node in nodes:
        if name_of(node) == "_backend_from_string":
            module.graph.erase_node(node)


def _with_backends(allowed: list[str]) -> Callable[..., Any]:
    def attention(*args: Any, **kwargs: Any) -> Any:
        return attention_by(allowed, *args, **kwargs)

    return attention
