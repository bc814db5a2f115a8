"""Operators from `torch.library.custom_op`."""

from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.contract import declare, not_capturable, structural
from thunder_contracts.contracts.requirements import Requirement, fresh
from thunder_contracts.contracts.schemas import needs_by_tags


@structural
def _needs(bsym: BoundSymbol) -> dict[str, Requirement]:
    """`contiguous` for the tag `needs_contiguous_strides`. Eager's strides for `needs_exact_strides` and
    `needs_fixed_stride_order`.
    """
    return needs_by_tags(_thunder.implementation_of(bsym))


@structural
def _gives(bsym: BoundSymbol) -> Requirement | None:
    """torch forbids a custom operator to return a view. Its backward is a plain function, which may."""
    return fresh if hasattr(_thunder.implementation_of(bsym), "tags") else None


CONTRACTS = [
    declare(
        "custom_op",
        None,
        needs=_needs,
        gives=_gives,
        considers=structural(lambda bsym: bool(_needs(bsym))),
        reads_lazy_bits=True,
        capture=not_capturable("nothing says what a custom operator does on the host"),
        note="Thunder reads no layout tag. It refuses operators that write.",
    )
]
