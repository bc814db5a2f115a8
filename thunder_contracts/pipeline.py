"""The passes, in the order in which they run.

There are two lists, because some things cannot be seen before executors claim a trace, and others cannot be changed
after. To see the trace after each pass, set the logger `thunder_contracts` to debug level.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from thunder.core.trace import TraceCtx, TraceProvenance

from thunder_contracts.attention.output_orders import set_output_orders
from thunder_contracts.attention.rebind import rebind_attention
from thunder_contracts.cuda_graphs.capture import capture_graphs
from thunder_contracts.eager_strides.follow import follow_eager
from thunder_contracts.eager_strides.original import keep_original
from thunder_contracts.passes.claims import meet_claims
from thunder_contracts.passes.fused_views import relax_fused_views
from thunder_contracts.passes.insert_fixups import insert_fixups
from thunder_contracts.passes.list_operators import list_operators
from thunder_contracts.passes.placement import place_tensors
from thunder_contracts.passes.producer_layouts import order_fusion_outputs
from thunder_contracts.passes.state import TraceState
from thunder_contracts.passes.workarounds.checkpoint_rng import save_random_draws
from thunder_contracts.passes.workarounds.device_rng import draw_on_the_device
from thunder_contracts.passes.workarounds.host_lines import keep_host_lines_uncaptured
from thunder_contracts.passes.writes.check_order import check_order
from thunder_contracts.passes.writes.protect import protect_writers
from thunder_contracts.passes.writes.unshare import unshare_targets

logger = logging.getLogger("thunder_contracts")


def always(state: TraceState) -> bool:
    return True


def repairing(state: TraceState) -> bool:
    """An audit changes nothing."""
    return state.options.mode != "audit"


def rebinding(state: TraceState) -> bool:
    return repairing(state) and state.options.rebind


def any_graphs(state: TraceState) -> bool:
    return repairing(state) and (state.options.cuda_graphs or state.layouts_may_change)


def own_graphs(state: TraceState) -> bool:
    return any_graphs(state) and not state.layouts_may_change


def thunders_graphs(state: TraceState) -> bool:
    return state.layouts_may_change


@dataclass(frozen=True)
class Pass:
    """One step of the pipeline.

    Attributes:
        run: Returns a new trace, or the one that it got if it has nothing to change. It leaves that one's lines alone.
        reason: Why the pass exists. It heads the trace that the pass returns.
        when: Whether to run it.
        replans: Whether a change that it makes outdates the plan. The next pass to ask then gets a new one.
    """

    run: Callable[[TraceCtx, TraceState], TraceCtx]
    reason: str
    when: Callable[[TraceState], bool] = repairing
    replans: bool = False


BEFORE_CLAIMING = [
    Pass(keep_original, "Eager's strides follow from the program as it was written", when=always),
    Pass(draw_on_the_device, "A replay cannot read the generator on the host", when=any_graphs),
    Pass(meet_claims, "An executor may claim a call that it then cannot trace"),
    Pass(rebind_attention, "cuDNN needs no copy if it is told the true strides", when=rebinding),
    Pass(save_random_draws, "Checkpointing must not draw again"),
    Pass(relax_fused_views, "A view inside a fusion cannot be guarded"),
    Pass(protect_writers, "Thunder takes a declared write for a pure function"),
]
"""These get the trace as it was written, before autodiff."""

AFTER_FUSION = [
    Pass(unshare_targets, "Thunder may have merged a tensor that is written with an equal one", replans=True),
    Pass(list_operators, "The report names what is unchecked or rebound", when=always),
    Pass(place_tensors, "A tensor built on the right device needs no transfer", replans=True),
    Pass(order_fusion_outputs, "A fusion can write the order that its consumer needs", replans=True),
    Pass(set_output_orders, "So can the cuDNN binding", replans=True),
    Pass(check_order, "No read may have crossed a declared write"),
    Pass(insert_fixups, "Each edge that is not proven gets a guard or a repair", when=always),
    Pass(capture_graphs, "What is capturable runs as CUDA graphs", when=own_graphs),
    Pass(follow_eager, "Some tensors must have eager's strides", when=always),
    Pass(keep_host_lines_uncaptured, "Thunder's graphs would capture a transfer", when=thunders_graphs),
]
"""These get the executable trace of forward, and then that of backward. What they insert must be executable too."""


def run_passes(passes: Sequence[Pass], trace: TraceCtx, state: TraceState) -> TraceCtx:
    for step in passes:
        if not step.when(state):
            continue
        result = step.run(trace, state)
        if result is not trace:
            result.set_provenance(TraceProvenance(f"Contracts, {step.run.__name__}: {step.reason}"))
            if step.replans:
                state.forget_plan()
        logger.debug("After %s:\n%s", step.run.__name__, result)
        trace = result
    return trace
