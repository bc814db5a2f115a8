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
    """Return the lines of each pass, without those that repeat an earlier one of their region.

    Autocast's casts of one tensor for three products are such. What leaves the regions is left alone, since
    someone may write to it.
    """
    swaps: dict[Any, Proxy] = {}
    first_names: dict[str, str] = {}
    results = []
    for lines in passes:
        earlier: dict[str, BoundSymbol] = {}
        results.append(kept := list[BoundSymbol]())
        for line in lines:
            if not flow.is_fusible(line):
                earlier.clear()
                kept.append(line)
                continue
            first = earlier.setdefault(_described(line, first_names), line)
            pairs = list(zip(tensors_in(line.output), tensors_in(first.output)))
            first_names.update((new.name, old.name) for new, old in pairs)
            if first is not line and not flow.is_view(line) and not any(flow.is_exposed(t) for p in pairs for t in p):
                swaps.update((variableify(new), old) for new, old in pairs)
            else:
                is_stale = any(variableify(arg) in swaps for arg in line.flat_proxy_args)
                kept.append(_thunder.swapped(line, swaps) if is_stale else line)
    return results


def _described(line: BoundSymbol, first_names: dict[str, str]) -> str:
    def described(leaf: Any) -> Any:
        return (first_names.get(leaf.name, leaf.name),) if isinstance(leaf, Proxy) else leaf

    return repr((line.sym.id, tree_map(described, (line.args, line.kwargs))))


def without_transposed_products(
    lines: Sequence[BoundSymbol], ending: BoundSymbol, can_fuse: Callable[[BoundSymbol], bool], trace: TraceCtx
) -> list[BoundSymbol]:
    """Compute `(a @ b).T` as `b.T @ a.T`. A weight's gradient then lies as the weight does, and autograd keeps it."""
    readers = Counter(arg.name for line in (*lines, ending) for arg in line.flat_proxy_args)
    products = {
        line.output.name: line
        for line in lines
        if line.sym.name == "matmul" and all(arg.ndim == 2 for arg in line.args) and readers[line.output.name] == 1
        if can_fuse(line)
    }

    def rewritten(line: BoundSymbol) -> list[BoundSymbol]:
        product = products.get(getattr(line.args[0], "name", "")) if line.args and can_fuse(line) else None
        if product is None or permutation_of(line) != (1, 0):
            return [line]
        return replaced(trace, line, lambda *args, **kwargs: ltorch.matmul(product.args[1].mT, product.args[0].mT))

    return [new for line in lines for new in rewritten(line)]
