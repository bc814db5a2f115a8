"""Cures for `thunderfx`, which splits Dynamo's graph between Thunder and Inductor.

Inductor compiles its partitions for the first call's numbers, and nothing checks those. Dynamo's node for an
`autograd.Function` may give a tuple of one tensor, and Thunder then gives the tensor alone, so that what takes the
first item gets its first row. Thunder also ignores `mark_non_differentiable`.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from thunder.core.module import ThunderModule
from thunder.core.trace import TraceCtx
from torch import fx

from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts._compat import shapes as _shapes
from thunder_contracts.ir.fx import example
from thunder_contracts.semantics.for_each_layout import ForEachLayout
from thunder_contracts.state import TraceState


def compile_other_parts_for_each_size(trace: TraceCtx, state: TraceState) -> TraceCtx:
    call = _dynamo.call_of_current_subgraph()
    if call and any(_shapes.is_symbolic(example(node)) for node in call.graph.find_nodes(op="placeholder")):
        for node, partition in _dynamo.inductors_parts(call.graph):
            if not isinstance(partition.compiled_fn, partial):
                is_single = any(user.target is not operator.getitem for user in node.users)
                compiled = ForEachLayout(partition.graph_module, "A part of the graph")
                partition.compiled_fn = partial(_run, compiled, is_single)
    return trace


def _run(compiled: ForEachLayout, is_single: bool, *args: Any) -> Any:
    """Call `compiled`, and unpack its result if `is_single`. Inductor returns a graph's only result in a tuple."""
    results = compiled(*args)
    return results[0] if is_single and isinstance(results, (tuple, list)) and len(results) == 1 else results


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


def single_results(trace: TraceCtx, state: TraceState) -> Iterator[str]:
    """Yield the name for the report, if `restore_results` has had a tuple of one tensor to restore."""
    root = _dynamo.current_subgraph()
    if root is not None and any(len(node.meta["example_value"]) == 1 for node in _functions(root)):
        yield "autograd.Function"
