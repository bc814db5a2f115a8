"""Keep each store after whatever must see the values that it overwrites."""

from __future__ import annotations

from collections.abc import Sequence

from thunder.core.prims import PrimIDs
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.symbols import kind_of


def after_earlier_reads(bsyms: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Make each store depend on the tensors that were computed since the store before it, and are used after it.

    A fusion executor orders bound symbols by their data alone, so it could otherwise move a read past the write.
    """
    result, live = list(bsyms), set[str]()
    waiting: tuple[int, set[str]] | None = None
    after: dict[int, list[TensorProxy]] = {}
    for index in reversed(range(len(bsyms))):
        bsym = bsyms[index]
        outputs = list(tensors_in(bsym.output))
        is_store = kind_of(bsym) == "store"
        if is_store:
            waiting, after[index] = (index, set(live)), []
        elif waiting and bsym.sym.id is not PrimIDs.UNPACK_TRIVIAL:
            after[waiting[0]] += [tensor for tensor in outputs if tensor.name in waiting[1]]
        has_effect = not outputs or is_store or (bsym.sym.executor is not None and not kind_of(bsym))
        if has_effect or any(tensor.name in live for tensor in outputs):
            read = bsym.args[:1] if kind_of(bsym) == "with_gradient" else (bsym.args, bsym.kwargs)
            live.update(tensor.name for tensor in tensors_in(read))
    for index, tensors in after.items():
        result[index] = _thunder.rebound(bsyms[index], kwargs={**bsyms[index].kwargs, "after": tensors})
    return result
