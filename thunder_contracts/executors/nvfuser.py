"""nvFuser's fusions."""

from thunder.core.symbol import BoundSymbol

from thunder_contracts.contracts import capturable, declare, structural
from thunder_contracts.executors.from_primitives import fresh_unless_viewed, written_positions
from thunder_contracts.requirements import Requirement, dense


@structural
def _needs(bsym: BoundSymbol) -> dict[int, Requirement]:
    """What it writes to is `dense`."""
    return dict.fromkeys(written_positions(bsym), dense)


CONTRACTS = [
    declare(
        "nvfuser",
        None,
        needs=_needs,
        gives=fresh_unless_viewed,
        writes=written_positions,
        capture=capturable,
        may_miscompile=True,
        note="A fusion reads any strides, but writes an in-place result as if its target had no gaps. "
        "It cannot compile some regions, such as ConvNeXt's in channels-last, and compiles a few wrongly, such as a "
        "slice of one row after a layer norm. Those run unfused.",
    )
]
