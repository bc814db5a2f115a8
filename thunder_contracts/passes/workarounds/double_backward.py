"""Thunder's gradients have no history, so differentiating one again drops that term without a word."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import torch as _torch
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.gradients import differentiable_result
from thunder_contracts.ir.sources import line_of
from thunder_contracts.ir.symbols import bind
from thunder_contracts.passes.state import TraceState
from thunder_contracts.record import Workaround


def refuse_second_derivatives(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Have the epilogue hook backward. Gradients made under `create_graph` then raise if they are differentiated.

    An audit only notes that.
    """
    if (result := differentiable_result(trace, state.epilogue)) is not None:
        due = Workaround("backward", "Thunder drops a second derivative", line_of(trace.bound_symbols[-2]))
        after = partial(_note, state.workarounds, due) if state.options.mode == "audit" else _after_backward
        why = "A second derivative must raise"
        line = bind("once_differentiable", 0, partial(_hook, after), [result], None, why, trace.bound_symbols[-1])
        state.epilogue = _compilation.extended(state.epilogue, [line])
    return trace


def _hook(after: Callable[..., Any], output: torch.Tensor) -> None:
    node = output.grad_fn
    if node is not None and node.name() == "ThunderOutputFunctionBackward":
        node = node.next_functions[0][0]
    if node is not None and node.name() == "ThunderFunctionBackward":
        node.register_hook(after)


def _note(workarounds: list[Workaround], due: Workaround, *gradients: Any) -> None:
    if torch.is_grad_enabled() and due not in workarounds:
        workarounds.append(due)


def _after_backward(gradients: Sequence[torch.Tensor | None], incoming: Any) -> tuple[torch.Tensor | None, ...] | None:
    if not torch.is_grad_enabled():
        return None
    leaves = list(_leaves_below(_torch.running_autograd_node()))
    return tuple(None if gradient is None else _Final.apply(gradient, *leaves) for gradient in gradients)


def _leaves_below(start: Any) -> Iterator[torch.Tensor]:
    """Autograd runs only what leads to the tensors that it was asked about, so the error must lead to them all."""
    nodes, seen = [start], {start}
    for node in nodes:
        if hasattr(node, "variable"):
            yield node.variable
        new = {below for below, _ in node.next_functions if below is not None} - seen
        nodes += new
        seen |= new


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *leaves: torch.Tensor) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise ContractError(
            "A gradient that came through a function compiled by Thunder is being differentiated again, as for a "
            "gradient penalty. Thunder has no second derivatives, and would drop that term. Run that part of the "
            "model in eager, or detach the gradient."
        )
