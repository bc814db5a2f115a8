"""Operators from `torch.library.custom_op`."""

import torch
from thunder.core.symbol import BoundSymbol

from thunder_contracts import _compat
from thunder_contracts.contracts import declare, not_capturable, structural
from thunder_contracts.requirements import Requirement, contiguous, fresh


@structural
def _needs(bsym: BoundSymbol) -> dict[str, Requirement]:
    """`contiguous`, if the operator is tagged so."""
    tags = getattr(_compat.implementation_of(bsym), "tags", ())
    return {"*": contiguous} if torch.Tag.needs_contiguous_strides in tags else {}


@structural
def _gives(bsym: BoundSymbol) -> Requirement | None:
    """torch forbids a custom operator to return a view. Its backward is a plain function, which may."""
    return fresh if hasattr(_compat.implementation_of(bsym), "tags") else None


CONTRACTS = [
    declare(
        "custom_op",
        None,
        needs=_needs,
        gives=_gives,
        capture=not_capturable("nothing says what a custom operator does on the host"),
        note="The tag `needs_contiguous_strides` makes every tensor `contiguous`. Thunder refuses writers.",
    )
]
