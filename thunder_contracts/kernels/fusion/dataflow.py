"""What fusing needs to know of a trace's lines: which pass each belongs to, and which memory each view looks into."""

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


def forward_and_backward(lines: Sequence[BoundSymbol], ending: BoundSymbol) -> tuple[list[BoundSymbol], ...]:
    """Part the lines of a joint trace as Thunder will: forward has what its results and writes need."""
    result = ending.args[0] if ending.args else None
    if not (isinstance(result, dict) and "fw_flat_out" in result):
        return list(lines), []
    needed = {leaf.name for leaf in tree_iter((result["fw_flat_out"], result["flat_args"])) if isinstance(leaf, Proxy)}
    forward, backward = [], []
    for line in reversed(lines):
        is_needed = line.sym.id is not PrimIDs.GET_GRAD and any(out.name in needed for out in line.flat_proxy_outs)
        if is_needed or line.sym.id is PrimIDs.UNPACK_TRIVIAL or (is_copy_into(line) and line.args[1].name in needed):
            forward.append(line)
            needed.update(proxy.name for proxy in (*line.flat_proxy_args, *line.flat_proxy_outs))
        else:
            backward.append(line)
    return forward[::-1], backward[::-1]


class Dataflow:
    """The lines of a trace, classed.

    Attributes:
        has_writes: Whether some line may change a tensor. Then a value cannot be read later than the program reads it.
    """

    def __init__(self, lines: Sequence[BoundSymbol], can_fuse: Callable[[BoundSymbol], bool]) -> None:
        self._fusible = {id(line) for line in lines if can_fuse(line)}
        self._views: set[int] = set()
        self._roots: dict[str, TensorProxy] = {}
        self._computed: set[str] = set()
        self._on_meta: dict[str, torch.Tensor] = {}
        for line in lines:
            if self.is_fusible(line):
                self._visit(line)
        self._inputs = {t.name for b in lines if b.sym.id is PrimIDs.UNPACK_TRIVIAL for t in tensors_in(b.output)}
        self.has_writes = any(map(_may_write, lines))
        self._exposed: set[str] = set()
        for line in reversed(lines):
            # A reshape that is taken for a copy may turn out to be a view.
            passes_on = any(t.name in self._exposed for t in tensors_in(line.output)) and claims.is_view(line)
            if passes_on or not self.is_fusible(line):
                self._exposed.update(self.root(tensor).name for tensor in tensors_in(line.flat_args))

    def is_fusible(self, line: BoundSymbol) -> bool:
        return id(line) in self._fusible

    def is_view(self, line: BoundSymbol) -> bool:
        """Return whether `line` is fusible, and makes no new memory as far as the trace shows."""
        return id(line) in self._views

    def updates_an_input(self, line: BoundSymbol) -> bool:
        """Return whether `line` writes to an input under its first name, as Thunder does only if it has no aliases."""
        return is_copy_into(line) and line.args[1].name in self._inputs

    def root(self, tensor: TensorProxy) -> TensorProxy:
        return self._roots.get(tensor.name, tensor)

    def is_exposed(self, tensor: TensorProxy) -> bool:
        """Return whether the caller or a line outside the regions gets the memory of `tensor`."""
        return self.root(tensor).name in self._exposed

    def may_be_repeated(self, line: BoundSymbol) -> bool:
        """Return whether a fusible line gives the same result at any later time."""
        private = (self.root(t).name in self._computed and not self.is_exposed(t) for t in tensors_in(line.flat_args))
        return not self.has_writes or all(private)

    def _visit(self, line: BoundSymbol) -> None:
        source = next(tensors_in(line.flat_args), None)
        if source is not None and claims.is_view(line) and not self._copies(line, source):
            self._views.add(id(line))
            self._roots.update((output.name, self.root(source)) for output in tensors_in(line.output))
        else:
            self._computed.update(output.name for output in tensors_in(line.output))

    def _copies(self, line: BoundSymbol, source: TensorProxy) -> bool:
        """Return whether views copy what a region computes row-major. The region can then write that copy alone."""
        if self.root(source).name not in self._computed:
            return False
        base = self._on_meta.setdefault(source.name, torch.empty(static_shape(source), device="meta"))
        found = {source.name: base}
        for part in (part for part in primitives(line) if not claims.counts(part)):
            given = found.get(part.args[0].name, base)
            if part.sym.id is PrimIDs.STRIDE_ORDER:
                found[part.output.name] = given.contiguous()
            else:
                options = tree_map(static_value, (*part.args[1:], *part.kwargs.values()))
                found[part.output.name] = PRIMITIVE_VIEWS[part.sym.id](given, *options)
        self._on_meta.update(found)
        return any(view.untyped_storage() is not base.untyped_storage() for view in found.values())


def _may_write(line: BoundSymbol) -> bool:
    """By now, torch's executor has claimed Thunder's writes, and its operators have their names alone."""
    names = {part.sym.name for part in at_any_depth([line])}
    return bool(names & {"contract_write_done", "copy_", "update_aliases"}) or _thunder.is_in_place(line)
