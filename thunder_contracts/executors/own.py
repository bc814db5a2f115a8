"""This package's own symbols: fix-ups, and the markers that keep writers in place."""

from thunder.core.symbol import BoundSymbol

from thunder_contracts.contracts import Contract, capturable, declare, not_capturable, structural
from thunder_contracts.ir.symbols import kind_of
from thunder_contracts.requirements import Requirement, fresh, same_tensor

# A check of values counts as a write, so that the operator that it protects cannot run first.
_WRITES: dict[str | None, int | str] = {"check": "*", "write_back": 0}


@structural
def _written(bsym: BoundSymbol) -> int | str | None:
    return _WRITES.get(kind_of(bsym))


@structural
def _gives(bsym: BoundSymbol) -> Requirement | None:
    return fresh if kind_of(bsym) == "unshare" else None


def _marker(name: str, gives: Requirement) -> Contract:
    return declare("contracts", f"contract_{name}", gives=gives, capture=capturable)


_MOVES = not_capturable(
    "it moves data between devices, or reads it on the host",
    when=structural(lambda bsym: kind_of(bsym) in ("restore_device", "check")),
)

CONTRACTS = [
    declare(
        "contracts",
        None,
        gives=_gives,
        writes=_written,
        capture=_MOVES,
        note="A fix-up returns its argument or a copy.",
    ),
    _marker("write_done", fresh),
    _marker("after_write", same_tensor(0)),
    _marker("write_target", same_tensor(0)),
]
