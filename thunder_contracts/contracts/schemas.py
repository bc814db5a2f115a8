"""What the schema and tags of a `torch.library` operator say, so that no author need declare it."""

from typing import Any

from thunder_contracts._compat import torch as _torch
from thunder_contracts.contracts.contract import Capture, Contract, declare, not_capturable, structural
from thunder_contracts.contracts.parsing import parse_writes
from thunder_contracts.contracts.requirements import Requirement, as_in_eager, contiguous, fresh
from thunder_contracts.ir import library
from thunder_contracts.ir.history import HISTORY

IN_AUTOGRAD = "its backward runs in torch's autograd"
_has_history = structural(lambda bsym: bsym.kwargs.get(HISTORY) is not None)
_TRAINS = not_capturable(IN_AUTOGRAD, when=_has_history)
_FOLLOWS_EAGER = not_capturable("its arguments are compared with eager's strides on the host")
_EAGERS = {"*": as_in_eager}


def needs_by_tags(op: Any) -> dict[str, Requirement]:
    tags = {tag.name for tag in getattr(op, "tags", ())}
    if "needs_contiguous_strides" in tags:
        return {"*": contiguous}
    return _EAGERS if tags & {"needs_exact_strides", "needs_fixed_stride_order"} else {}


def library_contract(
    op: Any, needs: Any = None, gives: Any = None, writes: Any = None, capture: Capture | None = None, **terms: Any
) -> Contract:
    """Return what an author declares, with the rest filled in from the operator's schema and tags."""
    scratch = () if callable(terms.get("destroys")) else parse_writes(terms.get("destroys"), f"contract of {op}")
    mutated = [
        name
        for at, name in enumerate(_torch.signature_of(op).parameters)
        if name in _torch.written_by(op) and {at, name, "*"}.isdisjoint(scratch)
    ]
    needs = needs_by_tags(op) if needs is None else needs
    return declare(
        "torch_library",
        library.name_of(op),
        needs=needs,
        gives=fresh if gives is None and not _torch.returns_views(op) else gives,
        writes=writes if callable(writes) else [*mutated, *([] if writes is None else [writes])],
        capture=capture and (*[_FOLLOWS_EAGER] * (needs == _EAGERS), _TRAINS, capture),
        reads_lazy_bits=True,
        holds_tensors=_has_history,
        **terms,
    )
