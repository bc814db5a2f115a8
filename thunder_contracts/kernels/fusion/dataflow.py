"""What fusion needs to know of a trace: each bound symbol's pass, and the memory that each view looks into."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.pytree import tree_iter, tree_map
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.primitives import at_any_depth, primitives
from thunder_contracts.ir.proxies import static_shape, static_value, tensors_in
from thunder_contracts.kernels.fusion import claims
from thunder_contracts.semantics.writes.views import PRIMITIVE_VIEWS


def is_copy_into(bsym: BoundSymbol) -> bool:
    return bsym.sym.id is PrimIDs.COPY_ or bsym.sym.name == "copy_"


def forward_and_backward(bsyms: Sequence[BoundSymbol], ending: BoundSymbol) -> tuple[list[BoundSymbol], ...]:
    """Split a joint trace's bound symbols as Thunder will: forward has what its results and writes need."""
    result = ending.args[0] if ending.args else None
    if not (isinstance(result, dict) and "fw_flat_out" in result):
        return list(bsyms), []
    needed = {leaf.name for leaf in tree_iter((result["fw_flat_out"], result["flat_args"])) if isinstance(leaf, Proxy)}
    forward, backward = [], []
    for bsym in reversed(bsyms):
        is_needed = bsym.sym.id is not PrimIDs.GET_GRAD and any(out.name in needed for out in bsym.flat_proxy_outs)
        if is_needed or bsym.sym.id is PrimIDs.UNPACK_TRIVIAL or (is_copy_into(bsym) and bsym.args[1].name in needed):
            forward.append(bsym)
            needed.update(proxy.name for proxy in (*bsym.flat_proxy_args, *bsym.flat_proxy_outs))
        else:
            backward.append(bsym)
    return forward[::-1], backward[::-1]


class Dataflow:
    """Which bound symbols of a trace are fusible or views, and whose memory is seen outside the regions.

    Attributes:
        has_writes: Whether some call may change a tensor. Then a value cannot be read later than the program reads it.
    """

    def __init__(self, bsyms: Sequence[BoundSymbol], can_fuse: Callable[[BoundSymbol], bool]) -> None:
        self._fusible = {id(bsym) for bsym in bsyms if can_fuse(bsym)}
        self._views: set[int] = set()
        self._roots: dict[str, TensorProxy] = {}
        self._computed: set[str] = set()
        self._on_meta: dict[str, torch.Tensor] = {}
        for bsym in bsyms:
            if self.is_fusible(bsym):
                self._visit(bsym)
        self._inputs = {t.name for b in bsyms if b.sym.id is PrimIDs.UNPACK_TRIVIAL for t in tensors_in(b.output)}
        self.has_writes = any(map(_may_write, bsyms))
        self._exposed: set[str] = set()
        for bsym in reversed(bsyms):
            # A reshape that is taken for a copy may turn out to be a view.
            passes_on = any(t.name in self._exposed for t in tensors_in(bsym.output)) and claims.is_view(bsym)
            if passes_on or not self.is_fusible(bsym):
                self._exposed.update(self.root(tensor).name for tensor in tensors_in(bsym.flat_args))

    def is_fusible(self, bsym: BoundSymbol) -> bool:
        return id(bsym) in self._fusible

    def is_view(self, bsym: BoundSymbol) -> bool:
        """Return whether `bsym` is fusible, and makes no new memory as far as the trace shows."""
        return id(bsym) in self._views

    def updates_an_input(self, bsym: BoundSymbol) -> bool:
        """Return whether `bsym` writes to an input under its first name, as Thunder does only if it has no aliases."""
        return is_copy_into(bsym) and bsym.args[1].name in self._inputs

    def root(self, tensor: TensorProxy) -> TensorProxy:
        return self._roots.get(tensor.name, tensor)

    def is_exposed(self, tensor: TensorProxy) -> bool:
        """Return whether the caller or a call outside the regions gets the memory of `tensor`."""
        return self.root(tensor).name in self._exposed

    def may_be_repeated(self, bsym: BoundSymbol) -> bool:
        """Return whether a fusible bound symbol gives the same result at any later time."""
        private = (self.root(t).name in self._computed and not self.is_exposed(t) for t in tensors_in(bsym.flat_args))
        return not self.has_writes or all(private)

    def _visit(self, bsym: BoundSymbol) -> None:
        source = next(tensors_in(bsym.flat_args), None)
        if source is not None and claims.is_view(bsym) and not self._copies(bsym, source):
            self._views.add(id(bsym))
            self._roots.update((output.name, self.root(source)) for output in tensors_in(bsym.output))
        else:
            self._computed.update(output.name for output in tensors_in(bsym.output))

    def _copies(self, bsym: BoundSymbol, source: TensorProxy) -> bool:
        """Return whether views copy what a region computes row-major. The region can then write that copy alone."""
        if self.root(source).name not in self._computed:
            return False
        base = self._on_meta.setdefault(source.name, torch.empty(static_shape(source), device="meta"))
        found = {source.name: base}
        for prim in primitives(bsym):
            given = found.get(prim.args[0].name, base)
            if prim.sym.id is PrimIDs.STRIDE_ORDER:
                found[prim.output.name] = given.contiguous()
            else:
                options = tree_map(static_value, (*prim.args[1:], *prim.kwargs.values()))
                found[prim.output.name] = PRIMITIVE_VIEWS[prim.sym.id](given, *options)
        self._on_meta.update(found)
        return any(view.untyped_storage() is not base.untyped_storage() for view in found.values())


def _may_write(bsym: BoundSymbol) -> bool:
    """Return whether `bsym` may write. This goes by name, since torch's executor has claimed Thunder's writes."""
    names = {sub.sym.name for sub in at_any_depth([bsym])}
    return bool(names & {"contract_write_done", "copy_", "update_aliases"}) or _thunder.is_in_place(bsym)
