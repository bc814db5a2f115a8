"""Which tensors of a program are views of which, and how the writes to each tree of views must be carried out.

A write to a tensor that the program made becomes a pure operation. That is free, and leaves nothing to keep in order.
Memory is *real* where that cannot be done: its writes happen, in order, through views that torch takes. That is so for
inputs, for what another executor's operator may alias or write, and wherever the outcome depends on strides.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from thunder.core.prims import PrimIDs
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import autodiff as _autodiff
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.primitives import is_elementwise, primitives
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.sources import source_of
from thunder_contracts.semantics.writes.views import View, views_of
from thunder_contracts.state import TraceState

_ELEMENT_BY_ELEMENT = (
    PrimIDs.BROADCAST_IN_DIM,
    PrimIDs.CONVERT_ELEMENT_TYPE,
    PrimIDs.COPY_,
    PrimIDs.FULL,
)


@dataclass(eq=False)
class Node:
    """One tensor, under all the names that in-place operators give it.

    Attributes:
        tensor: Its first name.
        made: The index of the bound symbol that made it.
        view: How it looks into `base`. A root has neither.
        views: The tensors that look into it.
        reads: The index of each bound symbol that reads it. The caller reads inputs and results after the last.
        writes: The index of each bound symbol that writes to it.
        is_input: Whether the function is given it.
        is_foreign: Whether it is an input, or may share memory in a way that only an executor's operator knows.
        is_real: Of a root: whether its tree's writes happen in memory.
    """

    tensor: TensorProxy
    made: int
    view: View | None = None
    base: Node | None = None
    views: list[Node] = field(default_factory=list)
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    is_input: bool = False
    is_foreign: bool = False
    is_real: bool = False

    def path(self) -> Iterator[Node]:
        """Yield it, its base, and so on up to the root."""
        node: Node | None = self
        while node:
            yield node
            node = node.base

    @property
    def root(self) -> Node:
        return list(self.path())[-1]

    def tree(self) -> list[Node]:
        nodes = [self]
        for node in nodes:
            nodes += node.views
        return nodes


def has_write(bsym: BoundSymbol) -> bool:
    return any(prim.sym.id is PrimIDs.COPY_ for prim in primitives(bsym))


def _has_own_backward(bsym: BoundSymbol) -> bool:
    """Return whether `bsym` is an `autograd.Function`, say, whose subsymbols must not be differentiated instead."""
    return bsym.sym.executor is not None and _compilation.differentiates() and _autodiff.has_own_grad_rule(bsym.sym)


class Memory:
    """The trees of views in a trace from before autodiff.

    Attributes:
        bsyms: The trace's bound symbols, with each in-place operator taken apart into pure ones and a `copy_`.
        nodes: By name, the tensors in trees that are written, or whose values depend on strides.
        separates_results: Whether strides decide if two of the function's results share memory.
    """

    def __init__(self, trace: TraceCtx, state: TraceState) -> None:
        inputs, bsyms, aliased = list(tensors_in(trace.args)), trace.bound_symbols, _compilation.has_aliased_inputs()
        self._all = {tensor.name: Node(tensor, -1, is_input=True, is_foreign=True) for tensor in inputs}
        self._uses = uses = Counter(
            tensor.name
            for bsym in bsyms[:-1]
            if bsym.sym.id is not PrimIDs.UNPACK_TRIVIAL
            for tensor in tensors_in((bsym.args, bsym.kwargs))
        )
        self._unread = set() if aliased else {tensor.name for tensor in inputs if uses[tensor.name] == 1}
        self.bsyms = list(self._taken_apart(bsyms))
        for index, call in enumerate(self.bsyms):
            self._visit(index, call, state)
        everything = list(dict.fromkeys(self._all.values()))
        for node in everything:
            node.reads += [len(self.bsyms)] * node.is_input
        self._returned = {node.root for node in everything if len(self.bsyms) - 1 in node.reads}
        for node in everything:
            if (
                node.view
                and not node.view.is_certain
                and not (_matters(node, aliased) or self._separates_results(node))
            ):
                assert node.base is not None
                node.base.views.remove(node)
                node.view = node.base = None
        foreign_written = any(node.writes and node.root.is_foreign for node in everything)
        chosen: set[Node] = set()
        for root in (node for node in everything if node.base is None):
            tree = root.tree()
            by_strides = any(node.view and node.view.name == "as_strided" for node in tree)
            is_written = any(node.writes for node in tree) or (aliased and root.is_input and foreign_written)
            if by_strides or is_written or any(map(self._separates_results, tree)):
                by_index = all(
                    node.view.is_certain and node.view.picks_elements
                    for node in tree
                    if node.view and _is_written_through(node)
                )
                certain = all(node.view.is_certain for node in tree if node.view)
                root.is_real = by_strides or not (by_index and certain) or any(node.is_foreign for node in tree)
                chosen.update(tree)
        self.nodes = {name: node for name, node in self._all.items() if node in chosen}
        self.separates_results = any(map(self._separates_results, chosen))
        self._aliased = aliased

    def may_be_returned(self, tensor: TensorProxy) -> bool:
        """Return whether the caller may get `tensor`, or a view of it, where `tensor` is no view itself."""
        return self._node(tensor) in self._returned

    def _separates_results(self, node: Node) -> bool:
        """Return whether the caller gets two results that share memory only if strides let `node` be a view."""
        if not node.view or node.view.is_certain or node.root.is_input:
            return False
        returned = [other for other in node.root.tree() if len(self.bsyms) - 1 in other.reads]
        return 0 < sum(node in other.path() for other in returned) < len(returned)

    def first_name(self, tensor: TensorProxy) -> TensorProxy:
        return self._node(tensor).tensor

    def is_temporary(self, tensor: TensorProxy) -> bool:
        """Return whether one bound symbol alone uses `tensor`."""
        node = self._node(tensor)
        return len(node.reads) == 1 and not node.writes and not node.is_foreign

    def foreign_read_after(self, index: int) -> list[Node]:
        """Return the roots that may share memory unseen, and that some call after `index` reads."""
        roots = (node for node in dict.fromkeys(self._all.values()) if node.is_foreign and node.base is None)
        return [
            root for root in roots if any(index < read < len(self.bsyms) for node in root.tree() for read in node.reads)
        ]

    def is_fusible(self, index: int, producers: dict[str, BoundSymbol]) -> bool:
        """Return whether the write at `index` is best left a `copy_`, which a fusion can do as it computes the values.

        So it is for an input that nothing has read, but for one operation that updates each element from itself.
        """
        node = self.nodes[self.bsyms[index].args[1].name]
        if self._aliased or not node.is_input or node.views or node.writes != [index]:
            return False
        update = producers.get(self.bsyms[index].args[0].name)
        earlier = [self.bsyms[read] for read in node.reads if read < index]
        return all(bsym is update and all(map(_is_elementwise, primitives(bsym))) for bsym in earlier)

    def _taken_apart(self, bsyms: Sequence[BoundSymbol]) -> Iterator[BoundSymbol]:
        for bsym in bsyms:
            targets = {prim.args[1].name for prim in primitives(bsym) if prim.sym.id is PrimIDs.COPY_}
            # Running statistics, which nothing else reads, stay inside the operator that an executor may have.
            stays_whole = targets <= self._unread and not _thunder.is_in_place(bsym)
            if targets and _has_own_backward(bsym):
                if any(self._uses[tensor.name] > 1 and tensor.name in targets for tensor in tensors_in(bsym.args)):
                    raise ContractError(
                        f"The autograd.Function at {source_of(bsym) or 'an unknown line'} writes to an argument that "
                        "the program also uses elsewhere, and Thunder cannot keep the two in order. Pass it a clone."
                    )
                yield bsym
            elif bsym.subsymbols and targets and not stays_whole:
                yield from self._taken_apart(bsym.subsymbols)
            else:
                yield bsym

    def _node(self, tensor: TensorProxy) -> Node:
        return self._all.setdefault(tensor.name, Node(tensor, -1, is_foreign=True))

    def _visit(self, index: int, bsym: BoundSymbol, state: TraceState) -> None:
        if bsym.sym.id is PrimIDs.UNPACK_TRIVIAL:
            return
        if bsym.sym.id is PrimIDs.UPDATE_ALIASES:
            self._all.update((new.name, self._node(old)) for old, new in zip(bsym.args[0], bsym.output))
            return
        if bsym.sym.id is PrimIDs.COPY_:
            self._node(bsym.args[0]).reads.append(index)
            self._all[bsym.output.name] = self._node(bsym.args[1])
            self._node(bsym.args[1]).writes.append(index)
            return
        views = list(views_of(bsym))
        arguments = bsym.args[0]["output"] if bsym.sym.id is PrimIDs.RETURN else (bsym.args, bsym.kwargs)
        for tensor in tensors_in(arguments):
            self._node(tensor).reads.append(index)
        for tensor in tensors_in(bsym.output):
            self._all.setdefault(tensor.name, Node(tensor, index))
        for view in views:
            node = self._all[view.tensor.name]
            node.view, node.base = view, self._node(view.base)
            node.base.views.append(node)
        if bsym.sym.executor is not None and len(views) < max(len(bsym.flat_proxy_outs), 1):
            call = state.call(bsym)
            shared = [call.tensors[slot] for slot in call.written]
            for promise in call.promises:
                shared += [promise.output, *(call.tensors[slot] for slot in promise.aliases)] * bool(promise.aliases)
            for tensor in shared:
                self._node(tensor).is_foreign = True
            if call.contract:
                for slot in call.written:
                    self._node(call.tensors[slot]).writes.append(index)


def _is_elementwise(primitive: BoundSymbol) -> bool:
    return primitive.sym.id in _ELEMENT_BY_ELEMENT or is_elementwise(primitive)


def _is_written_through(node: Node) -> bool:
    return any(other.writes for other in node.tree())


def _matters(node: Node, aliased: bool) -> bool:
    """Return whether the program could tell if `node` is a view of its base or a copy."""
    inside = node.tree()
    outside = [other for other in node.root.tree() if other not in inside]
    if (aliased and node.root.is_input) or any(other.view and other.view.name == "as_strided" for other in inside):
        return True
    for written, read in ((inside, outside), (outside, inside)):
        first_write = min((index for other in written for index in other.writes if index > node.made), default=None)
        if first_write is not None and any(
            index > first_write for other in read for index in (*other.reads, *other.writes)
        ):
            return True
    return False
