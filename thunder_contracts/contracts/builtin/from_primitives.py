"""Clauses that read an operator's writes and aliases off the primitives that it stands for."""

from thunder.core.prims import PrimIDs
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts.contracts.contract import structural
from thunder_contracts.contracts.requirements import Requirement, fresh
from thunder_contracts.ir.primitives import memory_roots, primitives, viewed_arguments


@structural
def written_positions(bsym: BoundSymbol) -> list[int]:
    """The arguments that a `copy_` among its primitives writes to."""
    targets = {prim.args[1].name for prim in primitives(bsym) if prim.sym.id is PrimIDs.COPY_}
    if not targets:
        return []
    roots = memory_roots(bsym)
    written = {root for target in targets for root in roots.get(target, ())}
    return [i for i, arg in enumerate(bsym.args) if isinstance(arg, TensorProxy) and arg.name in written]


@structural
def fresh_unless_viewed(bsym: BoundSymbol) -> tuple[Requirement | None, ...]:
    """`fresh` for each output that is computed, rather than reached from an argument by views."""
    viewed = viewed_arguments(bsym)
    outputs = bsym.output if isinstance(bsym.output, (tuple, list)) else (bsym.output,)
    return tuple(fresh if isinstance(o, TensorProxy) and viewed.get(o.name) == set() else None for o in outputs)
