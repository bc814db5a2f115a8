"""Dynamo's node for an `autograd.Function` may give a tuple of one tensor, and Thunder then gives the tensor alone.

What takes the tuple's first item gets the tensor's first row. Thunder also ignores `mark_non_differentiable`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from thunder.core.module import ThunderModule
from thunder.core.trace import TraceCtx
from torch import fx

from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts.passes.state import TraceState
from thunder_contracts.record import Workaround


def restore_results(model: ThunderModule) -> None:
    for module in (module for module in model.modules() if isinstance(module, fx.GraphModule)):
        if nodes := [node for node in _functions(module) if all(user.target is not _results for user in node.users)]:
            for node in nodes:
                with module.graph.inserting_after(node):
                    results = module.graph.call_function(
                        _results, (node, node.kwargs.get("non_differentiable_idx", ()))
                    )
                node.replace_all_uses_with(results, lambda user: user.target is not _results)
            _dynamo.recompile(module)


def _functions(module: fx.GraphModule) -> Iterator[fx.Node]:
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.autograd_function_apply):
        if isinstance(node.meta.get("example_value"), (tuple, list)):
            yield node


def _results(given: Any, constant: Sequence[int]) -> tuple[Any, ...]:
    results = given if isinstance(given, (tuple, list)) else (given,)
    return tuple([result.detach() if index in constant else result for index, result in enumerate(results)])


def note_single_results(trace: TraceCtx, state: TraceState) -> TraceCtx:
    root = _dynamo.current_subgraph()
    if root is not None and any(len(node.meta["example_value"]) == 1 for node in _functions(root)):
        state.workarounds.append(Workaround("autograd.Function", "Thunder takes the first row of its result", None))
    return trace
