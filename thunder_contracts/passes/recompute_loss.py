"""Save a loss's logits in half precision, as Inductor does, and not their log-softmax in float32.

Eager lets the caller write to the logits before backward, so only the backend asks for this.
"""

from __future__ import annotations

import math
from collections import Counter

import thunder.torch as ltorch
from thunder.core.prims import PrimIDs
from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import autodiff as _autodiff
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts.ir.dynamo import FROM_BACKEND
from thunder_contracts.ir.primitives import primitives
from thunder_contracts.ir.proxies import static_shape, tensors_in
from thunder_contracts.ir.symbols import kind_of
from thunder_contracts.layout import costs
from thunder_contracts.passes.state import TraceState

_KEEP_VALUES = (PrimIDs.CONVERT_ELEMENT_TYPE, PrimIDs.RESHAPE, PrimIDs.SHALLOW_COPY)


def recompute_log_softmax(trace: TraceCtx, state: TraceState) -> TraceCtx:
    bsyms = trace.bound_symbols
    if not (_compilation.options().get(FROM_BACKEND) and _compilation.differentiates()):
        return trace
    producers = {tensor.name: bsym for bsym in bsyms for tensor in tensors_in(bsym.output)}
    readers = Counter(proxy.name for bsym in bsyms for proxy in bsym.flat_proxy_args)

    def steps_to(tensor: TensorProxy) -> list[BoundSymbol]:
        """Return the casts and reshapes that lead to `tensor` and to nothing else, first to last."""
        step = producers.get(tensor.name)
        if step is None or readers[tensor.name] > 1 or any(p.sym.id not in _KEEP_VALUES for p in primitives(step)):
            return []
        return [*steps_to(step.flat_proxy_args[0]), step]

    for loss in (bsym for bsym in bsyms if bsym.sym == ltorch.cross_entropy):
        wide, steps = loss.args[0], steps_to(loss.args[0])
        logits = steps[0].flat_proxy_args[0] if steps else wide
        spared = math.prod(static_shape(wide)) * (wide.dtype.bytes - logits.dtype.bytes)
        # To be saved, a padded product's result would have to be cut back, by a copy.
        is_padded = logits.name in producers and kind_of(producers[logits.name]) == "padded_result"
        if spared >= costs.WORTH_RECOMPUTING and not is_padded and not _autodiff.executor_grad_rule(loss):
            for line in (*steps, *(part for part in loss.subsymbols if part.sym == ltorch.log_softmax)):
                line.output.tags.add(ProxyTag.RECOMPUTE_IN_BACKWARD)
    return trace
