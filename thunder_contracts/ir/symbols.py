"""The lines that this package puts into traces: its own, and others' with their tensors replaced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from inspect import Signature
from typing import Any

from thunder.core.prims import OpTags
from thunder.core.proxies import Proxy, TensorProxy, variableify
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx, from_trace, tracectx
from thunder.extend import Executor, FusionExecutor, OperatorExecutor

from thunder_contracts._compat import thunder as _thunder

executor = OperatorExecutor("contracts")
"""Owns the package's symbols. It claims nothing, so it need not be in anyone's list of executors."""


def kind_of(bsym: BoundSymbol) -> str | None:
    """Return the kind that `bind` gave a line, or None if it is not one of this package's."""
    return bsym.sym.name.removeprefix("contract_").rstrip("0123456789") if bsym.sym.executor is executor else None


def bind(
    kind: str, number: int, function: Callable[..., Any], args: Sequence[Proxy], output: Any, why: str, at: BoundSymbol
) -> BoundSymbol:
    """Return an executable line that calls `function`, with `why` as its comment and the source line of `at`.

    A trace looks functions up by name, so each function of one kind needs a number of its own.
    """
    tags = (OpTags.DONT_DCE,) if output is None else ()
    symbol = _thunder.operator(executor, f"contract_{kind}{number}", function, tags=tags)
    bsym = symbol.bind(*args, output=output)
    bsym.header, bsym.source_filename, bsym.source_positions = why, at.source_filename, at.source_positions
    return bsym


def renamed(tree: Any, tensors: dict[str, TensorProxy]) -> Any:
    return tree_map(lambda leaf: tensors.get(leaf.name, leaf) if isinstance(leaf, TensorProxy) else leaf, tree)


def with_tensors(
    bsym: BoundSymbol, old: Sequence[TensorProxy], new: Sequence[TensorProxy], outputs: dict[str, TensorProxy]
) -> BoundSymbol:
    """Return `bsym` with a tensor for each slot, and some outputs renamed."""
    by_slot = iter(new)
    args, kwargs = tree_map(lambda a: next(by_slot) if isinstance(a, TensorProxy) else a, (bsym.args, bsym.kwargs))
    output = renamed(bsym.output, outputs)
    swaps = {variableify(before): after for before, after in zip(old, new) if after is not before}
    swaps.update((variableify(o), outputs[o.name]) for o in bsym.flat_proxy_outs if o.name in outputs)
    subsymbols = [subsymbol.from_bsym_swap_proxies(swaps) for subsymbol in bsym.subsymbols]
    return _thunder.rebound(bsym, args=args, kwargs=kwargs, output=output, subsymbols=subsymbols)


def with_lines(trace: TraceCtx, bsyms: Iterable[BoundSymbol]) -> TraceCtx:
    """Return a trace like `trace` that has these lines, or `trace` itself if they are the very lines that it has."""
    changed = from_trace(trace)
    with tracectx(changed):  # A generator may make new proxies.
        changed.bound_symbols = list(bsyms)
    same = list(map(id, changed.bound_symbols)) == list(map(id, trace.bound_symbols))
    return trace if same else changed


def signatures_of(owner: Executor) -> list[Signature]:
    """Return the signature of each operator that an executor has so far, and of its fusions."""
    fusions = [Symbol("fusion", is_fusion=True)] if isinstance(owner, FusionExecutor) else []
    return [_thunder.signature_of(symbol) for symbol in (*owner.opmap.values(), *fusions)]
