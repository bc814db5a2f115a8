"""Connect a call to autograd as eager would.

Thunder gives every result a history that leads to every input, asks for a gradient of zeros for each result that is not
used, and drops a second derivative without a word.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from thunder.core.proxies import AnyProxy, Proxy, ProxyTag, TensorProxy
from thunder.core.pytree import tree_iter
from thunder.core.trace import TraceCtx, tracectx

from thunder_contracts._compat import autodiff as _autodiff
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.proxies import static_bytes, tensors_in
from thunder_contracts.ir.sources import source_of
from thunder_contracts.ir.symbols import bind, with_bsyms
from thunder_contracts.plan.costs import SMALLEST_COPY
from thunder_contracts.plan.plan import direction_of
from thunder_contracts.report.record import Workaround
from thunder_contracts.semantics.unused_results import Variants
from thunder_contracts.state import TraceState


def watch_backward(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Note which results have a history in eager, and have the epilogue prepare the call's node for its backward."""
    if not _compilation.differentiates() or state.epilogue is None or state.prologue is None:
        return trace
    if state.options.mode != "audit":
        # Thunder's second `autograd.Function` frees the incoming gradients early, and costs the host 0.2 ms a step.
        size = sum(map(static_bytes, tensors_in([trace.bound_symbols[-1].args[0]["output"]])))
        _compilation.connect_by_one_function(size < SMALLEST_COPY and not state.symbolic)
    gradients, outputs = Gradients.of(trace), list(tree_iter(trace.bound_symbols[-1].args[0]["output"]))
    state.has_history = list(map(gradients.reach, outputs))
    is_audit = state.options.mode == "audit"
    if not is_audit:
        in_eager = _compilation.take_differentiable_flags()  # The passes may have added results.
        state.has_history[: len(in_eager)] = in_eager
    inputs = _compilation.inputs_with_grad(trace)
    names, results = {tensor.name for tensor in inputs}, state.epilogue.args[len(state.epilogue.args) - len(outputs) :]
    is_new = (has and output.name not in names for has, output in zip(state.has_history, outputs))
    if (first := next((result for flag, result in zip(is_new, results) if flag), None)) is None:
        return trace
    if is_audit:
        due = Workaround("backward", "Thunder drops a second derivative", source_of(trace.bound_symbols[-2]))
        prepare, inputs = partial(_note_second_derivative, state.workarounds, due), []
    else:
        state.share(Variants())
        prepare = partial(_prepare, state.shared(Variants))
        inputs = [tensor for tensor in inputs if ProxyTag.STATIC_MEMORY_LOCATION not in tensor.tags]
    with tracectx(state.epilogue):
        passed = [AnyProxy(None, prefix="differentiated") for _ in inputs]
    call = bind("history", 0, prepare, [first, *passed], None, "Backward is prepared", trace.bound_symbols[-1])
    positions = [position for position, arg in enumerate(trace.args) if any(arg is tensor for tensor in inputs)]
    state.prologue = _compilation.also_giving_the_epilogue(state.prologue, positions)
    state.epilogue = _compilation.starting_with(state.epilogue, call, passed)
    return trace


def match_forward_and_backward(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Have forward hand over what backward needs, and connect to autograd only what backward differentiates.

    Thunder saves only what backward's operators read, and so not a gradient that forward has made, as for an empty
    batch, nor the symbols of sizes that vary. And a backward that reads no incoming gradient does not empty their list,
    which Thunder asserts.
    """
    if direction_of(trace) == "backward":
        read = (arg.name for bsym in trace.bound_symbols for arg in bsym.flat_proxy_args)
        unsaved = _unsaved(trace, state)
        return _autodiff.unpacking_all(trace, unsaved) if unsaved or "cotangents" not in read else trace
    if (backward := _compilation.pending_backward()) is None:
        return trace
    if unsaved := _unsaved(backward, state):
        trace = _autodiff.also_saving(trace, unsaved)
    *body, ending = trace.bound_symbols
    backward.tags.update([state.shared(Variants)] if state.has(Variants) else [])
    backward.tags.update([state.symbols] if state.symbols else [])
    data, saved = ending.args
    outputs = tuple(output if has else None for output, has in zip(data["flat_output"], state.has_history, strict=True))
    (gradients,), returned = backward.bound_symbols[-1].args, {o.name for o in outputs if isinstance(o, TensorProxy)}

    def connected(arg: Any, gradient: Any) -> Any:
        is_spare = gradient is None and getattr(arg, "requires_grad", False) and arg.name not in returned
        return None if is_spare and any(each is not None for each in gradients) else arg

    data = {**data, "flat_output": outputs, "flat_args": list(map(connected, data["flat_args"], gradients))}
    return with_bsyms(trace, [*body, _thunder.rebound(ending, args=(data, saved))])


def _unsaved(backward: TraceCtx, state: TraceState) -> list[Proxy]:
    made = {output.name for bsym in backward.bound_symbols for output in bsym.flat_proxy_outs}
    needed = (*backward.bound_symbols[-1].flat_proxy_args, *(state.symbols.used.values() if state.symbols else ()))
    return list({proxy.name: proxy for proxy in needed if proxy.name not in made}.values())


def _prepare(variants: Variants, result: torch.Tensor, *tensors: Any) -> None:
    """Have the autograd node of `result` run `variants`, and refuse a second derivative.

    `tensors` are the inputs that may have a history.
    """
    if (node := _compilation.thunders_node(result.grad_fn)) is None:
        return
    inputs = [tensor for tensor in tensors if tensor.grad_fn]
    result.grad_fn.set_materialize_grads(False)  # type: ignore[union-attr]
    node.compiled_backward = partial(variants, node.compiled_backward)
    with torch.enable_grad():  # A node does not tell its inputs, but for leaves.
        links = [_Final.apply(_NOTHING, *inputs)] if inputs else []
    result.grad_fn.register_prehook(partial(_refuse_second_derivative, links))  # type: ignore[union-attr]


def _note_second_derivative(workarounds: list[Workaround], due: Workaround, result: torch.Tensor) -> None:
    def note(*gradients: Any) -> None:
        if torch.is_grad_enabled() and due not in workarounds:
            workarounds.append(due)

    if _compilation.thunders_node(result.grad_fn):
        result.grad_fn.register_prehook(note)  # type: ignore[union-attr]


def _refuse_second_derivative(links: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor | None]) -> None:
    """Under `create_graph`, make each gradient raise if it is differentiated by anything on which it depends."""
    if not torch.is_grad_enabled():
        return
    node = _compilation.thunders_node(_torch.running_autograd_node())
    leaves = [below.variable for below, _ in node.next_functions if hasattr(below, "variable")]

    def final(gradients: Sequence[torch.Tensor | None], _: Any) -> tuple[torch.Tensor | None, ...]:
        handle.remove()
        return tuple(None if each is None else _Final.apply(each, *links, *leaves, *incoming) for each in gradients)

    handle = node.register_hook(final)


_NOTHING = torch.empty(0, device="cpu", dtype=torch.float32)


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *sources: torch.Tensor | None) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise ContractError(
            "A gradient that came through a function compiled by Thunder is being differentiated again, as for a "
            "gradient penalty. Thunder has no second derivatives, and would drop that term. Run that part of the "
            "model in eager, or detach the gradient."
        )
