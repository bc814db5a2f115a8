"""What runs where a program writes in place: real writes, pure stand-ins for them, and the gradients of both."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_contracts._compat import torch as _torch
from thunder_contracts.errors import ContractError
from thunder_contracts.fixups.copy import overlap
from thunder_contracts.semantics.writes.views import take_view


def store(
    target: Tensor,
    method: str,
    args: Sequence[Any],
    *,
    tracked: bool,
    apart: Sequence[Tensor],
    line: str | None,
    after: Any,
) -> None:
    """Call an in-place method of `target`.

    Args:
        target: What is written.
        method: The name of the method.
        args: Its other arguments.
        tracked: Whether autograd would record the write.
        apart: Tensors whose gradient the trace takes to be independent of the write.
        line: The user's source line.
        after: Tensors that must have been computed by now. They are not read.
    """
    if tracked and target.requires_grad and _base_of(target).is_leaf:
        raise RuntimeError(
            "a leaf Variable that requires grad, or a view of one, is being used in an in-place operation."
        )
    if any(overlap(target, other) for other in apart if isinstance(other, Tensor)):
        raise ContractError(
            f"The write{f' at {line}' if line else ''} changes memory that another input of the function shares, and a "
            "gradient would have to follow it from one to the other. Pass one tensor and take the views inside the "
            "function, or pass a clone."
        )
    # An executor may have answered the program's `clone` with a view.
    args = [arg.clone() if isinstance(arg, Tensor) and shares_memory(arg, target) else arg for arg in args]
    getattr(target, method)(*args)


def _base_of(tensor: Tensor) -> Tensor:
    return tensor if (base := _torch.base_of(tensor)) is None else base


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def scatter(base: Tensor, value: Tensor | float, *view: Any) -> Tensor:
    """Return a copy of `base` with `value` written to a view of it, or with no view to all of it."""
    result = base.clone() if view else torch.empty_like(base)
    target = take_view(result, *view) if view else result
    if isinstance(value, Tensor):
        target.copy_(value)
    else:
        target.fill_(value)
    return result


def adopt_history(result: Tensor, written: Tensor, *targets: Tensor) -> None:
    """Give an input the history of `result`, unless each write that might have reached it went to a copy."""
    if any(shares_memory(target, written) for target in targets):
        _torch.allow_writes_to_function_output(written)
        with torch.enable_grad(), _torch.keeping_version(written):
            _Adopt.apply(written, result)


class _Adopt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, written: Tensor, result: Tensor) -> Tensor:
        ctx.mark_dirty(written)
        return written

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        return torch.zeros_like(gradient) if ctx.needs_input_grad[0] else None, gradient
