"""Under Dynamo, Thunder lists which outputs have a gradient by the FX graph's, and asserts that the trace has as many.

It has fewer where one of the graph's is a number or a constant, as in Whisper's LayerDrop, and more after a write to
an input. And it leaves out an output that is an input in eager, as a needless `contiguous` is, and so its gradient.
"""

from __future__ import annotations

from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_iter
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.passes.state import TraceState


def recount_outputs(trace: TraceCtx, state: TraceState) -> TraceCtx:
    listed = _compilation.options().get("is_differentiable_outputs")
    outputs = list(tree_iter(trace.bound_symbols[-1].args[0]["output"]))
    if listed is not None and (subgraph := _dynamo.current_subgraph()):
        gradients = Gradients(trace)
        gradients.follow(trace.bound_symbols)
        reached = list(map(gradients.reach, outputs))
        examples = [node.meta.get("example_value") for node in list(subgraph.graph.nodes)[-1].all_input_nodes]
        # A tuple has one entry in the list and several in the trace, so the counts could agree by chance.
        if len(listed) == len(outputs) and not any(isinstance(example, (tuple, list)) for example in examples):
            in_eager = (getattr(example, "requires_grad", False) for example in examples)
            reached = [was or (now and eagers) for was, now, eagers in zip(listed, reached, in_eager)]
        # Autograd refuses to mark a number, such as a float that varies, as having no gradient.
        _compilation.options()["is_differentiable_outputs"] = [
            has or not isinstance(output, TensorProxy) for has, output in zip(reached, outputs)
        ]
    return trace
