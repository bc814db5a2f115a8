"""The calls that are faster outside a graph, because a large tensor would be copied into or out of it.

Logits that pass from one subgraph to the next are the usual case.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from thunder.core.proxies import ProxyTag
from thunder.core.trace import TraceCtx

from thunder_contracts.ir.proxies import static_bytes, tensors_in
from thunder_contracts.plan import costs
from thunder_contracts.plan.aliasing import Aliasing
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.hints import INCOMING_GRADIENT
from thunder_contracts.plan.plan import input_names

REASON = "a graph would have to copy a large tensor in or out, which takes longer than the launch"
MADE_OUTSIDE = "made outside the graphs"
"""The tag by which backward knows a saved tensor that does not lie in a pool."""


def activations(trace: TraceCtx) -> set[str]:
    """Return the inputs that are in new memory on each call. A parameter, a cache or a mask may well stay in place."""
    trained = (t for t in tensors_in(trace.args) if t.requires_grad and ProxyTag.STATIC_MEMORY_LOCATION not in t.tags)
    saved = (t for t in tensors_in(trace.args) if MADE_OUTSIDE in t.tags)
    return {t.name for t in (*trained, *saved)} | {name for name, how in input_names(trace) if how == INCOMING_GRADIENT}


def calls_on_large_tensors(calls: Sequence[Call], aliasing: Aliasing, moving: set[str]) -> Iterator[Call]:
    """Yield each call that reads a large tensor at a new address, or makes one that the caller gets.

    A call of the second kind then runs after the graph, so what it keeps alive must be smaller than what it makes.
    """
    moving, made = set(moving), set[str]()
    for call in calls:
        outputs = [promise.output for promise in call.promises]
        escaping = sum(static_bytes(p.output) for p in call.promises if not p.aliases and aliasing.may_escape(p.output))
        kept = sum(static_bytes(tensor) for tensor in call.tensors if tensor.name in made)
        reads = any(
            aliasing.canonical(t).name in moving and static_bytes(t) >= costs.TOO_LARGE_TO_COPY for t in call.tensors
        )
        if reads or escaping >= max(costs.TOO_LARGE_TO_COPY, kept):
            moving.update(output.name for output in outputs)
            yield call
        made.update(output.name for output in outputs)


def mark_saved_outside(outside: Sequence[Call], aliasing: Aliasing) -> None:
    """Tag each saved tensor that may lie in memory which one of these calls makes."""
    for promise in (promise for call in outside for promise in call.promises if promise.fresh):
        for tensor in aliasing.memory(promise.output).saved:
            tensor.tags.add(MADE_OUTSIDE)
