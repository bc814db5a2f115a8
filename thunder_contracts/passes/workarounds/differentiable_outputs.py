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
from thunder_contracts._compat.entries import DIFFERENTIABLE
from thunder_contracts.ir.fx import example
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.passes.state import TraceState


def recount_outputs(trace: TraceCtx, state: TraceState) -> TraceCtx:
    if (listed := _compilation.options().get(DIFFERENTIABLE)) is None:
        return trace
    outputs = list(tree_iter(trace.bound_symbols[-1].args[0]["output"]))
    gradients = Gradients(trace)
    gradients.follow(trace.bound_symbols)
    reached = list(map(gradients.reach, outputs))
    if _compilation.is_for_the_backend():  # It lists eager's answers, but the passes may have added outputs.
        reached[: len(listed)] = listed
    elif subgraph := _dynamo.current_subgraph():
        examples = list(map(example, subgraph.graph.output_node().all_input_nodes))
        # A tuple has one entry in the list and several in the trace, so the counts could agree by chance.
        if len(listed) == len(outputs) and not any(isinstance(each, (tuple, list)) for each in examples):
            in_eager = (getattr(each, "requires_grad", False) for each in examples)
            reached = [was or (now and eagers) for was, now, eagers in zip(listed, reached, in_eager)]
    else:
        return trace
    # Autograd refuses to mark a number, such as a float that varies, as having no gradient.
    flags = [has or not isinstance(output, TensorProxy) for has, output in zip(reached, outputs)]
    _compilation.options()[DIFFERENTIABLE] = flags
    return trace
