"""Rewrites ahead of grouping. They reach across regions and passes, which Inductor cannot."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import thunder.torch as ltorch
from thunder.core.proxies import Proxy, variableify
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.primitives import permutation_of
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.symbols import replaced
from thunder_contracts.kernels.fusion.dataflow import Dataflow


def merged(passes: Sequence[Sequence[BoundSymbol]], flow: Dataflow) -> list[list[BoundSymbol]]:
    """Return the bound symbols of each pass, without those that repeat an earlier one of their region.

    Autocast's casts of one tensor for three products are such. What leaves the regions is left alone, since
    someone may write to it.
    """
    swaps: dict[Any, Proxy] = {}
    first_names: dict[str, str] = {}
    results = []
    for bsyms in passes:
        earlier: dict[str, BoundSymbol] = {}
        results.append(kept := list[BoundSymbol]())
        for bsym in bsyms:
            if not flow.is_fusible(bsym):
                earlier.clear()
                kept.append(bsym)
                continue
            first = earlier.setdefault(_described(bsym, first_names), bsym)
            pairs = list(zip(tensors_in(bsym.output), tensors_in(first.output)))
            first_names.update((new.name, old.name) for new, old in pairs)
            if first is not bsym and not flow.is_view(bsym) and not any(flow.is_exposed(t) for p in pairs for t in p):
                swaps.update((variableify(new), old) for new, old in pairs)
            else:
                is_stale = any(variableify(arg) in swaps for arg in bsym.flat_proxy_args)
                kept.append(_thunder.swapped(bsym, swaps) if is_stale else bsym)
    return results


def _described(bsym: BoundSymbol, first_names: dict[str, str]) -> str:
    def described(leaf: Any) -> Any:
        return (first_names.get(leaf.name, leaf.name),) if isinstance(leaf, Proxy) else leaf

    return repr((bsym.sym.id, tree_map(described, (bsym.args, bsym.kwargs))))


def without_transposed_products(
    bsyms: Sequence[BoundSymbol], ending: BoundSymbol, can_fuse: Callable[[BoundSymbol], bool], trace: TraceCtx
) -> list[BoundSymbol]:
    """Compute `(a @ b).T` as `b.T @ a.T`. A weight's gradient then lies as the weight does, and autograd keeps it."""
    readers = Counter(arg.name for bsym in (*bsyms, ending) for arg in bsym.flat_proxy_args)
    products = {
        bsym.output.name: bsym
        for bsym in bsyms
        if bsym.sym.name == "matmul" and all(arg.ndim == 2 for arg in bsym.args) and readers[bsym.output.name] == 1
        if can_fuse(bsym)
    }

    def rewritten(bsym: BoundSymbol) -> list[BoundSymbol]:
        product = products.get(getattr(bsym.args[0], "name", "")) if bsym.args and can_fuse(bsym) else None
        if product is None or permutation_of(bsym) != (1, 0):
            return [bsym]
        return replaced(trace, bsym, lambda *args, **kwargs: ltorch.matmul(product.args[1].mT, product.args[0].mT))

    return [new for bsym in bsyms for new in rewritten(bsym)]
