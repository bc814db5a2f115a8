"""The lines that this package puts into traces: its own, and others' with their tensors replaced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from thunder.core.prims import OpTags
from thunder.core.proxies import Proxy, TensorProxy, variableify
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol
from thunder.extend import OperatorExecutor

from thunder_contracts import _compat

executor = OperatorExecutor("contracts")
"""Owns the package's symbols. It claims nothing, so it need not be in anyone's list of executors."""


@dataclass(frozen=True)
class _Kind:
    name: str


def kind_of(bsym: BoundSymbol) -> str | None:
    """Return the kind that `bind` gave a line."""
    return next((tag.name for tag in bsym.sym.tags or () if isinstance(tag, _Kind)), None)


def bind(
    kind: str, number: int, function: Callable[..., Any], args: Sequence[Proxy], output: Any, why: str, at: BoundSymbol
) -> BoundSymbol:
    """Return an executable line that calls `function`, with `why` as its comment and the source line of `at`.

    A trace looks functions up by name, so each function of one kind needs a number of its own.
    """
    tags = (_Kind(kind), *([OpTags.DONT_DCE] if output is None else []))
    symbol = _compat.operator(executor, f"contract_{kind}{number}", function, tags=tags)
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
    return _compat.rebound(bsym, args=args, kwargs=kwargs, output=output, subsymbols=subsymbols)
