"""Give a result memory of its own where it has that in eager. Else a later write to it would reach an argument.

nvFuser answers a `clone`, or a `cat` of one tensor with empty ones, with that tensor. Thunder makes
`repeat_interleave` of views alone.
"""

from __future__ import annotations

import torch
from thunder.core.prims import PrimIDs
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.core.transforms import get_grad, put_grad, register_grad
from thunder.extend import FusionExecutor

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.primitives import primitives, viewed_arguments
from thunder_contracts.ir.proxies import static_shape, tensors_in
from thunder_contracts.ir.symbols import executor, inherit, rewritten, with_tensors
from thunder_contracts.semantics.writes.memory import Memory, has_write
from thunder_contracts.semantics.writes.stores import shares_memory
from thunder_contracts.semantics.writes.views import views_of
from thunder_contracts.state import TraceState


def _apart(result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return result.clone() if shares_memory(result, source) else result


apart = executor.register_operator("contract_apart", meta=lambda result, source: TensorProxy(like=result), fn=_apart)
"""Makes the program's own copy, if the executor has not."""


def _gradient(result: TensorProxy, source: TensorProxy) -> TensorProxy:
    own = apart(result, source)
    put_grad(result, get_grad(own))
    return own


register_grad(apart, _gradient)


def _is_made_of_views(bsym: BoundSymbol) -> bool:
    is_pure = _thunder.is_composite(bsym) and not has_write(bsym)
    return is_pure and bool(viewed_arguments(bsym).get(bsym.output.name)) and not any(views_of(bsym))


def _may_be_elided(bsym: BoundSymbol) -> bool:
    copies = (prim.sym.id in (PrimIDs.CLONE, PrimIDs.CAT, PrimIDs.PAD) for prim in primitives(bsym))
    return bsym.output.device.type == "cuda" and any(copies)


def with_own_memory(trace: TraceCtx, memory: Memory, state: TraceState) -> TraceCtx:
    """Return `trace` with a copy after each call whose result the caller gets, if an executor may leave that out."""
    has_fuser = any(isinstance(other, FusionExecutor) for other in state.executors)

    def replacement(bsym: BoundSymbol) -> list[BoundSymbol]:
        given = list(tensors_in((bsym.args, bsym.kwargs)))
        sources = [tensor for tensor in given if 0 not in static_shape(tensor)]
        is_returned = len(sources) == 1 and isinstance(bsym.output, TensorProxy) and memory.may_be_returned(bsym.output)
        if not (is_returned and (_is_made_of_views(bsym) or (has_fuser and _may_be_elided(bsym)))):
            return [bsym]
        made = TensorProxy(like=bsym.output)
        added = [
            with_tensors(bsym, given, given, {bsym.output.name: made}),
            apart.bind(made, *sources, output=bsym.output),
        ]
        inherit(added, bsym)
        return added

    return rewritten(trace, replacement)
