"""Functionalize in-place operators, keeping their meaning in eager. `memory` says how, for each tree of views.

Thunder keeps a write in order only by renaming tensors. It loses the gradient of what is written through a view, takes
inputs of one size that share memory for one tensor, and lets a fusion read what it is writing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from thunder.core import prims
from thunder.core.prims import PrimIDs
from thunder.core.proxies import ProxyTag, TensorProxy, variableify
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace, tracectx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.primitives import primitives, viewed_arguments
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.sizes import fix_sizes
from thunder_contracts.ir.sources import new_origin, source_of, tag_origins
from thunder_contracts.ir.symbols import with_bsyms
from thunder_contracts.semantics.writes import markers, operators
from thunder_contracts.semantics.writes.memory import Memory, Node, has_write
from thunder_contracts.semantics.writes.ordering import after_earlier_reads
from thunder_contracts.semantics.writes.ownership import with_own_memory
from thunder_contracts.semantics.writes.values import Values
from thunder_contracts.semantics.writes.views import ProbedView, views_of
from thunder_contracts.state import TraceState

_IN_PLACE_METHODS = {"setitem": "__setitem__", "index_copy": "index_copy_", "index_put": "index_put_"}
"""These change a few elements, so in real memory they are not computed into a copy first."""
_VIEWS_AT_SOME_SIZES = ("sum_to_size", "einsum")
"""These return their argument's memory only where nothing is summed."""


def without_alias_updates(trace: TraceCtx) -> TraceCtx:
    """Return `trace` as it was before Thunder's renaming, which takes inputs that share memory for one tensor."""
    written = _compilation.before_alias_updates(trace)
    # With symbolic sizes, the renaming leaves its own arithmetic after the return.
    end = next(index for index, bsym in enumerate(written.bound_symbols) if bsym.sym.id is PrimIDs.RETURN)
    return with_bsyms(written, map(_with_one_write, written.bound_symbols[: end + 1]))


def functionalize_writes(trace: TraceCtx, state: TraceState) -> TraceCtx:
    bsyms = trace.bound_symbols
    memory = Memory(trace, state)
    if not memory.separates_results and not any(has_write(bsym) or bsym.sym.name == "as_strided" for bsym in bsyms):
        return with_own_memory(trace, memory, state)
    probed = (node.view.bsym for node in memory.nodes.values() if isinstance(node.view, ProbedView))
    for bsym in (*probed, *(bsym for bsym in bsyms if bsym.sym.name in _VIEWS_AT_SOME_SIZES)):
        fix_sizes((bsym.args, bsym.kwargs))  # What it selects was found for these sizes alone.
    with tracectx(from_trace(trace)):
        functional = _Rewriter(trace, state, memory).rewritten()
    trace = with_bsyms(trace, after_earlier_reads(functional))
    return with_own_memory(trace, Memory(trace, state), state)


def writes_seen_through_views(trace: TraceCtx, state: TraceState) -> Iterator[BoundSymbol]:
    """Yield each write that the program goes on to read through another view of the same memory."""
    if any(map(has_write, trace.bound_symbols)):
        aliased, memory = _compilation.has_aliased_inputs(), Memory(trace, state)
        for node in dict.fromkeys(memory.nodes.values()):
            others = [other for other in node.root.tree() if other is not node]
            for index in node.writes:
                is_seen = any(other.made < index < max(other.reads, default=0) for other in others)
                if is_seen or (aliased and node.root.is_input):
                    yield memory.bsyms[index]


def _with_one_write(bsym: BoundSymbol) -> BoundSymbol:
    """Return an in-place `all_reduce` with its final copy as its only write, and any other `bsym` as it is.

    Thunder's sums into its argument, and then copies that onto itself.
    """
    if bsym.sym.id != "all_reduce_":
        return bsym
    total, copy = bsym.subsymbols
    return _thunder.rebound(bsym, subsymbols=[total.sym.bind(*total.args[:4], False, output=total.output), copy])


class _Rewriter:
    def __init__(self, trace: TraceCtx, state: TraceState, memory: Memory) -> None:
        self._trace, self._state, self._memory = trace, state, memory
        self._bsyms: list[BoundSymbol] = []
        self._at = memory.bsyms[0]
        self._gradients = Gradients(trace)
        self._values = Values(self._emit, self._gradients)
        self._real: dict[Node, TensorProxy] = {}
        """For real memory, the tensor itself."""
        self._renames: dict[str, TensorProxy] = {}
        self._producers = {tensor.name: bsym for bsym in memory.bsyms for tensor in tensors_in(bsym.output)}
        self._tracked_inputs: dict[Node, list[TensorProxy]] = {}
        """The inputs whose gradient a write may change, each with the targets of those writes."""
        self._in_forward: list[TensorProxy] = []
        for node in dict.fromkeys(memory.nodes.values()):
            if node.made < 0:
                self._real[node] = node.tensor
                self._values.define(node, node.tensor)

    def rewritten(self) -> list[BoundSymbol]:
        for index, bsym in enumerate(self._memory.bsyms):
            self._at = bsym
            if bsym.sym.id is PrimIDs.UNPACK_TRIVIAL:
                self._bsyms.append(bsym)
            elif bsym.sym.id is PrimIDs.UPDATE_ALIASES:
                self._renames.update(
                    (new.name, self._renames.get(old.name, old)) for old, new in zip(bsym.args[0], bsym.output)
                )
            elif bsym.sym.id is PrimIDs.COPY_:
                self._write(index, bsym)
            elif bsym.sym.id is PrimIDs.RETURN:
                self._end(bsym)
            else:
                self._compute(bsym)
        return self._bsyms

    def _emit(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _thunder.recording(self._trace) as bsyms:
            result = function(*args, **kwargs)
        tag_origins(bsyms, source_of(self._at))
        self._add(*bsyms)
        return result

    def _add(self, *bsyms: BoundSymbol) -> None:
        self._bsyms += bsyms
        self._gradients.follow(bsyms)

    def _read(self, leaf: Any) -> Any:
        """Return what stands for a tensor of the program by now. Any other value stands for itself."""
        if not isinstance(leaf, TensorProxy):
            return leaf
        if (node := self._memory.nodes.get(leaf.name)) is None:
            return self._renames.get(leaf.name, leaf)
        value = self._values.read(node)
        if not node.root.is_real or value is self._real[node]:
            return value
        real = self._real[node]
        return self._emit(operators.with_gradient, real, value) if self._gradients.reach(real, value) else real

    def _current(self, bsym: BoundSymbol) -> BoundSymbol:
        swaps = {variableify(tensor): self._read(tensor) for tensor in tensors_in((bsym.args, bsym.kwargs))}
        return _thunder.swapped(bsym, {old: new for old, new in swaps.items() if new.name != old.proxy.name})

    def _compute(self, bsym: BoundSymbol) -> None:
        current = self._current(bsym)
        self._add(current)
        for tensor in tensors_in(bsym.output):
            node = self._memory.nodes.get(tensor.name)
            is_real = bool(node and node.root.is_real)
            if node and node.view:
                if is_real and node.base:
                    picked = node.view.name, node.view.index, *tree_map(self._read, node.view.arguments)
                    self._real[node] = self._emit(operators.view_like, tensor, self._real[node.base], *picked)
                self._values.define(node, tensor, None if node.view.is_certain else self._is_view(node))
                continue
            value = tensor
            if not (node and node.is_foreign) and _may_alias(bsym, tensor) and (is_real or self._reads_real(bsym)):
                value = self._emit(operators.scatter, tensor, tensor)
            if node is None:
                self._renames[tensor.name] = value
                continue
            if is_real:
                self._real[node] = value if node.is_foreign else self._as_in_eager(value, tensor)
            self._values.define(node, value)

    def _reads_real(self, bsym: BoundSymbol) -> bool:
        """Return whether `bsym` reads memory that is written later."""
        nodes = (self._memory.nodes.get(tensor.name) for tensor in tensors_in((bsym.args, bsym.kwargs)))
        return any(node and node.root.is_real for node in nodes) and not any(views_of(bsym))

    def _as_in_eager(self, value: TensorProxy, original: TensorProxy) -> TensorProxy:
        result = self._emit(operators.eager_strides, value)
        result.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
        self._state.eager_arguments[new_origin(self._bsyms[-1])] = [original]
        return result

    def _is_view(self, node: Node) -> TensorProxy:
        assert node.base is not None
        flag = self._emit(operators.is_view, self._real[node], self._real[node.base])
        if _compilation.inputs_with_grad(self._trace):
            self._in_forward.append(flag)
        return flag

    def _write(self, index: int, bsym: BoundSymbol) -> None:
        source, target = bsym.args
        node, tracked = self._memory.nodes[target.name], bsym.kwargs["grad_enabled"]
        value, old = self._read(source), self._values.read(node)
        has_gradient = self._gradients.reach(value, self._values.read(node.root))
        update = self._producers.get(source.name)
        read = tensors_in((update.args, update.kwargs)) if update else ()
        updates = self._gradients.reach(value) and any(self._memory.nodes.get(tensor.name) is node for tensor in read)
        overwrites = tracked and not updates

        def write(value: TensorProxy) -> None:
            self._values.write(node, self._values.overwriting(node, value) if overwrites else value, tracked)

        if not node.root.is_real:
            write(self._whole(source, value, old))
        elif not has_gradient and self._memory.is_fusible(index, self._producers):
            self._add(_thunder.rebound(bsym, args=(value, self._real[node])))
            self._state.updated_inputs.add(self._real[node].name)
            self._real[node] = bsym.output
            self._values.define(node, bsym.output)
            self._in_forward.append(bsym.output)
        else:
            self._store(index, node, source, value, tracked, has_gradient)
            if has_gradient and tracked:
                write(value)

    def _whole(self, source: TensorProxy, value: TensorProxy, old: TensorProxy) -> TensorProxy:
        """Return the values to write as a tensor that nothing else stands for."""
        producer = self._producers.get(source.name)
        is_own = producer is not None and self._memory.is_temporary(source) and not _may_alias(producer, source)
        if is_own and value.device == old.device:
            return value
        if value.device != old.device:
            value = self._emit(prims.device_put, value, old.device)
        return self._emit(operators.scatter, old, value)

    def _store(
        self, index: int, node: Node, source: TensorProxy, value: TensorProxy, tracked: bool, has_gradient: bool
    ) -> None:
        method, args = "copy_", (value,)
        update = self._memory.bsyms[index - 1]
        is_partial = update.output is source and update.sym.name in _IN_PLACE_METHODS
        if is_partial and self._memory.nodes.get(update.args[0].name) is node and not has_gradient:
            method, args = _IN_PLACE_METHODS[update.sym.name], tree_map(self._read, update.args[1:])
        is_detached = any(other.view and other.view.is_detached for other in node.path())
        apart = []
        if tracked and node.root.is_foreign:
            others = [root for root in self._memory.foreign_read_after(index) if root is not node.root]
            # No input is a view of what the function has detached, but an operator's result may be.
            others = [root for root in others if not is_detached or (has_gradient and not root.is_input)]
            apart = [self._read(root.tensor) for root in others if root.made < index]
            apart = [other for other in apart if has_gradient or self._gradients.reach(other)]
            if has_gradient and node.root.is_input and not is_detached:
                self._tracked_inputs.setdefault(node.root, []).append(self._real[node])
        options = {"tracked": tracked and not is_detached, "apart": apart, "line": source_of(self._at), "after": ()}
        self._emit(operators.store, self._real[node], method, args, **options)

    def _end(self, bsym: BoundSymbol) -> None:
        result, seen = bsym.args[0], set()

        def returned(leaf: Any) -> Any:
            value = self._read(leaf)
            if not isinstance(value, TensorProxy):
                return value
            # Thunder takes one gradient for each name, and autograd refuses a view whose base gets a new history.
            node = self._memory.nodes.get(leaf.name)
            if (value.name in seen and self._gradients.reach(value)) or (self._tracked_inputs and node and node.base):
                value = self._emit(operators.with_gradient, value, value)
            seen.add(value.name)
            return value

        output = tree_map(returned, result["output"])
        for root, targets in self._tracked_inputs.items():
            more = [self._emit(markers.after_write, tensor) for tensor in (root.tensor, *targets)]
            for tensor in more:
                tensor.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
            more.insert(0, self._emit(operators.with_gradient, root.tensor, self._values.read(root)))
            adopt = operators.adopt_history.bind(*more, output=None)
            output, self._state.epilogue = (*output, *more), _compilation.extended(self._state.epilogue, [adopt], more)
        inputs = [self._memory.first_name(arg) if isinstance(arg, TensorProxy) else arg for arg in result["flat_args"]]
        # What is among the arguments stays in the forward pass.
        self._bsyms.append(
            bsym.from_bsym(args=({**result, "output": output, "flat_args": [*inputs, *self._in_forward]},))
        )


def _may_alias(bsym: BoundSymbol, output: TensorProxy) -> bool:
    """Return whether some executor may answer with an argument's memory, where eager makes a new tensor."""
    if bsym.sym.executor is not None:
        return False
    return bool(viewed_arguments(bsym).get(output.name)) or any(p.sym.id is PrimIDs.CLONE for p in primitives(bsym))
