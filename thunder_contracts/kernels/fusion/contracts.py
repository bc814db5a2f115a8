"""The regions of `inductor_ex`."""

from thunder.core.prims import PrimIDs
from thunder.core.symbol import BoundSymbol

from thunder_contracts.contracts.builtin import own, register
from thunder_contracts.contracts.builtin.from_primitives import fresh_unless_viewed
from thunder_contracts.contracts.builtin.vectors import POINTER, ROW_MAJOR
from thunder_contracts.contracts.contract import capturable, declare, structural
from thunder_contracts.contracts.requirements import Requirement, dense, dense_in, fixed_strides, fresh
from thunder_contracts.ir.primitives import last_primitives, may_view
from thunder_contracts.ir.proxies import ANY_LAYOUT


@structural
def _gives(bsym: BoundSymbol) -> tuple[Requirement | None, ...]:
    """What it computes is `fresh`, `dense` and starts aligned. A product is `contiguous`, and any other result is in
    the order that its consumer needs, or else in that of its inputs."""
    makers, promises = last_primitives(bsym), []
    products = {sub.output.name for sub in bsym.subsymbols if sub.sym.name in ("linear", "matmul")}
    for output, promise in zip(bsym.output, fresh_unless_viewed(bsym)):
        maker = makers[output.name]
        if promise is None or ANY_LAYOUT in output.tags:
            promises.append(promise)
        elif maker.sym.id is PrimIDs.STRIDE_ORDER and any(maker is sub for sub in bsym.subsymbols):
            ranks = maker.args[1]
            promises.append(fresh & dense_in(*sorted(range(output.ndim), key=lambda axis: -ranks[axis])) & POINTER)
        elif may_view(maker):
            promises.append(fresh)
        elif output.ndim < 2 or output.name in products:
            promises.append(fresh & ROW_MAJOR)
        else:
            promises.append(fresh & dense & POINTER)
    return tuple(promises)


register(
    own("seeds", gives=fresh),
    declare(
        "inductor",
        None,
        needs={"*": fixed_strides},
        gives=_gives,
        capture=capturable,
        reads_lazy_bits=True,
        computes_sizes=True,
        takes_gaps="in forward",
        note="Inductor compiles for the strides and the alignment that it sees. A region checks its arguments in one "
        "comparison, compiles for up to four layouts, and copies any other to row-major. It writes to none.",
    ),
)
