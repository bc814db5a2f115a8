"""The transform that users pass to Thunder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from thunder.core.compile_data import using_symbolic_values
from thunder.core.trace import TraceCtx
from thunder.core.transform_common import Transform
from thunder.extend import Executor

from thunder_contracts.plan import plan_trace
from thunder_contracts.record import Record
from thunder_contracts.registry import contract_of
from thunder_contracts.rewrite import rewrite
from thunder_contracts.sources import tag_lines
from thunder_contracts.views import relax_fused_views
from thunder_contracts.writers.protect import protect_writers
from thunder_contracts.writers.verify import check_order, unshare_targets

_PREPARED = "prepared for contracts"


class ContractTransform(Transform):
    """Repairs each tensor that breaks the contract of the operator that reads it.

    The transform keeps no state, so one instance may serve many functions and threads.

    Example:
        >>> model = thunder.jit(model, transforms=[ContractTransform()])
    """

    def transform_traces_pre_prologue(
        self,
        prologue_trace: TraceCtx,
        computation_trace: TraceCtx,
        epilogue_trace: TraceCtx | None,
        *,
        executors_list: Sequence[Executor] = (),
        **kwargs: Any,
    ) -> tuple[TraceCtx, TraceCtx, TraceCtx | None]:
        trace = computation_trace
        if _PREPARED not in trace.tags:
            trace.tags.add(_PREPARED)
            tag_lines(trace.bound_symbols)
            trace = relax_fused_views(trace, executors_list)
            trace = protect_writers(trace, executors_list)
        return prologue_trace, trace, epilogue_trace

    def transform_trace_post_optimization(self, computation_trace: TraceCtx, **kwargs: Any) -> TraceCtx:
        if any(isinstance(tag, Record) for tag in computation_trace.tags):
            return computation_trace
        trace = unshare_targets(computation_trace)
        plan = plan_trace(trace, contract_of, symbolic=using_symbolic_values())
        check_order(trace, plan)
        return rewrite(trace, plan)
