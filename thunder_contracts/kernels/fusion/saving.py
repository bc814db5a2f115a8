"""Choose what forward saves: the minimum cut, which moves the fewest bytes. Backward's regions recompute the rest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import networkx
from thunder.core.prims import PrimIDs
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts.ir.in_torch import Kind
from thunder_contracts.ir.proxies import static_bytes, tensors_in
from thunder_contracts.kernels.fusion import claims
from thunder_contracts.kernels.fusion.dataflow import Dataflow
from thunder_contracts.semantics.autocast import WRITTEN_CAST

_SOURCE, _SINK = ("source", ""), ("sink", "")


def recomputed(
    forward: Sequence[BoundSymbol], backward: Sequence[BoundSymbol], results: Any, flow: Dataflow
) -> dict[str, BoundSymbol]:
    """Return, by name, the producer of each tensor of `forward` that a region of `backward` should not be given.

    `results` are the tensors that the caller gets.
    """
    values = _Forward(forward, flow)
    wanted, kept = values.read_by(backward)
    # The caller may overwrite its tensors before backward, unless eager saves them too.
    theirs = {flow.root(tensor).name for tensor in (*tensors_in(results), *values.inputs)}
    theirs -= {values.source_of(name, stop_at=WRITTEN_CAST) for name in wanted}
    edges: list[Any] = []
    for name in values.upstream_of(wanted, kept):
        bsym = values.repeatable.get(name)
        sources = [] if bsym is None or name in kept else list(tensors_in(bsym.flat_args))
        if bsym is None or name in kept or any(flow.root(source).name in theirs for source in sources):
            edges.append((_SOURCE, ("in", name), {}))
        else:
            edges += [(("out", source.name), ("in", name), {}) for source in sources]
        is_view = bsym is not None and flow.is_view(bsym) and name not in kept
        cost = {} if is_view and not any(flow.root(s).name in theirs for s in sources) else values.cost(name, kept)
        edges.append((("in", name), ("out", name), cost))
        edges += [(("out", name), _SINK, {})] * (name in wanted)
    later = {name for side, name in _behind_the_cut(edges) if side == "in"}
    return {name: bsym for name, bsym in values.repeatable.items() if name in later and name not in kept}


def _behind_the_cut(edges: list[Any]) -> Iterator[tuple[str, str]]:
    """Yield the nodes on the sink's side. Products split the graph into small pieces, each with its minimum cut."""
    graph = networkx.DiGraph(edges)
    graph.add_nodes_from([_SOURCE, _SINK])
    for piece in networkx.weakly_connected_components(graph.subgraph(set(graph) - {_SOURCE, _SINK})):
        subgraph = graph.subgraph([*piece, _SOURCE, _SINK]).copy()
        yield from networkx.minimum_cut(subgraph, _SOURCE, _SINK)[1][1]


class _Forward:
    """The tensors of a forward pass.

    Attributes:
        inputs: Those that it is given.
        repeatable: The producer of each one that a kernel of backward could compute on the way.
    """

    def __init__(self, bsyms: Sequence[BoundSymbol], flow: Dataflow) -> None:
        self._flow = flow
        self._producers = {tensor.name: bsym for bsym in bsyms for tensor in tensors_in(bsym.output)}
        self._tensors = {tensor.name: tensor for bsym in bsyms for tensor in tensors_in(bsym.output)}
        self.inputs = [t for bsym in bsyms if bsym.sym.name == "unpack_trivial" for t in tensors_in(bsym.output)]
        self._written = self._written_anyway(bsyms)
        self.repeatable = {
            name: bsym
            for name, bsym in self._producers.items()
            if flow.is_fusible(bsym) and flow.may_be_repeated(bsym)
            if claims.kinds_of(bsym) <= claims.POINTWISE | claims.VIEWS | {Kind.POINTWISE}
            if flow.is_view(bsym) or name not in self._written
        }

    def _ends_a_kernel(self, bsym: BoundSymbol) -> bool:
        return not self._flow.is_fusible(bsym) or not claims.PRODUCTS.isdisjoint(claims.kinds_of(bsym))

    def _written_anyway(self, bsyms: Sequence[BoundSymbol]) -> set[str]:
        """Return what forward has in memory even if unsaved: what a product or its like separates from a use."""
        written, depths = set[str](), dict[str, int]()
        for bsym in bsyms:
            sources = list(tensors_in(bsym.flat_args))
            depth = max((depths.get(source.name, 0) for source in sources), default=0)
            if self._ends_a_kernel(bsym):
                written.update(self._flow.root(tensor).name for tensor in (*sources, *tensors_in(bsym.output)))
                depth += bool(sources)
            else:
                written.update(self.source_of(s.name) for s in sources if 0 < depths.get(s.name, 0) < depth)
            depths.update((output.name, depth) for output in tensors_in(bsym.output))
        return written

    def source_of(self, name: str, stop_at: object = None) -> str:
        """Return the tensor from which views and widening casts lead to this one, by no call with the tag `stop_at`."""
        while (bsym := self._producers.get(name)) and self._flow.is_fusible(bsym) and claims.is_free(bsym):
            if (source := next(tensors_in(bsym.flat_args), None)) is None or stop_at in bsym.tags:
                break
            name = source.name
        return name

    def read_by(self, backward: Sequence[BoundSymbol]) -> tuple[set[str], set[str]]:
        """Return the tensors that `backward` reads, and those that it needs in memory, and so gets as they are."""
        wanted, kept = set(), set()
        for bsym in (bsym for bsym in backward if bsym.sym.id is not PrimIDs.GET_GRAD):
            for tensor in tensors_in(bsym.flat_args):
                names = {tensor.name, self._flow.root(tensor).name} & self._tensors.keys()
                wanted |= names & {tensor.name}
                if self._ends_a_kernel(bsym):
                    kept |= names & {self._flow.root(tensor).name} if self._flow.is_fusible(bsym) else names
        return wanted, kept

    def upstream_of(self, wanted: set[str], kept: set[str]) -> list[str]:
        found = set(wanted)
        for name in reversed(self.repeatable):
            if name in found and name not in kept:
                found.update(source.name for source in tensors_in(self.repeatable[name].flat_args))
        return [name for name in self._tensors if name in found]

    def cost(self, name: str, kept: set[str]) -> dict[str, int]:
        """Return the edge capacity for saving a tensor.

        That is its memory and a read in backward, and more if forward writes it for that alone.
        """
        tensor: TensorProxy = self._tensors[name]
        root = self._flow.root(tensor).name
        return {"capacity": 0 if root in kept else static_bytes(tensor) * (5 if root in self._written else 7)}
