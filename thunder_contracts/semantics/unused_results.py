"""Do no work for a result that the caller does not differentiate, such as the logits beside a loss.

Autograd then hands backward None in place of zeros. For each set of missing gradients that turns up, backward gets a
variant without the bound symbols that could only have carried zeros.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from thunder.core import prims
from thunder.core.prims import OpTags, PrimIDs
from thunder.core.proxies import CollectionProxy, Proxy, TensorProxy, variableify
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol, has_tags
from thunder.core.trace import TraceCtx, from_trace

from thunder_contracts._compat import claiming as _claiming
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import entries as _entries
from thunder_contracts._compat import execution as _execution
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.ir.liveness import free_after_last_use, needed_for
from thunder_contracts.ir.primitives import free_proxies
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.report.record import Record
from thunder_contracts.semantics.zeros import Zeros
from thunder_contracts.state import TraceState


class Variants:
    """Runs backward, or its variant for the gradients that are None. It is made before backward is."""

    def prepare(
        self, fused: TraceCtx, state: TraceState, finish: Callable[[TraceCtx], tuple[TraceCtx, TraceState]]
    ) -> None:
        """Keep what variants are built from. `finish` finalizes a trace, and gave `state` for `fused`."""
        self._fused, self._state, self._finish = fused, state, finish
        self._later_transforms = _compilation.rest_of_compilation()
        self._read = [(position, gradient) for position, gradient in enumerate(fused.args[1]) if gradient is not None]
        self._built: dict[tuple[str, ...], tuple[Callable[..., Any], Record, bool]] = {}
        self._lock = threading.Lock()

    def __call__(self, whole: Callable[..., Any], saved: Any, given: list[Any]) -> Any:
        """Run `whole`, or a variant if `given` has a None."""
        absent = [(position, gradient) for position, gradient in self._read if given[position] is None]
        if not absent:
            self._state.record.replaced_by = None
            return whole(saved, given)
        missing = tuple([gradient.name for _, gradient in absent])
        with self._lock:
            if missing not in self._built:
                trace, its = self._finish(without_gradients(self._fused, missing))
                self._state.record.variants[its.record] = trace
                function = self._later_transforms(trace).python_callable(include_decorators=False)
                drops = _count_gradients(trace) < _count_gradients(self._fused)
                self._built[missing] = function, its.record, drops
        function, self._state.record.replaced_by, drops_a_gradient = self._built[missing]
        if drops_a_gradient:
            _keep_none_from_becoming_zeros(_torch.running_autograd_node())
        return _entries.as_traced(function, saved, given)


def _count_gradients(backward: TraceCtx) -> int:
    return len(list(tensors_in(backward.bound_symbols[-1].args)))


def _keep_none_from_becoming_zeros(node: Any) -> None:
    """Have each `autograd.Function` before `node` give no gradient if it gets none, in the backward that is running.

    In eager it would not run. But one node stands for all results here, so it does, and autograd fills in zeros.
    """
    nodes = [node]
    seen = set(nodes)
    for each in nodes:
        new = {below for below, _ in each.next_functions if below is not None} - seen
        nodes += new
        seen |= new
    for function in (each for each in nodes[1:] if isinstance(each, torch.autograd.function.BackwardCFunction)):
        function.register_hook(_none_for_none)


def _none_for_none(gradients: Sequence[Any], incoming: Sequence[Any]) -> tuple[None, ...] | None:
    return (None,) * len(gradients) if all(each is None for each in incoming) else None


def without_gradients(trace: TraceCtx, missing: Collection[str]) -> TraceCtx:
    """Return the fused trace of backward for the case that the gradients with these names are None."""
    result = from_trace(trace)
    *bsyms, ending = (bsym for bsym in trace.bound_symbols if bsym.sym.id is not PrimIDs.DEL)
    present = {gradient.name for gradient in tensors_in([trace.args[1]])} - set(missing)
    pruning = _Pruning(Zeros(bsyms, missing, present), result)
    bsyms = [new for bsym in bsyms for new in pruning.outer(bsym)]
    ending = ending.from_bsym(args=tree_map(pruning.returned, ending.args))
    wanted, kept = {proxy.name for proxy in ending.flat_proxy_args}, [ending]
    for bsym in reversed(bsyms):
        is_pure = bsym.sym.executor is not None and bsym.flat_proxy_outs and not has_tags(bsym, {OpTags.DONT_DCE})
        if is_pure and not any(output.name in wanted for output in bsym.flat_proxy_outs):
            continue
        bsym = _trimmed(bsym, wanted) if id(bsym) in pruning.changed_fusions else bsym
        wanted.difference_update(output.name for output in bsym.flat_proxy_outs)
        wanted.update(arg.name for arg in bsym.flat_proxy_args)
        kept.append(bsym)
    names = {p.name for bsym in kept for p in bsym.flat_proxy_outs if not isinstance(p, CollectionProxy)}
    result.bound_symbols = free_after_last_use(kept[::-1], names)
    return result


def _trimmed(fusion: BoundSymbol, wanted: set[str]) -> BoundSymbol:
    outputs = [output for output in fusion.output if output.name in wanted]
    subsymbols = needed_for(fusion.subsymbols, {output.name for output in outputs})
    return _execution.fused_again(
        _thunder.rebound(fusion, args=tuple(free_proxies(subsymbols)), output=outputs), subsymbols
    )


class _Pruning:
    """Drops the calls that give only zeros."""

    def __init__(self, zeros: Zeros, trace: TraceCtx) -> None:
        self.changed_fusions: set[int] = set()
        self._zeros, self._trace = zeros, trace
        self._swaps: dict[Any, Proxy] = {}

    def returned(self, leaf: Any) -> Any:
        if not isinstance(leaf, TensorProxy):
            return leaf
        return None if self._zeros.is_missing(leaf) else self._swaps.get(variableify(leaf), leaf)

    def outer(self, bsym: BoundSymbol) -> Iterator[BoundSymbol]:
        if not bsym.sym.is_fusion:
            for new in self._pruned(bsym):
                is_claimed = new.sym.executor is not None or bsym.sym.executor is None
                yield new if is_claimed else _claiming.claimed_by_torch_alone(new)
            return
        subsymbols = [new for sub in bsym.subsymbols for new in self._pruned(sub)]
        if list(map(id, subsymbols)) == list(map(id, bsym.subsymbols)) and not any(
            map(self._zeros.is_missing, bsym.output)
        ):
            yield bsym
            return
        made = {output.name for sub in subsymbols for output in sub.flat_proxy_outs}
        outputs = {output.name: output for output in (self._swaps.get(variableify(o), o) for o in bsym.output)}
        changed = _thunder.rebound(bsym, subsymbols=subsymbols, output=[o for o in outputs.values() if o.name in made])
        if changed.output:
            self.changed_fusions.add(id(changed))
            yield changed

    def _pruned(self, bsym: BoundSymbol) -> Iterator[BoundSymbol]:
        if any(variableify(arg) in self._swaps for arg in bsym.flat_proxy_args):
            bsym = _thunder.swapped(bsym, self._swaps)
        if self._zeros.gives_only_zeros(bsym):
            return
        absent = {t.name: t for t in tensors_in((bsym.args, bsym.kwargs)) if self._zeros.is_missing(t)}
        if absent and (term := self._only_term(bsym)) is not None:
            self._swaps[variableify(bsym.output)] = term
            return
        with _thunder.recording(self._trace) as filling:
            zeros = {
                variableify(t): prims.full(_thunder.shape_of(t), 0, device=t.device, dtype=t.dtype)
                for t in absent.values()
            }
        yield from filling
        yield _thunder.swapped(bsym, zeros) if zeros else bsym

    def _only_term(self, bsym: BoundSymbol) -> TensorProxy | None:
        """Return the gradient to which `bsym` adds a missing one, if that is all that it does."""
        terms = [term for term in bsym.args if not self._zeros.is_missing(term)]
        if bsym.sym.name != "add" or bsym.kwargs.get("alpha") not in (None, 1) or len(terms) != 1:
            return None
        term, total = terms[0], bsym.output
        is_alike = isinstance(term, TensorProxy) and (term.dtype, term.device) == (total.dtype, total.device)
        return term if is_alike and _thunder.shape_of(term) == _thunder.shape_of(total) else None
