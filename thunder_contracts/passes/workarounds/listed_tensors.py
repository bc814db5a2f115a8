"""Where Thunder differentiates an operator by calling torch, as it does `vstack`, tensors in a list get no gradient."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from thunder.core.prims import OpTags
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_flatten
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx
from thunder.core.transforms import augmented_forward_impls, backward_impls, get_grad, put_grad, register_grad

from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.symbols import replaced, with_lines
from thunder_contracts.passes.state import TraceState


def calls_with_listed_tensors(trace: TraceCtx, state: TraceState) -> Iterator[BoundSymbol]:
    gradients = Gradients(trace)
    for bsym in trace.bound_symbols:
        gradients.follow([bsym])
        if OpTags.AUTO_REGISTERED in (bsym.sym.tags or ()) and gradients.reach(bsym.output):
            lists = [arg for arg in bsym.args if isinstance(arg, (list, tuple))]
            yield from [bsym] if gradients.reach(lists) else []


def differentiate_listed_tensors(trace: TraceCtx, state: TraceState) -> TraceCtx:
    chosen = set(map(id, calls_with_listed_tensors(trace, state)))
    lines = (replaced(trace, b, _with_gradients(b.sym)) if id(b) in chosen else [b] for b in trace.bound_symbols)
    return with_lines(trace, (line for some in lines for line in some))


@cache
def _with_gradients(symbol: Symbol) -> Symbol:
    twin = Symbol(f"{symbol.name}_with_gradients", meta=symbol, id=f"thunder_contracts.{symbol.id}")
    register_grad(twin, partial(_gradients, symbol))
    return twin


def _gradients(symbol: Symbol, *args: Any, **kwargs: Any) -> Any:
    results, saved = augmented_forward_impls[symbol.id](*args, **kwargs)
    gradients = backward_impls[symbol.id](*saved, *map(get_grad, tensors_in(results)))
    for tensor, gradient in zip(tree_flatten(args)[0], tree_flatten(gradients)[0]):
        if isinstance(tensor, TensorProxy) and gradient is not None:
            put_grad(tensor, gradient)
    return results
