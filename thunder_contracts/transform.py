"""The transform that users pass to Thunder."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from thunder.core.compile_data import using_symbolic_values
from thunder.core.trace import TraceCtx
from thunder.core.transform_common import Transform
from thunder.extend import Executor
from thunder.transforms.cudagraph import CUDAGraphTransform

from thunder_contracts import _compat
from thunder_contracts.capture.pool import Pools
from thunder_contracts.capture.rewrite import capture_trace
from thunder_contracts.cudnn.rebind import rebind_attention, tailor
from thunder_contracts.early import expand_masks, relax_fused_views
from thunder_contracts.errors import ContractError
from thunder_contracts.placement import chains_of, move_chains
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

    One instance may serve many functions and threads. Their CUDA graphs then share memory.

    Args:
        rebind: Whether an operator may be replaced by an implementation with a looser contract. So far that is
            Thunder's cuDNN attention, by a binding that tells cuDNN the true strides.
        cuda_graphs: Whether to run whatever is capturable as CUDA graphs.

    Example:
        >>> model = thunder.jit(model, transforms=[ContractTransform()])
    """

    def __init__(self, *, rebind: bool = True, cuda_graphs: bool = False) -> None:
        for name, value in {"rebind": rebind, "cuda_graphs": cuda_graphs}.items():
            if not isinstance(value, bool):
                raise ContractError(f"`{name}` must be True or False, not {value!r}.")
        self._rebind = rebind
        self._cuda_graphs = cuda_graphs
        self._pools = Pools()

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
            if self._precedes_thunders_graphs() or self._cuda_graphs:
                _compat.keep_random_numbers_on_the_device()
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
        trace, record, wary = unshare_targets(computation_trace), Record(), self._precedes_thunders_graphs()
        make_plan = partial(plan_trace, contract_of=contract_of, symbolic=using_symbolic_values(), wary=wary)
        plan = make_plan(trace)

        chains = chains_of(trace, plan)
        # Without graphs, a transfer that the user wrote is left as written.
        if movable := [chain for chain in chains if chain.destination and (chain.sites or self._cuda_graphs or wary)]:
            record.sites += (site for chain in movable for site in chain.sites)
            trace = move_chains(trace, plan, movable)
            plan = make_plan(trace)
        wishes = wishes_of(plan)
        steered = tailor(steer_fusions(trace, wishes), {name: w.order for name, w in wishes.items() if w.exact})
        if steered is not trace:
            trace, plan = steered, make_plan(steered)

        check_order(plan)
        trace = rewrite(trace, plan, record, {name for chain in chains if chain.constant for name in chain.tensors})
        return capture_trace(trace, plan, record, contract_of, self._pools) if self._cuda_graphs and not wary else trace

    def _precedes_thunders_graphs(self) -> bool:
        """Return whether Thunder's `CUDAGraphTransform` comes later, and so does the capturing."""
        others = [t for t in _compat.transforms_in_use() if t is self or isinstance(t, CUDAGraphTransform)]
        if any(t is self for t in others) and others[0] is not self:
            raise ContractError(
                "CUDAGraphTransform is listed before ContractTransform, and would hide the operators inside its "
                "graphs. Reorder them as `transforms=[ContractTransform(), CUDAGraphTransform()]`, or better, use "
                "`ContractTransform(cuda_graphs=True)` alone."
            )
        return any(isinstance(t, CUDAGraphTransform) for t in others)
