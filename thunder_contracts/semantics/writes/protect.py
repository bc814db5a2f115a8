"""Rewrite each declared write as data flow, before Thunder optimises the trace."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

from thunder.core.prims import PrimIDs
from thunder.core.proxies import ProxyTag, TensorProxy, variableify
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace, tracectx

from thunder_contracts._compat import claiming as _claiming
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.registry import contract_of, declares_writes
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.gradients import passes_gradient
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.sources import Origin, new_origin
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.views import Views
from thunder_contracts.semantics.writes import markers
from thunder_contracts.semantics.writes.lowering import Lowering, Step, targets_of
from thunder_contracts.state import TraceState


def protect_writers(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Return `trace` with every later use of a tensor, and the trace's result, depending on each writer.

    Raises:
        ContractError: If a writer cannot be protected, or a gradient would have to flow through its write.
    """
    if not declares_writes() and not any(map(targets_of, trace.bound_symbols)):
        return trace
    under_no_grad = set(map(new_origin, _compilation.calls_under_no_grad(trace)))
    protected = from_trace(trace)
    lowering = Lowering(protected, state.executors)
    steps = list(lowering.steps(trace.bound_symbols))
    if not any(step.targets for step in steps):
        return trace
    views = Views(state.call(step.bsym) for step in steps[:-1] if step.bsym.sym.id is not PrimIDs.UNPACK_TRIVIAL)
    sources = views.sources
    _refuse_lost_gradients(steps, _bases(steps, sources), lowering, under_no_grad)
    written = views.with_bases(target.name for step in steps for target in step.targets)
    with tracectx(protected):
        protected.bound_symbols = _Threader({name: sources[name] for name in written & sources.keys()}).thread(steps)
    return protected


def _bases(steps: Sequence[Step], sources: dict[str, set[str]]) -> dict[str, str]:
    """Return the tensor that each view looks into. What a differentiable writer returns is a value of its own."""
    own = {t.name for step in steps if step.targets and step.keeps_grad_rule for t in tensors_in(step.bsym.output)}
    bases: dict[str, str] = {}
    for output, names in sources.items():
        if len(names) == 1 and output not in own:
            bases[output] = bases.get(min(names), min(names))
    return bases


def _may_record_gradient(writer: BoundSymbol, under_no_grad: set[Origin]) -> bool:
    detached = (ProxyTag.DETACHED_AUTOGRAD_GRAPH in output.tags for output in tensors_in(writer.output))
    return under_no_grad.isdisjoint(writer.tags) and not any(detached)


def _refuse_lost_gradients(
    steps: Sequence[Step], bases: dict[str, str], lowering: Lowering, under_no_grad: set[Origin]
) -> None:
    """Refuse a trace whose results depend on a write of values that have gradients. No rule describes that write."""
    overwritten: dict[str, BoundSymbol] = {}
    tainted: dict[str, BoundSymbol] = {}

    def writer_behind(tree: Any) -> BoundSymbol | None:
        writers = (tainted.get(t.name) or overwritten.get(bases.get(t.name, t.name)) for t in tensors_in(tree))
        return next(filter(None, writers), None)

    for step in steps[:-1]:
        bsym = step.bsym
        renames = bsym.sym.id is PrimIDs.UPDATE_ALIASES
        for position, output in enumerate(tensors_in(bsym.output) if renames else passes_gradient(bsym)):
            if writer := writer_behind(bsym.args[0][position] if renames else bsym.flat_proxy_args):
                tainted[output.name] = writer
        if step.targets and lowering.reads_grad(bsym) and _may_record_gradient(bsym, under_no_grad):
            overwritten.update((bases.get(target.name, target.name), bsym) for target in step.targets)
            if not step.keeps_grad_rule:
                tainted.update((output.name, bsym) for output in passes_gradient(bsym))
    results = tensors_in(steps[-1].bsym.args[0]["output"])
    if writer := writer_behind([t for t in results if ProxyTag.DETACHED_AUTOGRAD_GRAPH not in t.tags]):
        call = Call(writer, contract_of(writer.sym))
        raise ContractError(
            f"{call} writes to an argument and reads a tensor that requires a gradient, and the function's "
            "result depends on what it wrote. Thunder cannot differentiate that write. Detach the operator's "
            "arguments, call it under `torch.no_grad()`, or give the operator a `grad_transform`, have it "
            "return the tensor that it writes, and use only that result afterwards. If it writes only to "
            "save memory, in forward or in backward, declare that with `destroys` in place of `writes`."
        )


class _Threader:
    def __init__(self, written: dict[str, set[str]]) -> None:
        self._written = written
        """Each tensor whose memory may be written, with the arguments that it may be a view of."""
        self._numbers = count()
        self._bsyms: list[BoundSymbol] = []
        self._current: dict[str, TensorProxy] = {}
        """The latest name of each tensor so far, by its first."""
        self._tokens: list[TensorProxy] = []

    def thread(self, steps: Sequence[Step]) -> list[BoundSymbol]:
        *body, ending = (step.bsym for step in steps)
        result = ending.args[0]
        reads = [*(bsym.flat_proxy_args for bsym in body), result["output"]]
        writers = [index for index, step in enumerate(steps) if step.targets]
        next_writer = dict(zip(writers, [*writers[1:], len(steps)]))
        for index, step in enumerate(steps[:-1]):
            bsym = self._renamed(step.bsym)
            self._current.update((output.name, output) for output in tensors_in(step.bsym.output))
            if step.targets:
                self._add_writer(bsym, step.keeps_grad_rule)
                self._rename_after_write(reads[index + 1 : next_writer[index] + 1])
            else:
                self._add(bsym)
            for output in tensors_in(bsym.output):
                if self._written.get(output.name) == set():
                    self._mark(markers.write_target, output.name, next(self._numbers))
        output = tree_map(lambda o: self._current.get(o.name, o) if isinstance(o, TensorProxy) else o, result["output"])
        # Among the arguments, the last token keeps every writer alive, and in the forward pass.
        result = {**result, "output": output, "flat_args": [*result["flat_args"], *self._tokens]}
        return [*self._bsyms, ending.from_bsym(args=(result,))]

    def _renamed(self, bsym: BoundSymbol) -> BoundSymbol:
        pairs = ((arg, self._current.get(arg.name, arg)) for arg in tensors_in(bsym.flat_proxy_args))
        return bsym.from_bsym_swap_proxies({variableify(old): new for old, new in pairs if new.name != old.name})

    def _add(self, bsym: BoundSymbol) -> None:
        """Add `bsym`. If it may return a view or new memory, which is then written, make it unlike any other call."""
        if bsym.sym.id is not PrimIDs.UPDATE_ALIASES and any(self._written.get(o.name) for o in bsym.flat_proxy_outs):
            unique = {}
            for old in tensors_in(bsym.flat_proxy_args):
                unique[variableify(old)] = new = TensorProxy(like=old)
                self._bsyms.append(markers.after_write.bind(old, next(self._numbers), output=new))
            bsym = bsym.from_bsym_swap_proxies(unique)
        self._bsyms.append(bsym)

    def _add_writer(self, bsym: BoundSymbol, keeps_grad_rule: bool) -> None:
        if not keeps_grad_rule:
            output = bsym.output if any(True for _ in tensors_in(bsym.output)) else _with_token(bsym)
            bsym = _thunder.rebound(bsym, sym=_claiming.unclaimable(bsym.sym), output=output, subsymbols=())
            for tensor in tensors_in(output):
                tensor.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
        token = markers.new_token()
        self._bsyms += [bsym, markers.write_done.bind(*tensors_in(bsym.output), *self._tokens, output=token)]
        self._tokens = [token]

    def _rename_after_write(self, reads: Any) -> None:
        # Every tensor, not just the targets: inputs may alias, and a fusion may recompute a value from a target.
        for name in dict.fromkeys(tensor.name for tensor in tensors_in(reads)):
            if name in self._current:
                self._mark(markers.after_write, name, *self._tokens)

    def _mark(self, marker: Any, name: str, *tokens: TensorProxy | int) -> None:
        old = self._current[name]
        self._current[name] = TensorProxy(like=old)
        self._bsyms.append(marker.bind(old, *tokens, output=self._current[name]))


def _with_token(writer: BoundSymbol) -> TensorProxy:
    """Return an output for a writer that has none to hang a dependency on."""
    if writer.flat_proxy_outs:
        call = Call(writer, contract_of(writer.sym))
        raise ContractError(f"{call} writes, and returns numbers alone. Have it return a tensor or None.")
    return markers.new_token()
