"""Under Dynamo, Thunder lists which outputs have a gradient by the FX graph's, and asserts that the trace has as many.

It has fewer where one of the graph's is a number or a constant, as in Whisper's LayerDrop, and more after a write to
an input.
"""

from __future__ import annotations

from thunder.core.pytree import tree_iter
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.passes.state import TraceState


def recount_outputs(trace: TraceCtx, state: TraceState) -> TraceCtx:
    listed = _compilation.options().get("is_differentiable_outputs")
    outputs = list(tree_iter(trace.bound_symbols[-1].args[0]["output"]))
    if listed is not None and len(listed) != len(outputs):
        gradients = Gradients(trace)
        gradients.follow(trace.bound_symbols)
        _compilation.options()["is_differentiable_outputs"] = list(map(gradients.reach, outputs))
    return trace
