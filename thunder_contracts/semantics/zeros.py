"""Which tensors of a backward pass are zero, or not computed in eager, because an incoming gradient is missing."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts.ir.primitives import at_any_depth, is_elementwise
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.sources import Origin

_TERMS = {
    "CONVERT_ELEMENT_TYPE DIV NEG CAT": (0,),
    "ADD SUB PAD": (0, 1),
    "WHERE": (1, 2),
    "INDEX_ADD INDEX_PUT SCATTER_ADD": (0, 2),
}
TERMS = {PrimIDs[name]: positions for names, positions in _TERMS.items() for name in names.split()}
"""These give zeros if all the arguments at these positions are zero."""
PRODUCTS = (PrimIDs.CONVOLUTION, PrimIDs.LINEAR, PrimIDs.MATMUL, PrimIDs.MUL)
"""These do if one of their first two is, and they have no bias."""


class Zeros:
    """Follows the missing gradients through the calls that it is shown, in order.

    As in eager, the backward of a call that gets no gradient at all gives none. If it gets some, the rest are zero.

    Args:
        bsyms: The whole backward.
        missing: The names of the incoming gradients that are None.
        present: Those of the others.
    """

    def __init__(self, bsyms: Sequence[BoundSymbol], missing: Iterable[str], present: Iterable[str]) -> None:
        self._missing, self._present = set(missing), set(present)
        self._constant: set[str] = set()
        """The zeros that the trace makes in any case."""
        self._running: set[Origin] = set()
        """The calls of forward whose backward gets a gradient."""
        for bsym in _unfused(bsyms):
            if not self._present.isdisjoint(tensor.name for tensor in tensors_in((bsym.args, bsym.kwargs))):
                made = (sub.output for sub in at_any_depth([bsym]))
                self._present.update(tensor.name for tensor in tensors_in(list(made)))
                self._running.update(_origins(bsym))

    def is_missing(self, value: Any) -> bool:
        return isinstance(value, Proxy) and value.name in self._missing

    def gives_only_zeros(self, bsym: BoundSymbol) -> bool:
        """Return whether each result of `bsym` is missing too. If only some are, all count as present."""
        if bsym.sym.id in (PrimIDs.UNPACK_SEQUENCE, PrimIDs.UNPACK_TRIVIAL):
            return False
        given = {arg.name for arg in bsym.flat_proxy_args}
        if (origins := _origins(bsym)) and self._running.isdisjoint(origins) and self._reads_only_missing(bsym):
            self._missing.update(output.name for output in tensors_in([bsym.output]))
        else:
            self._follow(bsym)
        outputs = bsym.flat_proxy_outs
        is_missing = bool(outputs) and all(map(self.is_missing, outputs))
        if not is_missing:
            self._missing -= {output.name for sub in at_any_depth([bsym]) for output in sub.flat_proxy_outs} - given
        return is_missing

    def _follow(self, bsym: BoundSymbol) -> None:
        names = [output.name for output in tensors_in([bsym.output])]
        if bsym.sym.id is PrimIDs.FULL and self._is_zero(bsym.args[1]):
            self._constant.update(names)
        elif bsym.subsymbols:
            for sub in bsym.subsymbols:
                self._follow(sub)
        elif self._keeps_zeros(bsym):
            self._missing.update(names)

    def _keeps_zeros(self, primitive: BoundSymbol) -> bool:
        """Return whether a call without subsymbols gives zeros. A view, a sum or a gradient's kernel is linear."""
        if primitive.sym.id in PRODUCTS:
            return any(map(self.is_missing, primitive.args[:2])) and not any(
                True for _ in tensors_in(primitive.args[2:])
            )
        if positions := TERMS.get(primitive.sym.id):
            given = (primitive.args[position] for position in positions)
            terms = [term for arg in given for term in (arg if isinstance(arg, (tuple, list)) else [arg])]
            return any(map(self.is_missing, terms)) and all(map(self._is_zero, terms))
        return not is_elementwise(primitive) and self._reads_only_missing(primitive)

    def _reads_only_missing(self, bsym: BoundSymbol) -> bool:
        """Return whether `bsym` reads a missing gradient, and no other gradient."""
        names = {tensor.name for tensor in tensors_in((bsym.args, bsym.kwargs))}
        return not names.isdisjoint(self._missing) and (names - self._missing).isdisjoint(self._present)

    def _is_zero(self, value: Any) -> bool:
        return value.name in self._missing or value.name in self._constant if isinstance(value, Proxy) else value == 0


def _origins(bsym: BoundSymbol) -> Collection[Origin]:
    """Return the calls of forward to whose backward `bsym` belongs. The sum of two gradients belongs to none."""
    return [tag for tag in bsym.tags if isinstance(tag, Origin)]


def _unfused(bsyms: Iterable[BoundSymbol]) -> Iterator[BoundSymbol]:
    for bsym in bsyms:
        yield from bsym.subsymbols if bsym.sym.is_fusion else [bsym]
