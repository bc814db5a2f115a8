"""Give eager's strides to a function's results, and to the arguments of operators that need `as_in_eager`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

from thunder.core.proxies import NumberProxy, TensorProxy
from thunder.core.pytree import tree_iter
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceTag, from_trace, tracectx

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.registry import contract_of
from thunder_contracts.fixups.eager_strides.original import Original, eager_slots
from thunder_contracts.fixups.eager_strides.prediction import Prediction
from thunder_contracts.fixups.eager_strides.restride import restride
from thunder_contracts.ir.liveness import free_after_last_use
from thunder_contracts.ir.proxies import static_shape, tensors_in
from thunder_contracts.ir.sources import source_of, tag_origins
from thunder_contracts.ir.symbols import bind, executor, renamed, with_tensors
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.plan import Plan
from thunder_contracts.report.record import Record, Site
from thunder_contracts.state import TraceState

_caller = _thunder.operator(executor, "caller", lambda result: None, meta=lambda result: None)
"""Stands in reports for the code that takes the results."""


def follow_eager(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Return the final `trace` with a restride wherever eager's strides are wanted. The record gains their sites."""
    if not state.has(Original) or TraceTag.BACKWARD in trace.tags:
        return trace
    followed, original = from_trace(trace), state.shared(Original)
    rewriter = _Rewriter(original, trace, state.plan(trace), state.record)
    *body, ending = trace.bound_symbols
    with tracectx(followed):
        for bsym in body:
            rewriter.add_call(bsym)
        if original.results:
            rewriter.add_ending(ending)
        else:
            rewriter.bsyms.append(ending)
        followed.bound_symbols = free_after_last_use(rewriter.bsyms, rewriter.touched)
    return followed


class _Rewriter:
    def __init__(self, original: Original, trace: TraceCtx, plan: Plan, record: Record) -> None:
        self.bsyms: list[BoundSymbol] = []
        self.touched: set[str] = set()
        self._record, self._numbers = record, count()
        self._makers = {p.output.name: planned.call.bsym for planned in plan.calls for p in planned.call.promises}
        self._results = original.results
        self._arguments = original.arguments
        self._wanted: list[str] = []
        numbers = [arg for arg in tree_iter(trace.args) if isinstance(arg, NumberProxy)]
        tensors = [
            tensor for tensor in tensors_in(trace.args) if original.shapes.get(tensor.name) == static_shape(tensor)
        ]
        self._prediction = Prediction(original.bsyms, [*tensors, *numbers], original.shapes, self._wanted)

    def add_call(self, bsym: BoundSymbol) -> None:
        names = next((self._arguments[tag] for tag in bsym.tags if tag in self._arguments), None)
        if names and (slots := eager_slots(call := Call(bsym, contract_of(bsym.sym)))):
            why = f"{bsym.sym.name} needs the strides that eager would give it"
            new = dict(zip(slots, self._restride({(call, slot): names[slot] for slot in slots}, True, why, bsym)))
            if self._record.mode != "audit":
                bsym = with_tensors(bsym, call.tensors, [new.get(slot, t) for slot, t in enumerate(call.tensors)], {})
        self.bsyms.append(bsym)

    def add_ending(self, ending: BoundSymbol) -> None:
        result, *saved = ending.args
        pairs = zip(tree_iter(result["output"]), tree_iter(self._results))
        outputs = {
            final.name: (final, first.name)
            for final, first in pairs
            if type(final) is TensorProxy and isinstance(first, TensorProxy)
        }
        if any(final.ndim for final, _ in outputs.values()):
            names = {(self._taking(final), 0): name for final, name in outputs.values()}
            new = dict(zip(outputs, self._restride(names, False, "The caller gets eager's stride order", ending)))
            result = {key: renamed(value, new) if "output" in key else value for key, value in result.items()}
        self.bsyms.append(_thunder.rebound(ending, args=(result, *saved)))

    def _taking(self, output: TensorProxy) -> Call:
        bsym = _caller.bind(output, output=None)
        if output.name in self._makers:
            tag_origins([bsym], source_of(self._makers[output.name]))
        return Call(bsym, None)

    def _restride(self, names: dict[tuple[Call, int], str], exact: bool, why: str, at: BoundSymbol) -> list[Any]:
        """Add a restride for some slots of some calls, given the name that each one's tensor had in the original."""
        tensors = [call.tensors[slot] for call, slot in names]
        producers = (self._makers[t.name].sym.name if t.name in self._makers else "input" for t in tensors)
        sites = [Site(*place, producer, "forward", self._record.mode) for place, producer in zip(names, producers)]
        self._record.sites += sites
        self._wanted += names.values()
        function = partial(_run, self._prediction, list(names.values()), sites, exact)
        results = [TensorProxy(like=tensor) for tensor in tensors]
        bsym = bind("eager", next(self._numbers), function, [*tensors, *self._prediction.inputs], results, why, at)
        self.bsyms.append(bsym)
        self.touched.update(proxy.name for proxy in (*bsym.flat_proxy_args, *results))
        return results


def _run(prediction: Prediction, names: Sequence[str], sites: Sequence[Site], exact: bool, *values: Any) -> list[Any]:
    expected = prediction(values[len(names) :])
    return restride(sites, values[: len(names)], list(map(expected.get, names)), exact)
