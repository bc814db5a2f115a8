"""The passes, in the order in which they run.

There is a list for each point at which the transform is called, because some things cannot be seen before
executors claim a trace, and others cannot be changed after.
To see the trace after each pass, set the logger `thunder_contracts` to debug level.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceProvenance

from thunder_contracts.attention.masks import report_biases
from thunder_contracts.attention.output_orders import set_output_orders
from thunder_contracts.attention.rebind import rebind_attention
from thunder_contracts.attention.switches import guard_switches
from thunder_contracts.cuda_graphs.automatic import capture_where_it_pays
from thunder_contracts.cuda_graphs.capture import capture_graphs
from thunder_contracts.eager_strides.follow import follow_eager
from thunder_contracts.eager_strides.original import keep_original, prepare_original
from thunder_contracts.eager_strides.queries import answer_layout_queries
from thunder_contracts.fusion.default import fuse_by_default
from thunder_contracts.fusion.memory import hand_over_arguments
from thunder_contracts.fusion.saving import mark_casts
from thunder_contracts.ir.sources import line_of
from thunder_contracts.passes.claims import meet_claims
from thunder_contracts.passes.fused_views import relax_fused_views
from thunder_contracts.passes.insert_fixups import insert_fixups
from thunder_contracts.passes.leave_to_torch import certain_faults, leave_to_torch
from thunder_contracts.passes.library_operators import (
    detach_constant_calls,
    enforce_inside_calls,
    trace_library_operators,
)
from thunder_contracts.passes.list_operators import list_operators
from thunder_contracts.passes.pad_gradients import mark_padded_results, pad_gradients
from thunder_contracts.passes.pad_products import pad_products
from thunder_contracts.passes.placement import place_tensors
from thunder_contracts.passes.producer_layouts import order_fusion_outputs
from thunder_contracts.passes.prologue import connect_in_one_step, join_checks
from thunder_contracts.passes.rebind_loss import rebind_losses, reuse_logits
from thunder_contracts.passes.reroute import decline_operators, decline_symbols
from thunder_contracts.passes.state import TraceState
from thunder_contracts.passes.unused_results import Variants
from thunder_contracts.passes.workarounds.autocast import (
    cast_as_torch,
    end_autocast,
    forget_earlier_autocast,
    miscast_lines,
)
from thunder_contracts.passes.workarounds.autograd_functions import note_single_results
from thunder_contracts.passes.workarounds.backward_arguments import complete_backward_arguments
from thunder_contracts.passes.workarounds.checkpoint_rng import inline_checkpoints, recomputed_draws, save_random_draws
from thunder_contracts.passes.workarounds.conditions import trace_conditions_as_python
from thunder_contracts.passes.workarounds.decompositions import decompose, wrongly_decomposed
from thunder_contracts.passes.workarounds.detach import stop_gradients_at_detach
from thunder_contracts.passes.workarounds.device_rng import draw_on_the_device
from thunder_contracts.passes.workarounds.dropout import draw_masks_as_with_gradients
from thunder_contracts.passes.workarounds.fused_clones import keep_returned_copies
from thunder_contracts.passes.workarounds.history import connect_only_gradients, watch_backward
from thunder_contracts.passes.workarounds.host_lines import keep_host_lines_uncaptured
from thunder_contracts.passes.workarounds.leaked_autocast import keep_autocast_off, leaks_before_products
from thunder_contracts.passes.workarounds.python_objects import trace_objects_as_python
from thunder_contracts.passes.workarounds.source_lines import note_lines_of_replacements, tag_origins
from thunder_contracts.passes.workarounds.split_graphs import compile_other_parts_for_each_size
from thunder_contracts.passes.workarounds.summed_loss import supply_total_weight
from thunder_contracts.passes.workarounds.symbolic_checkers import keep_checkers_out_of_the_trace
from thunder_contracts.passes.workarounds.traced_functions import compile_for_each_size, replace_functions
from thunder_contracts.passes.writes.announce import announce_writes
from thunder_contracts.passes.writes.check_order import check_order
from thunder_contracts.passes.writes.in_place import restate_writes, undo_alias_updates, writes_seen_through_views
from thunder_contracts.passes.writes.protect import protect_writers
from thunder_contracts.passes.writes.unshare import unshare_targets
from thunder_contracts.record import Record, Workaround

logger = logging.getLogger("thunder_contracts")


def always(state: TraceState) -> bool:
    return True


def repairing(state: TraceState) -> bool:
    """An audit changes nothing."""
    return state.options.mode != "audit"


def rebinding(state: TraceState) -> bool:
    return state.options.rebinds


def may_copy_for_speed(state: TraceState) -> bool:
    return state.options.copies_for_speed


def may_reuse_saved(state: TraceState) -> bool:
    """Thunder's graphs would bake in that a backward is the last, and `verify` reads a graph's arguments again."""
    return rebinding(state) and not (state.precedes_thunders_graphs or state.options.verify)


def any_graphs(state: TraceState) -> bool:
    return own_graphs(state) or automatic_graphs(state) or (repairing(state) and state.precedes_thunders_graphs)


def own_graphs(state: TraceState) -> bool:
    return repairing(state) and state.options.cuda_graphs is True and not state.precedes_thunders_graphs


def is_final(state: TraceState) -> bool:
    return repairing(state) and state.has_last_word


def automatic_graphs(state: TraceState) -> bool:
    """With symbolic sizes, a graph's memory is not known. With `verify`, the host always seems to be the limit."""
    return state.options.cuda_graphs == "auto" and is_final(state) and not (state.symbolic or state.options.verify)


def thunders_graphs(state: TraceState) -> bool:
    return state.precedes_thunders_graphs


@dataclass(frozen=True)
class Pass:
    """One step of the pipeline.

    Attributes:
        run: Returns a new trace, or the one that it got if it has nothing to change. It leaves that one's lines alone.
        reason: Why the pass exists. It heads the trace that the pass returns.
        when: Whether to run it. By default it runs in every mode but audit.
        replans: Whether a change that it makes outdates the plan. The next pass to ask then gets a new one.
        due: Yields the lines on which Thunder alone would differ from eager, for the report. An audit asks it too.
    """

    run: Callable[[TraceCtx, TraceState], TraceCtx]
    reason: str
    when: Callable[[TraceState], bool] = repairing
    replans: bool = False
    due: Callable[[TraceCtx, TraceState], Iterable[BoundSymbol]] | None = None


BEFORE_TRACING = [
    (note_lines_of_replacements, True),
    (trace_library_operators, True),
    (forget_earlier_autocast, False),
    (replace_functions, False),
    (trace_objects_as_python, False),
    (trace_conditions_as_python, False),
    (answer_layout_queries, False),
]
"""These change how Thunder's interpreter traces the function. There is no trace yet.
The flag says if one runs in an audit too."""

BEFORE_CLAIMING = [
    Pass(end_autocast, "Thunder would apply autocast again to whatever is traced from here on"),
    Pass(undo_alias_updates, "Thunder's renaming takes inputs that share memory for one tensor"),
    Pass(tag_origins, "Thunder's passes drop source lines, but hand tags on", when=always),
    Pass(note_single_results, "The report names a fault that is cured before tracing", when=always),
    Pass(compile_other_parts_for_each_size, "Under thunderfx, Inductor's parts keep the first call's numbers"),
    Pass(fuse_by_default, "Every install has Inductor, and few have nvFuser", when=rebinding),
    Pass(inline_checkpoints, "The other passes must see inside a checkpoint"),
    Pass(cast_as_torch, "Thunder's autocast covers fewer operators than torch's", due=miscast_lines),
    Pass(keep_original, "Eager's strides follow from the program as it was written", when=always),
    Pass(compile_for_each_size, "Thunder's interpolate keeps the sizes of its first call, though they are symbolic"),
    Pass(decompose, "Thunder's decomposition or gradient rule differs from torch's", due=wrongly_decomposed),
    Pass(rebind_losses, "A loss needs no float32 copy of its logits", when=rebinding),
    Pass(restate_writes, "Thunder loses writes through views, and their gradients", due=writes_seen_through_views),
    Pass(keep_returned_copies, "Thunder or a fusion may answer a copy with the tensor itself"),
    Pass(stop_gradients_at_detach, "Thunder passes zeros through a detach"),
    Pass(detach_constant_calls, "A custom operator may have no gradient, and need none", when=always),
    Pass(draw_on_the_device, "A replay cannot read the generator on the host", when=any_graphs),
    Pass(guard_switches, "torch's switches decide who runs an attention"),
    Pass(keep_checkers_out_of_the_trace, "With symbolic sizes, a checker leaves lines that cannot run"),
    Pass(decline_symbols, "An executor may claim a call that it gets wrong", when=always),
    Pass(rebind_attention, "cuDNN needs no copy if it is told the true strides", when=rebinding),
    Pass(decline_operators, "A contract may send its call to the next executor", when=always),
    Pass(meet_claims, "An executor may claim a call that it then cannot trace"),
    Pass(leave_to_torch, "Thunder's formula gives another value or gradient than torch's", due=certain_faults),
    Pass(draw_masks_as_with_gradients, "One seed must give one dropout mask, with gradients and without"),
    Pass(save_random_draws, "Checkpointing must not draw again", due=recomputed_draws),
    Pass(mark_casts, "The caller may overwrite a tensor of which eager saves only a cast"),
    Pass(relax_fused_views, "A view inside a fusion cannot be guarded"),
    Pass(protect_writers, "Thunder takes a declared write for a pure function"),
    Pass(watch_backward, "Thunder makes zeros for unused results, and drops a second derivative", when=always),
    Pass(mark_padded_results, "Backward's two products should share one padded gradient", when=may_copy_for_speed),
    Pass(join_checks, "The host should spend little on a call"),
    Pass(connect_in_one_step, "The host should spend little on autograd"),
    Pass(prepare_original, "Some tensors will need eager's strides", when=always),
]
"""These get the trace before autodiff."""

AFTER_FUSION = [
    Pass(complete_backward_arguments, "A gradient may ignore the incoming ones", replans=True),
    Pass(connect_only_gradients, "Autograd would pass zeros where eager passes nothing"),
    Pass(unshare_targets, "Thunder may have merged a tensor that is written with an equal one", replans=True),
    Pass(supply_total_weight, "The backward of a summed loss fails without it", replans=True),
    Pass(enforce_inside_calls, "A call that torch runs may call custom operators", when=always, replans=True),
    Pass(list_operators, "The report names what is unchecked or rebound", when=always),
    Pass(place_tensors, "A tensor built on the right device needs no transfer", replans=True),
    Pass(pad_gradients, "A fusion can write a gradient with its padding", when=may_copy_for_speed, replans=True),
    Pass(pad_products, "Aligned sizes may save more time than the copies take", when=may_copy_for_speed, replans=True),
    Pass(reuse_logits, "A loss's gradient can take the place of its logits", when=may_reuse_saved, replans=True),
    Pass(report_biases, "Every byte that is written is in the report", replans=True),
    Pass(order_fusion_outputs, "A fusion can write the order that its consumer needs", replans=True),
    Pass(set_output_orders, "The cuDNN binding can write the order that its consumer needs", replans=True),
    Pass(keep_autocast_off, "An Inductor region turns autocast on again", replans=True, due=leaks_before_products),
    Pass(check_order, "No read may have crossed a declared write"),
    Pass(insert_fixups, "Each edge that is not proven gets a guard or a repair", when=always),
    Pass(follow_eager, "Some tensors must have eager's strides", when=always),
    Pass(announce_writes, "Autograd does not see a fusion's write"),
    Pass(capture_graphs, "What is capturable runs as CUDA graphs", when=own_graphs),
    Pass(capture_where_it_pays, "CUDA graphs help where the host is the limit", when=automatic_graphs),
    Pass(hand_over_arguments, "A region frees what it reads last", when=is_final),
    Pass(keep_host_lines_uncaptured, "Thunder's graphs would capture a transfer", when=thunders_graphs),
]
"""These get the executable trace of forward, and then that of backward. What they insert must be executable too."""


def after_fusion(fused: TraceCtx, earlier: TraceState) -> TraceCtx:
    """Return the final trace of one pass, tagged with its record. A backward gets variants for missing gradients."""

    def finish(trace: TraceCtx) -> tuple[TraceCtx, TraceState]:
        state = replace(earlier, record=Record(earlier.options.mode), zero_padded=[])
        trace = run_passes(AFTER_FUSION, trace, state)
        trace.tags.discard(earlier)
        trace.tags.add(state.record)
        return trace, state

    final, state = finish(fused)
    for variants in (tag for tag in fused.tags if isinstance(tag, Variants)):
        variants.prepare(fused, state, finish)
    return final


def run_passes(passes: Sequence[Pass], trace: TraceCtx, state: TraceState) -> TraceCtx:
    for step in passes:
        for bsym in step.due(trace, state) if step.due else ():
            state.workarounds.append(Workaround(bsym.sym.name, step.reason, line_of(bsym)))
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
