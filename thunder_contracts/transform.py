"""The transform that users pass to Thunder."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from operator import and_
from typing import Any

from thunder.core.compile_data import using_symbolic_values
from thunder.core.module import ThunderModule
from thunder.core.trace import TraceCtx
from thunder.core.transform_common import Transform
from thunder.extend import Executor
from thunder.transforms.cudagraph import CUDAGraphTransform

from thunder_contracts import _compat
from thunder_contracts.capture.pool import Pools
from thunder_contracts.capture.rewrite import capture_trace
from thunder_contracts.cudnn import operators as strided_cudnn
from thunder_contracts.cudnn.rebind import rebind_attention, tailor
from thunder_contracts.eager.rewrite import follow_eager, keep_original
from thunder_contracts.early import expand_masks, relax_fused_views, save_random_draws
from thunder_contracts.errors import ContractError
from thunder_contracts.options import Options
from thunder_contracts.placement import chains_of, move_chains
from thunder_contracts.plan import Plan, plan_trace
from thunder_contracts.record import Mode, Operator, Record
from thunder_contracts.registry import contract_of, load_plugins
from thunder_contracts.rewrite import rewrite
from thunder_contracts.sources import tag_lines
from thunder_contracts.steering import steer_fusions, wishes_of
from thunder_contracts.versions import check_executors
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
        eager_strides: Whether returned tensors get the stride order that eager gives them, so that `.view` works on
            them as it does in eager.

    Example:
        >>> model = thunder.jit(model, transforms=[ContractTransform()])
    """

    def __init__(
        self,
        *,
        mode: Mode = "fix",
        rebind: bool = True,
        cuda_graphs: bool = False,
        verify: bool = False,
        eager_strides: bool = False,
    ) -> None:
        self._options = Options(mode, rebind, cuda_graphs, verify, eager_strides)
        self._pools = Pools()

    def transform_module(self, model: ThunderModule) -> None:
        _compat.generate_lazy_code(model)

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
        options, before_thunders_graphs = self._options_in_force(), self._precedes_thunders_graphs()
        check_executors(trace, executors_list)
        keep_original(trace, executors_list, options.eager_strides)
        if options.mode != "audit":
            if before_thunders_graphs or options.cuda_graphs:
                _compat.keep_random_numbers_on_the_device()
            if options.rebind:
                trace = rebind_attention(trace, executors_list)
            save_random_draws(trace)
            trace = expand_masks(trace, executors_list)
            trace = relax_fused_views(trace, executors_list)
            trace = protect_writers(trace, executors_list)
        return prologue_trace, trace, epilogue_trace

    def transform_trace_post_optimization(self, computation_trace: TraceCtx, **kwargs: Any) -> TraceCtx:
        if any(isinstance(tag, Record) for tag in computation_trace.tags):
            return computation_trace
        options = self._options_in_force()
        trace, record, wary = unshare_targets(computation_trace), Record(options.mode), self._precedes_thunders_graphs()
        audit = options.mode == "audit"
        make_plan = partial(
            plan_trace, contract_of=contract_of, symbolic=using_symbolic_values(), wary=wary, raises=not audit
        )
        plan = make_plan(trace)
        _list_operators(plan, record)
        if audit:
            return follow_eager(rewrite(trace, plan, record), plan, record, options.eager_strides)

        chains = chains_of(trace, plan)
        # Without graphs, a transfer that the user wrote is left as written.
        if movable := [chain for chain in chains if chain.destination and (chain.sites or options.cuda_graphs or wary)]:
            record.sites += (site for chain in movable for site in chain.sites)
            trace = move_chains(trace, plan, movable)
            plan = make_plan(trace)
        wishes = wishes_of(plan)
        steered = tailor(steer_fusions(trace, wishes), {name: w.order for name, w in wishes.items() if w.exact})
        if steered is not trace:
            trace, plan = steered, make_plan(steered)

        check_order(plan)
        constants = {name for chain in chains if chain.constant for name in chain.tensors}
        trace = rewrite(trace, plan, record, constants, options.verify)
        if options.cuda_graphs and not wary:
            trace = capture_trace(trace, plan, record, contract_of, self._pools, options.verify)
        return follow_eager(trace, plan, record, options.eager_strides)

    def _options_in_force(self) -> Options:
        """The first instance in a list of transforms does the work of them all."""
        given = (t._options for t in _compat.transforms_in_use() if isinstance(t, ContractTransform))
        return reduce(and_, given, self._options)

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
