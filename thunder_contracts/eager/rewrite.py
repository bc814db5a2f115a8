"""Give eager's strides to a function's results, and to the arguments of operators that need `as_in_eager`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import thunder.torch as ltorch
from thunder.core.proxies import NumberProxy, ProxyTag, TensorProxy
from thunder.core.pytree import tree_iter
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceProvenance, TraceTag, from_trace, tracectx
from thunder.extend import Executor

from thunder_contracts import _compat
from thunder_contracts.call import Call, static_shape, tensors_in
from thunder_contracts.eager.prediction import Prediction
from thunder_contracts.eager.restride import restride
from thunder_contracts.liveness import free_after_last_use
from thunder_contracts.plan import Plan
from thunder_contracts.record import Record, Site
from thunder_contracts.registry import contract_of
from thunder_contracts.sources import line_of, tag_lines
from thunder_contracts.symbols import bind, executor, renamed, with_tensors

_caller = _compat.operator(executor, "caller", lambda result: None, meta=lambda result: None)
"""Stands in reports for the code that takes the results."""


@dataclass(eq=False)
class _Original:
    """A tag of a trace: the program as the user wrote it."""

    lines: list[BoundSymbol]
    results: Any
    shapes: dict[str, tuple[int, ...]]
    """Those of the inputs. A later transform may change an input's proxy, as FSDP does to stand for a shard."""


class _Mark:
    """A tag of one call, by which it is found both in the original and in the final trace."""


def keep_original(trace: TraceCtx, executors: Sequence[Executor], for_results: bool) -> None:
    """Have `trace` remember itself, if eager's strides will be wanted. No pass may have changed it yet."""
    original = from_trace(trace)
    original.bound_symbols = list(_without_checkpoints(trace.bound_symbols))
    custom = [executor for executor in executors if executor.name == "custom_op" and executor.implmap]
    calls = [bsym for ex in custom for bsym in original.bound_symbols if _needs_eager_arguments(bsym, ex)]
    for bsym in calls:
        bsym.tags.add(_Mark())
        for output in bsym.flat_proxy_outs:  # Backward no longer has the inputs that the strides follow from.
            output.tags.discard(ProxyTag.RECOMPUTE_IN_BACKWARD)
    if calls or for_results:
        shapes = {tensor.name: static_shape(tensor) for tensor in tensors_in(trace.args)}
        *lines, ending = _compat.claimed_by_torch(original, executors)
        trace.tags.add(_Original([b for b in lines if b.sym.executor is not None], ending.args[0]["output"], shapes))


def _without_checkpoints(bsyms: Sequence[BoundSymbol]) -> Iterator[BoundSymbol]:
    for bsym in bsyms:
        yield from _without_checkpoints(bsym.subsymbols) if bsym.sym == ltorch.checkpoint else (bsym,)


def _needs_eager_arguments(bsym: BoundSymbol, executor: Executor) -> bool:
    if (symbol := getattr(executor.implmap.get(bsym.sym.id), "symbol", None)) is None:
        return False
    return bool(_eager_slots(Call(symbol.bind(*bsym.args, **bsym.kwargs, output=bsym.output), contract_of(symbol))))


def _eager_slots(call: Call) -> list[int]:
    return [demand.slot for demand in call.demands if demand.requirement.has("as_in_eager")]


def follow_eager(trace: TraceCtx, plan: Plan, record: Record, for_results: bool) -> TraceCtx:
    """Return the final `trace` with a line wherever eager's strides are wanted. `record` gains their sites."""
    original = next((tag for tag in trace.tags if isinstance(tag, _Original)), None)
    if original is None or TraceTag.BACKWARD in trace.tags:
        return trace
    followed = from_trace(trace)
    rewriter = _Rewriter(original, trace, plan, record)
    *body, ending = trace.bound_symbols
    with tracectx(followed):
        for bsym in body:
            rewriter.add_call(bsym)
        rewriter.add_ending(ending) if for_results else rewriter.bsyms.append(ending)
        followed.bound_symbols = free_after_last_use(rewriter.bsyms, rewriter.touched)
    followed.set_provenance(TraceProvenance("Contracts: eager's strides"))
    return followed


class _Rewriter:
    def __init__(self, original: _Original, trace: TraceCtx, plan: Plan, record: Record) -> None:
        self.bsyms: list[BoundSymbol] = []
        self.touched: set[str] = set()
        self._record, self._numbers = record, count()
        self._makers = {p.output.name: t.call.bsym for t in plan.treatments for p in t.call.promises}
        self._results = original.results
        marked = ((tag, line) for line in original.lines for tag in line.tags if isinstance(tag, _Mark))
        self._arguments = {tag: [t.name for t in tensors_in((line.args, line.kwargs))] for tag, line in marked}
        self._wanted: list[str] = []
        numbers = [arg for arg in tree_iter(trace.args) if isinstance(arg, NumberProxy)]
        tensors = [
            tensor for tensor in tensors_in(trace.args) if original.shapes.get(tensor.name) == static_shape(tensor)
        ]
        self._prediction = Prediction(original.lines, [*tensors, *numbers], original.shapes, self._wanted)

    def add_call(self, bsym: BoundSymbol) -> None:
        names = next((self._arguments[tag] for tag in bsym.tags if tag in self._arguments), None)
        if names and (slots := _eager_slots(call := Call(bsym, contract_of(bsym.sym)))):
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
        self.bsyms.append(_compat.rebound(ending, args=(result, *saved)))

    def _taking(self, output: TensorProxy) -> Call:
        bsym = _caller.bind(output, output=None)
        if output.name in self._makers:
            tag_lines([bsym], line_of(self._makers[output.name]))
        return Call(bsym, None)

    def _restride(self, names: dict[tuple[Call, int], str], exact: bool, why: str, at: BoundSymbol) -> list[Any]:
        """Add a line for some slots of some calls, given the name that each one's tensor had in the original."""
        tensors = [call.tensors[slot] for call, slot in names]
        producers = (self._makers[t.name].sym.name if t.name in self._makers else "input" for t in tensors)
        sites = [Site(*place, producer, "forward", self._record.mode) for place, producer in zip(names, producers)]
        self._record.sites += sites
        self._wanted += names.values()
        function = partial(_run, self._prediction, list(names.values()), sites, exact)
        results = [TensorProxy(like=tensor) for tensor in tensors]
        bsym = bind("eager", next(self._numbers), function, [*tensors, *self._prediction.inputs], results, why, at)
        self.bsyms.append(_compat.kept_out_of_thunders_graphs(bsym))
        self.touched.update(proxy.name for proxy in (*bsym.flat_proxy_args, *results))
        return results


def _run(prediction: Prediction, names: Sequence[str], sites: Sequence[Site], exact: bool, *values: Any) -> list[Any]:
    expected = prediction(values[len(names) :])
    return restride(sites, values[: len(names)], list(map(expected.get, names)), exact)
