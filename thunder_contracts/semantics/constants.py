"""Tell Thunder which tensors no gradient reaches. It would apply its gradient rules to them all the same.

It then passes zeros through `detach`. A weight gets those where eager gives it None, and an infinite slope turns them
into NaN. It also asks a `torch.library` operator for the gradient of every argument, and that may have none.
"""

from __future__ import annotations

from thunder.core.proxies import ProxyTag
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir import history
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.symbols import rewritten
from thunder_contracts.state import TraceState


def mark_constants(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Tag the results of `detach`, of what follows from those alone, and of an operator that no gradient reaches.

    A `detach` inside another symbol is left alone: it may be an `autograd.Function`'s result, which has a gradient.
    """
    gradients, detached = Gradients.of(trace), set[str]()

    def marked(bsym: BoundSymbol) -> list[BoundSymbol]:
        tensors = list(tensors_in((bsym.args, bsym.kwargs)))
        if bsym.sym.executor is history.executor:
            wanted = tuple(map(gradients.reach, tensors))
            if not any(wanted):
                _tag(bsym)
            elif _compilation.gets_a_backward(bsym) and not state.call(bsym).written:
                return [_thunder.rebound(bsym, kwargs={**bsym.kwargs, history.HISTORY: wanted})]
        elif bsym.sym.executor is None and state.options.mode != "audit":
            inputs = list(filter(_thunder.is_inexact, tensors))
            are_constant = all(ProxyTag.DETACHED_AUTOGRAD_GRAPH in tensor.tags for tensor in inputs)
            if bsym.sym.id == "torch.detach" or (are_constant and any(tensor.name in detached for tensor in inputs)):
                detached.update(tensor.name for tensor in tensors_in(bsym.output))
                _tag(bsym)
        return [bsym]

    return rewritten(trace, marked)


def _tag(bsym: BoundSymbol) -> None:
    for output in tensors_in([bsym.output]):
        output.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
