"""The transform that users pass to Thunder."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from thunder.core.compile_data import using_symbolic_values
from thunder.core.trace import TraceCtx
from thunder.core.transform_common import Transform
from thunder.extend import Executor

from thunder_contracts.cudnn.rebind import rebind_attention, tailor
from thunder_contracts.early import expand_masks, relax_fused_views
from thunder_contracts.errors import ContractError
from thunder_contracts.plan import plan_trace
from thunder_contracts.record import Record
from thunder_contracts.registry import contract_of
from thunder_contracts.rewrite import rewrite
from thunder_contracts.sources import tag_lines
from thunder_contracts.steering import steer_fusions, wishes_of
from thunder_contracts.writers.protect import protect_writers
from thunder_contracts.writers.verify import check_order, unshare_targets

_PREPARED = "prepared for contracts"


class ContractTransform(Transform):
    """Repairs each tensor that breaks the contract of the operator that reads it.

    The transform keeps no state, so one instance may serve many functions and threads.

    Args:
        rebind: Whether an operator may be replaced by an implementation with a looser contract. So far that is
            Thunder's cuDNN attention, by a binding that tells cuDNN the true strides.

    Example:
        >>> model = thunder.jit(model, transforms=[ContractTransform()])
    """

    def __init__(self, *, rebind: bool = True) -> None:
        if not isinstance(rebind, bool):
            raise ContractError(f"`rebind` must be True or False, not {rebind!r}.")
        self._rebind = rebind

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
            if self._rebind:
                trace = rebind_attention(trace, executors_list)
            trace = expand_masks(trace, executors_list)
            trace = relax_fused_views(trace, executors_list)
            trace = protect_writers(trace, executors_list)
        return prologue_trace, trace, epilogue_trace

    def transform_trace_post_optimization(self, computation_trace: TraceCtx, **kwargs: Any) -> TraceCtx:
        if any(isinstance(tag, Record) for tag in computation_trace.tags):
            return computation_trace
        trace = unshare_targets(computation_trace)
        make_plan = partial(plan_trace, contract_of=contract_of, symbolic=using_symbolic_values())
        plan = make_plan(trace)
        wishes = wishes_of(plan)
        steered = tailor(steer_fusions(trace, wishes), {name: w.order for name, w in wishes.items() if w.exact})
        if steered is not trace:
            trace, plan = steered, make_plan(steered)
        check_order(trace, plan)
        return rewrite(trace, plan)
