"""Keep a program as it was written, because eager's strides follow from that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import thunder.torch as ltorch
from thunder.core.proxies import ProxyTag
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace
from thunder.extend import Executor

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.analysis.call import Call
from thunder_contracts.ir.proxies import static_shape, tensors_in
from thunder_contracts.ir.sources import Origin, new_origin
from thunder_contracts.passes.state import TraceState


@dataclass(frozen=True)
class Original:
    """A program, with each line as torch runs it."""

    lines: list[BoundSymbol]
    results: Any
    shapes: dict[str, tuple[int, ...]]
    """Those of the inputs. A later transform may change an input's proxy, as FSDP does to stand for a shard."""
    arguments: dict[Origin, list[str]]
    """The names of the tensors of each call that needs eager's strides."""


def keep_original(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Set `state.original`, if eager's strides will be wanted. No pass may have changed `trace` yet."""
    original = from_trace(trace)
    original.bound_symbols = list(_without_checkpoints(trace.bound_symbols))
    custom = [executor for executor in state.executors if executor.name == "custom_op" and executor.implmap]
    origins = set()
    for bsym in original.bound_symbols:
        if any(_needs_eager_arguments(bsym, executor, state) for executor in custom):
            origins.add(new_origin(bsym))
            for output in bsym.flat_proxy_outs:  # Backward no longer has the inputs that the strides follow from.
                output.tags.discard(ProxyTag.RECOMPUTE_IN_BACKWARD)
    if origins or state.options.eager_strides:
        *lines, ending = _thunder.claimed_by_torch(original, state.executors)
        lines = [line for line in lines if line.sym.executor is not None]
        shapes = {tensor.name: static_shape(tensor) for tensor in tensors_in(trace.args)}
        arguments = {
            origin: [tensor.name for tensor in tensors_in((line.args, line.kwargs))]
            for line in lines
            for origin in origins & line.tags
        }
        state.original = Original(lines, ending.args[0]["output"], shapes, arguments)
    return trace


def eager_slots(call: Call) -> list[int]:
    return [demand.slot for demand in call.demands if demand.requirement.has("as_in_eager")]


def _without_checkpoints(bsyms: Sequence[BoundSymbol]) -> Iterator[BoundSymbol]:
    for bsym in bsyms:
        yield from _without_checkpoints(bsym.subsymbols) if bsym.sym == ltorch.checkpoint else (bsym,)


def _needs_eager_arguments(bsym: BoundSymbol, executor: Executor, state: TraceState) -> bool:
    if (symbol := getattr(executor.implmap.get(bsym.sym.id), "symbol", None)) is None:
        return False
    return bool(
        eager_slots(Call(symbol.bind(*bsym.args, **bsym.kwargs, output=bsym.output), state.contract_of(symbol)))
    )
