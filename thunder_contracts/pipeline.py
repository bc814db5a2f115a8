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

from thunder_contracts.fixups.claims import meet_claims
from thunder_contracts.fixups.eager_strides.follow import follow_eager
from thunder_contracts.fixups.eager_strides.original import keep_original, prepare_original
from thunder_contracts.fixups.insert import insert_fixups
from thunder_contracts.fixups.placement import place_tensors
from thunder_contracts.fixups.producer_layouts import order_outputs
from thunder_contracts.fixups.prologue import guard_assumptions
from thunder_contracts.fixups.reroute import decline_operators, decline_symbols
from thunder_contracts.fixups.varying import compute_sizes
from thunder_contracts.graphs.modes import capture_graphs
from thunder_contracts.ir.sources import source_of, tag_origins
from thunder_contracts.kernels.attention.rebind import bypass_cudnns_checker, rebind_attention
from thunder_contracts.kernels.fusion.default import choose_fuser
from thunder_contracts.kernels.fusion.memory import hand_over_arguments
from thunder_contracts.kernels.loss.rebind import rebind_losses
from thunder_contracts.kernels.products.gradients import mark_padded_results, pad_gradients
from thunder_contracts.kernels.products.operands import pad_products
from thunder_contracts.report.record import Record, Workaround
from thunder_contracts.semantics.autocast import cast_as_torch, forget_earlier_autocast, miscast_calls
from thunder_contracts.semantics.autograd_node import match_forward_and_backward, watch_backward
from thunder_contracts.semantics.checkpoints import inline_checkpoints, recomputed_draws, save_random_draws
from thunder_contracts.semantics.conditions import trace_conditions_as_python
from thunder_contracts.semantics.constants import mark_constants
from thunder_contracts.semantics.decompositions import decompose, wrongly_decomposed
from thunder_contracts.semantics.inlining import inline_as_autodiff_would
from thunder_contracts.semantics.leave_to_torch import certain_faults, leave_to_torch
from thunder_contracts.semantics.library_operators import enforce_inside_calls
from thunder_contracts.semantics.plain_data import guard_plain_data
from thunder_contracts.semantics.python_objects import trace_objects_as_python
from thunder_contracts.semantics.shape_types import type_shapes_as_torch
from thunder_contracts.semantics.split_graphs import compile_other_parts_for_each_size, single_results
from thunder_contracts.semantics.symbolic.autograd_functions import fix_sizes_in_autograd_functions
from thunder_contracts.semantics.symbolic.inputs import choose_symbolic_inputs
from thunder_contracts.semantics.symbolic.reads import read_numbers_as_python
from thunder_contracts.semantics.symbolic.retrace import with_guarded_sizes
from thunder_contracts.semantics.traced_functions import replace_functions
from thunder_contracts.semantics.unused_results import Variants
from thunder_contracts.semantics.writes.in_place import (
    functionalize_writes,
    without_alias_updates,
    writes_seen_through_views,
)
from thunder_contracts.semantics.writes.protect import protect_writers
from thunder_contracts.semantics.writes.unshare import unshare_targets
from thunder_contracts.state import TraceState

logger = logging.getLogger("thunder_contracts")


def always(state: TraceState) -> bool:
    return True


def repairing(state: TraceState) -> bool:
    """Return whether passes may change the trace. An audit changes nothing."""
    return state.options.mode != "audit"


def rebinding(state: TraceState) -> bool:
    return state.options.rebinds


def may_copy_for_speed(state: TraceState) -> bool:
    return state.options.copies_for_speed


def is_final(state: TraceState) -> bool:
    return repairing(state) and state.has_last_word


@dataclass(frozen=True)
class Pass:
    """One step of the pipeline.

    Attributes:
        run: Returns a new trace, or the given one if it has nothing to change. It mutates none of its bound symbols.
        reason: Why the pass exists. It heads the trace that the pass returns.
        when: Whether to run it. By default it runs in every mode but audit.
        replans: Whether a change that it makes outdates the plan. The next pass to ask then gets a new one.
        due: Yields the calls on which Thunder alone would differ from eager, for the report. An audit asks it too.
    """

    run: Callable[[TraceCtx, TraceState], TraceCtx]
    reason: str
    when: Callable[[TraceState], bool] = repairing
    replans: bool = False
    due: Callable[[TraceCtx, TraceState], Iterable[BoundSymbol | str]] | None = None


BEFORE_TRACING = [
    choose_symbolic_inputs,
    replace_functions,
    forget_earlier_autocast,
    trace_objects_as_python,
    trace_conditions_as_python,
    guard_plain_data,
    type_shapes_as_torch,
    read_numbers_as_python,
    fix_sizes_in_autograd_functions,
]
"""These change how Thunder's interpreter traces the function. Each is told whether it may repair."""

BEFORE_CLAIMING = [
    # Eager's meaning
    Pass(
        compile_other_parts_for_each_size, "Thunder's splitter loses what Dynamo knows of a graph", due=single_results
    ),
    Pass(choose_fuser, "Every install has Inductor, and few have nvFuser"),
    Pass(bypass_cudnns_checker, "It calls functions that the cuDNN frontend has dropped", when=rebinding),
    Pass(inline_checkpoints, "The other passes must see inside a checkpoint"),
    Pass(cast_as_torch, "Thunder's autocast covers fewer operators than torch's", due=miscast_calls),
    Pass(with_guarded_sizes, "Thunder does not check what it has assumed of a symbolic size"),
    Pass(keep_original, "Eager's strides follow from the program as it was written", when=always),
    Pass(decompose, "Thunder's decomposition or gradient rule differs from torch's", due=wrongly_decomposed),
    Pass(rebind_losses, "A loss needs no float32 copy of its logits", when=rebinding),
    Pass(
        functionalize_writes, "Thunder loses writes through views, and their gradients", due=writes_seen_through_views
    ),
    Pass(mark_constants, "Thunder passes zeros where no gradient flows", when=always),
    Pass(guard_assumptions, "Thunder's cache does not know all that a trace assumes"),
    # Who runs each call
    Pass(decline_symbols, "An executor may claim a call that it gets wrong", when=always),
    Pass(rebind_attention, "cuDNN needs no copy if it is told the true strides", when=rebinding),
    Pass(decline_operators, "A contract may send its call to the next executor", when=always),
    Pass(meet_claims, "An executor may claim a call that it then cannot trace"),
    Pass(leave_to_torch, "Thunder's formula gives another value or gradient than torch's", due=certain_faults),
    Pass(inline_as_autodiff_would, "A call must mean the same with gradients and without"),
    # What must outlast Thunder's autodiff and fusion
    Pass(save_random_draws, "Checkpointing must not draw again", due=recomputed_draws),
    Pass(protect_writers, "Thunder takes a declared write for a pure function"),
    Pass(watch_backward, "Thunder makes zeros for unused results, and drops a second derivative", when=always),
    Pass(mark_padded_results, "Backward's two products should share one padded gradient", when=may_copy_for_speed),
    Pass(prepare_original, "Some tensors will need eager's strides", when=always),
]
"""These get the trace before autodiff."""

AFTER_FUSION = [
    Pass(match_forward_and_backward, "Autograd would pass zeros where eager passes nothing", replans=True),
    Pass(compute_sizes, "A size that varies has been a constant so far", replans=True),
    Pass(unshare_targets, "Thunder may have merged a tensor that is written with an equal one", replans=True),
    Pass(enforce_inside_calls, "A call that torch runs may call custom operators", when=always, replans=True),
    # Producers give what is needed
    Pass(place_tensors, "A tensor built on the right device needs no transfer", replans=True),
    Pass(pad_gradients, "A kernel can write a gradient with its padding", when=may_copy_for_speed, replans=True),
    Pass(pad_products, "Aligned sizes may save more time than the copies take", when=may_copy_for_speed, replans=True),
    Pass(order_outputs, "A producer can write the order that its consumer needs", replans=True),
    # Repairs, and replays
    Pass(insert_fixups, "Each edge that is not proven gets a guard or a repair", when=always),
    Pass(follow_eager, "Some tensors must have eager's strides", when=always),
    Pass(capture_graphs, "CUDA graphs help where the host is the limit"),
    Pass(hand_over_arguments, "A region frees what it reads last", when=is_final),
]
"""These get the executable trace of forward, and then that of backward. What they insert must be executable too."""


def before_claiming(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Return the trace that Thunder will differentiate and fuse, tagged with `state`. It starts from the program."""
    if repairing(state):
        trace = without_alias_updates(trace)
    tag_origins(trace.bound_symbols)  # Thunder's passes drop source lines, but hand tags on.
    trace = run_passes(BEFORE_CLAIMING, trace, state)
    trace.tags.add(state)
    return trace


def after_fusion(fused: TraceCtx, earlier: TraceState) -> TraceCtx:
    """Return the final trace of one pass, tagged with its record. A backward gets variants for missing gradients."""

    def finish(trace: TraceCtx) -> tuple[TraceCtx, TraceState]:
        state = replace(earlier, record=Record(earlier.options.mode))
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
        for due in step.due(trace, state) if step.due else ():
            name, source = (due, None) if isinstance(due, str) else (due.sym.name, source_of(due))
            state.workarounds.append(Workaround(name, step.reason, source))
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
