"""The transform that users pass to Thunder."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, get_args

from thunder.core.compile_data import using_symbolic_values
from thunder.core.trace import TraceCtx
from thunder.core.transform_common import Transform
from thunder.extend import Executor
from thunder.transforms.cudagraph import CUDAGraphTransform

from thunder_contracts import _compat
from thunder_contracts.capture.pool import Pools
from thunder_contracts.capture.rewrite import capture_trace
from thunder_contracts.cudnn import operators as strided_cudnn
from thunder_contracts.cudnn.rebind import rebind_attention, tailor
from thunder_contracts.early import expand_masks, relax_fused_views, save_random_draws
from thunder_contracts.errors import ContractError, suggest
from thunder_contracts.placement import chains_of, move_chains
from thunder_contracts.plan import Plan, plan_trace
from thunder_contracts.record import Mode, Operator, Record
from thunder_contracts.registry import contract_of, load_plugins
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
        mode: "fix" repairs. "audit" changes nothing, whatever the other keywords say, and records what is due.
            "strict" raises `ContractError` rather than copy or transfer, but still takes views and rebinds.
        rebind: Whether an operator may be replaced by an implementation with a looser contract. So far that is
            Thunder's cuDNN attention, by a binding that tells cuDNN the true strides.
        cuda_graphs: Whether to run whatever is capturable as CUDA graphs.
        verify: Whether to check, as they run, what kernels' contracts promise, and each graph's first replay. It waits
            for the GPU around each kernel, so a CUDA fault is pinned on its operator.

    Example:
        >>> model = thunder.jit(model, transforms=[ContractTransform()])
    """

    def __init__(
        self, *, mode: Mode = "fix", rebind: bool = True, cuda_graphs: bool = False, verify: bool = False
    ) -> None:
        if mode not in get_args(Mode):
            raise ContractError(f"There is no mode {mode!r}.{suggest(str(mode), get_args(Mode))}")
        for name, value in {"rebind": rebind, "cuda_graphs": cuda_graphs, "verify": verify}.items():
            if not isinstance(value, bool):
                raise ContractError(f"`{name}` must be True or False, not {value!r}.")
        self._mode: Mode = mode
        self._verify = verify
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
        load_plugins()
        trace = computation_trace
        if _PREPARED in trace.tags:
            return prologue_trace, trace, epilogue_trace
        trace.tags.add(_PREPARED)
        tag_lines(trace.bound_symbols)
        before_thunders_graphs = self._precedes_thunders_graphs()
        if self._mode != "audit":
            if before_thunders_graphs or self._cuda_graphs:
                _compat.keep_random_numbers_on_the_device()
            if self._rebind:
                trace = rebind_attention(trace, executors_list)
            save_random_draws(trace)
            trace = expand_masks(trace, executors_list)
            trace = relax_fused_views(trace, executors_list)
            trace = protect_writers(trace, executors_list)
        return prologue_trace, trace, epilogue_trace

    def transform_trace_post_optimization(self, computation_trace: TraceCtx, **kwargs: Any) -> TraceCtx:
        if any(isinstance(tag, Record) for tag in computation_trace.tags):
            return computation_trace
        trace, record, wary = unshare_targets(computation_trace), Record(self._mode), self._precedes_thunders_graphs()
        audit = self._mode == "audit"
        make_plan = partial(
            plan_trace, contract_of=contract_of, symbolic=using_symbolic_values(), wary=wary, raises=not audit
        )
        plan = make_plan(trace)
        _list_operators(plan, record)
        if audit:
            return rewrite(trace, plan, record)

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
        constants = {name for chain in chains if chain.constant for name in chain.tensors}
        trace = rewrite(trace, plan, record, constants, self._verify)
        if self._cuda_graphs and not wary:
            trace = capture_trace(trace, plan, record, contract_of, self._pools, self._verify)
        return trace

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


def _list_operators(plan: Plan, record: Record) -> None:
    for call in (treatment.call for treatment in plan.treatments):
        symbol = call.bsym.sym
        rebound = symbol.executor is strided_cudnn.executor and symbol != strided_cudnn.draw_rng
        if rebound or call.contract is None:
            entry = Operator(symbol.name, str(getattr(symbol.executor, "name", "")), plan.direction, call.source)
            (record.rebinds if rebound else record.uncontracted).append(entry)
