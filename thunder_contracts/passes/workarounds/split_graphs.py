"""Under `thunderfx`, Inductor compiles its parts of a graph for the first call's numbers, and nothing checks those."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

from thunder.core.trace import TraceCtx

from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts._compat import fakes as _fakes
from thunder_contracts.ir.fx import example
from thunder_contracts.passes.state import TraceState
from thunder_contracts.runtime.for_each_layout import ForEachLayout


def compile_other_parts_for_each_size(trace: TraceCtx, state: TraceState) -> TraceCtx:
    call = _dynamo.call_of_current_subgraph()
    if call and any(_fakes.is_symbolic(example(node)) for node in call.graph.find_nodes(op="placeholder")):
        for node, part in _dynamo.inductors_parts(call.graph):
            if not isinstance(part.compiled_fn, partial):
                is_single = any(user.target is not operator.getitem for user in node.users)
                compiled = ForEachLayout(part.graph_module, "A part of the graph")
                part.compiled_fn = partial(_run, compiled, is_single)
    return trace


def _run(compiled: ForEachLayout, is_single: bool, *args: Any) -> Any:
    """Once Inductor has compiled a graph, that returns its only result in a tuple."""
    results = compiled(*args)
    return results[0] if is_single and isinstance(results, (tuple, list)) and len(results) == 1 else results
