"""Keep a program as it was written, because eager's strides follow from that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from thunder.core.proxies import ProxyTag
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.extend import Executor

from thunder_contracts._compat import claiming as _claiming
from thunder_contracts.ir import history
from thunder_contracts.ir.dynamo import feeds_a_reader_of_strides
from thunder_contracts.ir.proxies import static_shape, tensors_in
from thunder_contracts.ir.sources import Origin, new_origin
from thunder_contracts.ir.symbols import with_bsyms
from thunder_contracts.plan.call import Call
from thunder_contracts.state import TraceState


@dataclass(frozen=True)
class Original:
    """A program, with each bound symbol as torch runs it."""

    bsyms: list[BoundSymbol]
    results: Any
    """What it returns, if those strides are wanted."""
    shapes: dict[str, tuple[int, ...]]
    """Those of the inputs. A later transform may change an input's proxy, as FSDP does to stand for a shard."""
    arguments: dict[Origin, list[str]]
    """The names of the tensors of each call that needs eager's strides."""


def keep_original(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Keep `trace` as the program that was written, and note the custom operators that need eager's strides."""
    state.written = trace
    custom = [executor for executor in state.executors if executor.name == "custom_op" and executor.implmap]
    for bsym in trace.bound_symbols:
        # A copy would take the write of an operator that has one.
        by_name = bsym.sym.executor is history.executor and eager_slots(call := state.call(bsym)) and not call.changed
        if by_name or any(_needs_eager_arguments(bsym, executor, state) for executor in custom):
            state.eager_arguments[new_origin(bsym)] = list(tensors_in((bsym.args, bsym.kwargs)))
            for output in bsym.flat_proxy_outs:  # Backward no longer has the inputs that the strides follow from.
                output.tags.discard(ProxyTag.RECOMPUTE_IN_BACKWARD)
    return trace


def prepare_original(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Share the `Original`, if eager's strides will be wanted."""
    written = state.written
    assert written is not None
    for_results = state.options.eager_strides or feeds_a_reader_of_strides()
    if for_results or state.eager_arguments:
        # Claiming renames tensors, but keeps the place of each in what the trace returns.
        *body, ending = written.bound_symbols
        returned = ending.args[0]["output"] if for_results else (), list(state.eager_arguments.values())
        *bsyms, ending = _claiming.claimed_by_torch(
            with_bsyms(written, [*body, ending.from_bsym(args=returned)]), state.executors
        )
        shapes = {tensor.name: static_shape(tensor) for tensor in tensors_in(written.args)}
        results, tensors = ending.args
        arguments = {origin: [t.name for t in its] for origin, its in zip(state.eager_arguments, tensors)}
        state.share(Original([bsym for bsym in bsyms if bsym.sym.executor is not None], results, shapes, arguments))
    return trace


def eager_slots(call: Call) -> list[int]:
    return [demand.slot for demand in call.demands if demand.requirement.has("as_in_eager")]


def _needs_eager_arguments(bsym: BoundSymbol, executor: Executor, state: TraceState) -> bool:
    if (symbol := getattr(executor.implmap.get(bsym.sym.id), "symbol", None)) is None:
        return False
    return bool(
        eager_slots(Call(symbol.bind(*bsym.args, **bsym.kwargs, output=bsym.output), state.contract_of(symbol)))
    )
