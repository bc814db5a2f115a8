"""Calls that Thunder lacks, and that torch runs inside a trace. What they do is read from their operators' schemas."""

from typing import Any

from thunder.core.symbol import BoundSymbol

from thunder_contracts.contracts.builtin.torch_capture import only_allocates
from thunder_contracts.contracts.contract import capturable, declare, not_capturable, structural
from thunder_contracts.contracts.requirements import Requirement, alias_of, dense_in, fresh
from thunder_contracts.contracts.schemas import IN_AUTOGRAD
from thunder_contracts.ir.history import HISTORY
from thunder_contracts.ir.in_torch import Kind, is_gradient


@structural
def _needs(bsym: BoundSymbol) -> dict[int, Requirement]:
    """Nothing, for ATen's operators. A Triton kernel, a custom operator or `as_strided` gets eager's strides."""
    return {position + 1: dense_in(*order) for position, order in bsym.args[0].orders.items()}


@structural
def _gives(bsym: BoundSymbol) -> tuple[Requirement | None, ...] | None:
    """A view of an argument or new memory, as the schemas say."""
    if is_gradient(bsym):
        return None
    return tuple(
        alias_of(output.view_of + 1) if output.view_of is not None else None if output.may_alias else fresh
        for output in bsym.args[0].outputs
    )


@structural
def _writes(bsym: BoundSymbol) -> list[int]:
    """What the schemas say, or for a Triton kernel its code."""
    return [position + 1 for position in bsym.args[0].writes]


@structural
def _destroys(bsym: BoundSymbol) -> list[int]:
    """What the backward of an `autograd.Function` overwrites of its gradients and saved results."""
    return [position + 1 for position in bsym.args[0].destroys]


@structural
def _has_history(bsym: BoundSymbol) -> Any:
    return bsym.kwargs.get(HISTORY) is not None


CONTRACTS = [
    declare(
        "in_torch",
        None,
        needs=_needs,
        gives=_gives,
        writes=_writes,
        destroys=_destroys,
        capture=(
            not_capturable(IN_AUTOGRAD, when=_has_history),
            not_capturable(
                "torch may use the host for it", when=structural(lambda bsym: bsym.args[0].kind > Kind.CAPTURABLE)
            ),
            capturable,
        ),
        considers=structural(lambda bsym: bsym.args[0].is_checked),
        is_idle=only_allocates,
        holds_tensors=_has_history,
        reads_lazy_bits=True,
        note="The call is first run on fake tensors, which shows the operators that it dispatches.",
    )
]
